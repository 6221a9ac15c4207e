"""CuPy code that reads to the host, replayed unedited."""

import numpy as np
import pytest
from support import against_eager, gpu_library, line_of, replays

cupy = gpu_library("cupy")
from cupyx.scipy import sparse  # noqa: E402
from cupyx.scipy.sparse.linalg import cg  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


def replays_like_eager(program, least):
    cached, texts = against_eager(program)
    assert texts == [] and replays(cached) >= least, (cached.stats, cached.explain())
    return cached


@pytest.mark.parametrize(
    "is_small",
    [lambda x: x < 0.01, lambda x: float(x) < 0.01, lambda x: x.item() < 0.01, lambda x: (x < 0.01).get()],
)
def test_a_solver_that_converges(is_small):
    def program(wrap):
        sweeps, u, seen = cupy.zeros(()), cupy.ones(8), []

        @wrap
        def sweep(u):
            sweeps[...] += 1
            new = u / 2
            return (u + 1, True) if is_small(cupy.linalg.norm(new - u)) else (new, False)

        for _ in range(40):
            u, is_done = sweep(u)
            seen.append((u.tolist(), is_done))
        return seen, sweeps.item()

    assert "path 2" in replays_like_eager(program, 32).explain()


def test_a_loop_whose_trip_count_changes_and_a_returned_number():
    def program(wrap):
        @wrap
        def shrink(x):
            while x.max() > 1:
                x = x / 2
            return float(x.sum())

        return [shrink(cupy.full(8, 2.0 ** (index % 3) + index / 100)) for index in range(24)]

    replays_like_eager(program, 14)


def test_boolean_masks_and_lists_as_indices():
    def program(wrap):
        mask, order = cupy.arange(6) % 2 == 0, [2, 0, 1]

        @wrap
        def bounce(x):
            x[mask, :] = x[mask, :][:, order] + 1
            x[np.array([1, 3]), 0] *= 2
            return cupy.nonzero(mask)[0]

        x, seen = cupy.arange(18.0).reshape(6, 3), []
        for index in range(16):
            mask[1], order[0] = index >= 6, 2 if index < 12 else 1
            seen.append((bounce(x).tolist(), x.tolist()))
        return seen

    replays_like_eager(program, 6)


def test_conjugate_gradients_on_one_system():
    def program(wrap):
        matrix = sparse.diags([-1.0, 4.0, -1.0], [-1, 0, 1], shape=(64, 64), format="csr")
        target, solve = cupy.ones(64), wrap(lambda start: cg(matrix, target, start, rtol=1e-6)[0])
        return [solve(cupy.full(64, index % 2 / 10)).tolist() for index in range(12)]

    replays_like_eager(program, 5)


def test_a_value_that_keeps_changing_is_named():
    def program(wrap):
        scaled = wrap(lambda x: x * float(x.sum()))
        return [scaled(cupy.full(4, value)).tolist() for value in range(12)]

    _, (text,) = against_eager(program)
    assert line_of(program, "float(") + "it reads a value to the host that keeps changing" in text
