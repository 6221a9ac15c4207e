"""What the library itself costs: a hit, a read to the host, a call that stays eager, and a profile."""

from __future__ import annotations

import itertools
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import torch
from timing import burst, end_to_end, interleaved, report

import cuda_graphkit as gk

READS = 8


def ten_kernels(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, d: torch.Tensor) -> None:
    for _ in range(5):
        a.add_(b)
        c.add_(d)


def work(x: torch.Tensor) -> torch.Tensor:
    for _ in range(5):
        x = x * 2 + 1
    return x


def hits() -> None:
    a, b, c, d = (torch.ones(4, 4, device="cuda") for _ in range(4))
    with torch.cuda.graph(by_hand := torch.cuda.CUDAGraph()):
        ten_kernels(a, b, c, d)
    # They are made beforehand, so that no call has the address of the one before.
    fresh = itertools.cycle([torch.randn(4, 4, device="cuda") for _ in range(1000)])
    cached, copying, generation = gk.graphed(ten_kernels), gk.graphed(work), gk.next_generation()
    statements = {
        "Host time of PyTorch's unchecked `CUDAGraph.replay`, for comparison": "by_hand.replay()",
        "Host time of a call that matches a generation": "cached(a, b, c, d, generation=generation)",
        "Host time of a checked call on 4 tensors": "cached(a, b, c, d)",
        "Host time of a checked call with a new tensor in and a new one out": "copying(next(fresh))",
    }
    names = dict(locals())
    found = interleaved({name: burst(each, names) for name, each in statements.items()}, 1000)
    assert cached.stats.bypassed_replays and cached.stats.checked_replays and copying.stats.checked_replays
    assert torch.equal(copying(x := next(fresh)), work(x))
    for name, microseconds in found.items():
        report(name=name, figure=f"{microseconds:.1f} us")


def reads() -> None:
    def chain(is_read: bool) -> Callable[[], Any]:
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

    found = interleaved({"reads": end_to_end(chain(True), 20), "none": end_to_end(chain(False), 20)}, 100)
    each = (found["reads"] - found["none"]) / READS
    report(name="A read to the host that always gives one value", figure=f"{each:.0f} us")


def eager_calls() -> None:
    """The cache retries such a function now and then. A median would hide that, so this is a mean."""
    ticks, x = itertools.count(), torch.ones(256, device="cuda")

    def counting(x: torch.Tensor) -> torch.Tensor:
        return work(x) + next(ticks)

    graphed = gk.graphed(counting)
    cases = [end_to_end(lambda each=each: each(x), 100) for each in (graphed, counting)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        rounds = [[case() for case in cases] for _ in range(70)][10:]
    assert not graphed.stats.captures
    cached, eager = map(statistics.fmean, zip(*rounds, strict=True))
    report(name="A function of 11 kernels that cannot replay", figure=f"{cached / eager:.2f} of eager's time")


def profiles() -> None:
    x = torch.ones(256, device="cuda")
    step = gk.graphed(lambda: [work(x) for _ in range(100)][-1])
    cases = {"replay": end_to_end(step, 2)}
    plain = interleaved(cases, 30)["replay"]
    with gk.profile():
        recorded = interleaved(cases, 30)["replay"]
    name = "A replay of 1,000 small kernels under `gk.profile()`"
    report(name=name, figure=f"{recorded / plain:.1f} times as long")


if __name__ == "__main__":
    for benchmark in (hits, reads, eager_calls, profiles):
        benchmark()
