"""Lightning's automatic optimisation with one line added. The forward and the backward pass replay."""

from typing import Any

import lightning
import torch
from torch import nn

import cuda_graphkit as gk


class Regression(lightning.LightningModule):
    """A deep, narrow network, whose time goes into launching kernels."""

    def __init__(self) -> None:
        super().__init__()
        blocks = (layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()))
        self.net = nn.Sequential(*blocks, nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        self.log("loss", loss := nn.functional.mse_loss(self.net(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("validation loss", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def fit(task: Regression, epochs: int, resume: object = None, **options: Any) -> lightning.Trainer:
    x = torch.randn(512, 64, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :1].sin()), 32)
    trainer = lightning.Trainer(
        max_epochs=epochs, devices=1, logger=False, enable_checkpointing=False, **options
    )
    trainer.fit(task, data, data, ckpt_path=resume)
    return trainer


if __name__ == "__main__":
    task = gk.graphed(Regression())  # the only change
    print(fit(task, epochs=3).callback_metrics, task.stats)
