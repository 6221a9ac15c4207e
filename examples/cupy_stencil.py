"""Jacobi iterations in CuPy. Every line makes temporaries, which the cache keeps in a pool of their own."""

from collections.abc import Callable

import cupy

import cuda_graphkit as gk


def relax(u: cupy.ndarray) -> cupy.ndarray:
    for _ in range(10):
        average = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        change = average - u[1:-1, 1:-1]
        u[1:-1, 1:-1] = average
    return cupy.abs(change).max()


def setup(size: int = 512) -> tuple[Callable[..., cupy.ndarray], tuple[cupy.ndarray]]:
    u = cupy.zeros((size, size), cupy.float32)
    u[0] = 1
    return relax, (u,)


if __name__ == "__main__":
    step, args = setup()
    step = gk.graphed(step)
    print([round(float(step(*args)), 5) for _ in range(10)], step.stats)
