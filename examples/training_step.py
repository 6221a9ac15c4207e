"""A whole PyTorch training step in one graph: forward with dropout, backward and a capturable Adam."""

from collections.abc import Callable

import torch
from torch import nn

import cuda_graphkit as gk


def setup() -> tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 10)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def step(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, (torch.randn(64, 256, device="cuda"), torch.randint(10, (64,), device="cuda"))


if __name__ == "__main__":
    step, args = setup()
    step = gk.graphed(step)
    print([round(step(*args).item(), 3) for _ in range(10)], step.stats)
