"""What the cache costs when it cannot help, on a function of 10 PyTorch kernels."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timing import end_to_end, interleaved, report

import cuda_graphkit as gk


def ten_kernels(x: torch.Tensor, factor: int) -> torch.Tensor:
    for _ in range(5):
        x = x * factor + 1
    return x


buffers = [torch.ones(256, device="cuda") for _ in range(100)]
x = buffers[0]
PATTERNS: dict[str, Callable[[], Iterator[tuple[Any, ...]]]] = {
    "arguments that never repeat": lambda: ((0, x, n) for n in itertools.count()),
    "keys that never repeat": lambda: ((n, x, 2) for n in itertools.count()),
    "arguments that come three times each": lambda: ((0, x, n // 3) for n in itertools.count()),
    "two shapes in turn": lambda: itertools.cycle([(0, x, 2), (0, x[:128], 2)]),
    "100 buffers through 64 entries": lambda: itertools.cycle([(0, each, 2) for each in buffers]),
    "98 keys through 64 entries": lambda: itertools.cycle([(key, x, 2) for key in range(98)]),
}


def measure(name: str) -> None:
    cache, for_cache, for_eager = gk.GraphCache(), PATTERNS[name](), PATTERNS[name]()

    def cached() -> None:
        key, x, factor = next(for_cache)
        cache.run(key, ten_kernels, x, factor)

    def eager() -> None:
        _, x, factor = next(for_eager)
        ten_kernels(x, factor)

    found = interleaved({"cached": end_to_end(cached, 100), "eager": end_to_end(eager, 100)}, 60, warm_up=5)
    report("Churn", name, found["cached"], "us", ("eager", found["eager"]), "<= 1.10")
    cache.clear()


for pattern in PATTERNS:
    measure(pattern)
