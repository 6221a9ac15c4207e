"""Unmarked code that reads values to the host: what one read costs, and what a solver and an agent gain."""

from collections.abc import Callable
from typing import Any

import cupy
import torch
from timing import Measured, end_to_end, interleaved, report
from torch import nn

import cuda_graphkit as gk

TABLE, READS, COMPARED_CALLS = "Reads to the host", 8, 100
Step = Callable[[], Any]


def chain(is_read: bool) -> Step:
    """Both variants launch the same kernels, and wait for their result."""

    @gk.graphed
    def step(x: torch.Tensor) -> torch.Tensor:
        for _ in range(READS):
            x = x * 0.5 + 1
            is_positive = x.gt(0)
            if is_read and not is_positive:
                break
        return x

    x = torch.ones((), device="cuda")
    assert [step(x).item() for _ in range(5)] == [2 - 0.5**READS] * 5
    return lambda: step(x).item()


def jacobi(wrap: Callable[..., Any]) -> Step:
    """A sweep of a damped Poisson problem, which starts again once it has converged."""
    load = cupy.random.default_rng(0).standard_normal((126, 126))

    @wrap
    def sweep(grid: Any) -> Any:
        better = grid.copy()
        better[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:] + load) / 5
        if cupy.linalg.norm(better - grid) < 0.02:
            return cupy.zeros_like(grid)
        return better

    grids = [cupy.zeros((128, 128))]

    def step() -> Any:
        grids[0] = sweep(grids[0])
        return grids[0]

    return step


class Agent(nn.Module):
    """An actor and a critic. The distribution validates its arguments, which reads to the host."""

    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (
            nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
            for outputs in (6, 1)
        )
        self.log_deviation = nn.Parameter(torch.zeros(6))

    def forward(self, states: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        policy = torch.distributions.Normal(self.actor(states), self.log_deviation.exp())
        return policy.log_prob(actions).sum(1), policy.entropy().sum(1), self.critic(states)[:, 0]


def ppo(wrap: Callable[..., Any]) -> Step:
    """An update with the clipped objective. Only the agent is wrapped."""
    agent = wrap(Agent().cuda())
    optimizer = torch.optim.Adam(agent.parameters(), 3e-4)

    def step() -> torch.Tensor:
        states, actions = (torch.randn(64, size, device="cuda") for size in (17, 6))
        earlier, advantages, returns = torch.randn(3, 64, device="cuda")
        likelihood, entropy, value = agent(states, actions)
        ratio = (likelihood - earlier + 8).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + entropy / 100
        loss = nn.functional.mse_loss(value, returns) - gain.mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return step


def compare(name: str, make: Callable[[Callable[..., Any]], Step], speed_up: float) -> None:
    steps, results = [], []
    for wrap in (lambda function: function, gk.graphed):
        torch.manual_seed(0)
        steps.append(step := make(wrap))
        results.append([step().tolist() for _ in range(COMPARED_CALLS)])
    assert results[0] == results[1], name
    found = interleaved({"eager": end_to_end(steps[0], 100), "cached": end_to_end(steps[1], 100)}, 15, 1)
    report(TABLE, name, found["cached"], "us", ("eager", found["eager"]), f"<= {1 / speed_up:.3}")


def main() -> None:
    found = interleaved({"reads": end_to_end(chain(True), 20), "none": end_to_end(chain(False), 20)}, 100)
    each = Measured((found["reads"].median - found["none"].median) / READS, found["reads"].spread / READS)
    report(TABLE, "a read that always gives one value, beyond no read", each, "us", target="<= 12")
    compare("a Jacobi sweep that tests its residual, in CuPy", jacobi, 3)
    compare("a PPO update, whose agent uses `torch.distributions`", ppo, 2)


if __name__ == "__main__":
    main()
