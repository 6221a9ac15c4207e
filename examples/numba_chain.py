"""A chain of Numba kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cuda

import cuda_graphkit as gk


@cuda.jit
def logistic(out: Any, x: Any) -> None:
    i = cuda.grid(1)
    out[i] = 3.7 * x[i] * (1 - x[i])


def iterate(x: Any, y: Any, stream: Any = 0) -> None:
    for _ in range(25):
        logistic[256, 256, stream](y, x)
        logistic[256, 256, stream](x, y)


def setup() -> tuple[Callable[..., None], tuple[Any, ...]]:
    start = np.linspace(0.1, 0.9, 256 * 256, dtype=np.float32)
    return iterate, (cuda.to_device(start), cuda.to_device(start))


if __name__ == "__main__":
    step, args = setup()
    step = gk.graphed(step)
    for _ in range(10):
        step(*args)
    print(args[0].copy_to_host()[:4], step.stats)
