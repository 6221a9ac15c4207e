"""Numbers in copy_inputs give the plain call's results with CuPy, or are refused."""

import numpy as np
import pytest
from support import gpu_library, replays

import cuda_graphkit as gk

cupy = gpu_library("cupy")
pytestmark = pytest.mark.usefixtures("device")


def kernel(parameter, value):
    source = f'extern "C" __global__ void shift(float *x, {parameter}) {{ x[threadIdx.x] += {value}; }}'
    return cupy.RawKernel(source, "shift")


@pytest.mark.parametrize("also_as_an_array", [False, True])
@pytest.mark.parametrize(
    ("parameter", "number"), [("float t", np.float32(3)), ("double t", 3.0), ("long long t", 3)]
)
def test_a_raw_kernel_that_takes_the_number_by_value(parameter, number, also_as_an_array):
    shift, x = kernel(parameter, "t"), cupy.zeros(4, "f")

    def step(x, t):
        shift((1,), (4,), (x, t))
        return x * t if also_as_an_array else None

    with pytest.raises(gk.AuditError, match=f"`{parameter}` could take it by value"):
        gk.graphed(step, copy_inputs="t")(x, number)
    assert x.tolist() == [0] * 4


def test_a_raw_kernel_that_takes_a_pointer():
    shift, x = kernel("const float *t", "*t"), cupy.zeros(4, "f")
    cached = gk.graphed(lambda x, t: shift((1,), (4,), (x, t)), copy_inputs="t")
    for t in range(6):
        cached(x, float(t))
    assert x.tolist() == [15] * 4 and replays(cached) == 4


def test_a_unix_time_beside_single_precision():
    def advance(level, t):
        level[0] = np.sin(2 * np.pi * t / 44712)

    cached, found, wanted = gk.graphed(advance, copy_inputs="t"), cupy.zeros(4, "f"), cupy.zeros(4, "f")
    for step in range(6):
        cached(found, 1.7e9 + 20 * step)
        advance(wanted, 1.7e9 + 20 * step)
        assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-6)
    assert replays(cached) == 4


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("start", [1, 0.5, 1.7e9])
def test_a_number_does_not_widen_the_result(dtype, start):
    def function(x, t):
        return x * (t - start)

    cached, x = gk.graphed(function, copy_inputs="t"), cupy.ones(4, dtype)
    for step in range(5):
        found, wanted = cached(x, start + step), function(x, start + step)
        assert (found.dtype, found.tolist()) == (wanted.dtype, wanted.tolist())
