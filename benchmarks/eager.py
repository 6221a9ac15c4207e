"""What the decorator costs a function that cannot replay, for each kind of reason.

The cache looks at such a function now and then. A median would hide those looks, so these are means.
"""

import itertools
import random
import statistics
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from timing import Measured, end_to_end, report

import cuda_graphkit as gk

ROUNDS, SETTLING = 60, 10
warnings.simplefilter("ignore", gk.EagerFallbackWarning)
fixed, counter, ticks = torch.ones(256, device="cuda"), SimpleNamespace(calls=0), itertools.count()
weight, large = torch.ones(256, device="cuda", requires_grad=True), torch.ones(1 << 16)
optimizer = torch.optim.Adam([weight])


def work(x: torch.Tensor) -> torch.Tensor:
    for _ in range(5):
        x = x * 2 + 1
    return x


def counts(x: torch.Tensor) -> torch.Tensor:
    counter.calls += 1
    return work(x)


def trains(x: torch.Tensor) -> None:
    optimizer.zero_grad()
    work(x * weight).sum().backward()
    optimizer.step()


def waits(x: torch.Tensor) -> torch.Tensor:
    torch.cuda.current_stream().synchronize()
    return work(x)


REASONS: dict[str, Callable[[torch.Tensor], Any]] = {
    "reads a value that keeps changing": lambda x: work(x) * torch.rand_like(x).sum().item(),
    "synchronises": waits,
    "counts its calls": counts,
    "advances an iterator": lambda x: work(x) + next(ticks),
    "draws on the host": lambda x: work(x) + random.random(),
    "reads the clock": lambda x: work(x) + time.time(),
    "reads a large host tensor": lambda x: work(x) + large[0],
    "steps default Adam": trains,
}


def measure(name: str, function: Callable[[torch.Tensor], Any], make: Callable[[], torch.Tensor]) -> None:
    graphed, calls = gk.graphed(function), 25 if function is trains else 100
    cases = [end_to_end(lambda each=each: each(make()), calls) for each in (graphed, function)]
    rounds = [[case() for case in cases] for _ in range(SETTLING + ROUNDS)][SETTLING:]
    assert not graphed.stats.captures, name
    cached, eager = (Measured(statistics.fmean(times)) for times in zip(*rounds, strict=True))
    report("A function that stays eager, mean per call", name, cached, "us", ("eager", eager), "<= 1.10")


for reason, function in REASONS.items():
    measure(f"it {reason}", function, lambda: fixed)
measure("it synchronises, on fresh inputs", waits, fixed.clone)
