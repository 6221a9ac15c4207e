"""Conjugate gradients in CuPy. An iteration replays, with its matrix product and its convergence check."""

from collections.abc import Callable
from typing import Any

import cupy
from cupyx.scipy import sparse

import cuda_graphkit as gk

TOLERANCE = 1e-8


def iterate(matrix: Any, x: cupy.ndarray, residual: cupy.ndarray, direction: cupy.ndarray) -> bool:
    product, before = matrix @ direction, residual @ residual
    length = before / (direction @ product)
    x += length * direction
    residual -= length * product
    after = residual @ residual
    direction[...] = residual + after / before * direction
    return bool(after < TOLERANCE**2)


def solve(matrix: Any, target: cupy.ndarray, step: Callable[..., bool]) -> tuple[cupy.ndarray, int]:
    x, residual, direction = cupy.zeros_like(target), target.copy(), target.copy()
    for count in range(1, len(target) + 1):
        if step(matrix, x, residual, direction):
            return x, count
    raise ArithmeticError("The iteration did not converge.")


def laplacian(size: int) -> Any:
    beside = cupy.full(size - 1, -1.0)
    return sparse.diags([beside, cupy.full(size, 2.01), beside], [-1, 0, 1], format="csr")


if __name__ == "__main__":
    matrix, target, step = laplacian(4096), cupy.random.rand(4096), gk.graphed(iterate)
    x, count = solve(matrix, target, step)
    print(f"{count} iterations, error {float(abs(matrix @ x - target).max()):.1e}", step.stats)
