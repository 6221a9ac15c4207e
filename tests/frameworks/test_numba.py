import numpy as np
import pytest
from support import against_eager, beside, gpu_library, replays, until_replayed

import cuda_graphkit as gk

cuda = gpu_library("numba.cuda")
pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:.*Grid size")]


@cuda.jit
def scale(out, x, factor):
    i = cuda.grid(1)
    if i < x.size:
        out[i] = x[i] * factor


def twice(x, factor):
    scratch, out = cuda.device_array_like(x), cuda.device_array_like(x)
    scale[1, 32](scratch, x, factor)
    scale[1, 32](out, scratch, factor)
    return out


def test_temporaries_and_results_on_the_default_stream():
    cached, x, kept = gk.graphed(twice), cuda.to_device(np.zeros(32)), []
    for value in range(30):  # enough for Numba to flush its deferred frees
        x.copy_to_device(np.full(32, float(value)))
        kept.append((cached(x, 2), cuda.to_device(np.full(32, 7.0))))
    assert [(out[0], sentinel[0]) for out, sentinel in kept] == [(4 * value, 7) for value in range(30)]
    assert replays(cached) == 28


def test_a_changed_scalar_or_view():
    cached, x = gk.graphed(twice), cuda.to_device(np.arange(32.0))
    for part, factor in ((slice(16), 2), (slice(16), 3), (slice(8, 32), 3)):
        for out in until_replayed(cached, lambda part=part, factor=factor: cached(x[part], factor)):
            assert out.copy_to_host().tolist() == (np.arange(32.0)[part] * factor**2).tolist()


def test_a_numba_stream():
    stream, x = cuda.stream(), cuda.to_device(np.ones(32))
    cached = gk.graphed(lambda x, stream: scale[1, 32, stream](x, x, 2), stream=stream)
    until_replayed(cached, lambda: cached(x))
    stream.synchronize()
    assert x[0] == 8


@pytest.mark.filterwarnings("ignore:.*Host array")
@pytest.mark.parametrize(
    "function", [lambda x, host: scale[1, 32](x, host, 2), lambda x, host: x.copy_to_device(host * 2)]
)
def test_a_host_array_is_never_replayed_stale(function):
    cached, x, host = gk.graphed(function), cuda.to_device(np.zeros(32)), np.ones(32)
    with pytest.warns(gk.EagerFallbackWarning):
        for value in (1, 1, 1, 1, 5):
            host[:] = value
            x.copy_to_device(np.zeros(32))
            cached(x, host)
            assert x[0] == 2 * value


def test_arrays_that_move_and_a_pool_for_two_sizes():
    cached, inputs = (
        gk.graphed(twice),
        [cuda.to_device(np.full(size, 1.0 + n)) for size in (32, 16) for n in range(5)],
    )
    results = [cached(x[::2], 2) for x in inputs]
    assert [set(each.copy_to_host()) for each in results] == [{4.0 + 4 * n} for n in range(5)] * 2
    assert (cached.stats.captures, cached.stats.evictions, replays(cached)) == (2, 0, 6)


def test_a_host_array_that_is_only_copied_is_fed():
    cached = gk.graphed(lambda host: twice(cuda.to_device(host), 2))
    assert [cached(np.full(32, float(value)))[31] for value in range(5)] == [0, 4, 8, 12, 16]
    assert replays(cached) == 3


def test_a_named_number():
    @cuda.jit
    def shift(x, t):
        x[cuda.grid(1)] += t[()]

    cached, x = gk.graphed(lambda x, t: shift[1, 32](x, t), copy_inputs="t"), cuda.to_device(np.zeros(32))
    for t in range(5):
        cached(x, t + 0.1)
    assert x[0] == pytest.approx(10.5, abs=1e-12) and replays(cached) == 3


@pytest.mark.parametrize("neighbour", [None, "idle"])
@pytest.mark.parametrize(
    ("work", "is_replayed"),
    [
        (lambda x, y: cuda.cudadrv.driver.device_memset(y, 0, y.nbytes), True),
        (lambda x, y: y.gpu_data.memset(0), True),
        (lambda x, y: y.copy_to_device(x), True),
        (lambda x, y: y.copy_to_device(x, stream=cuda.external_stream(0)), True),
        (lambda x, y: scale[1, 32](y, y, x[0]), False),
        (lambda x, y: scale[1, 32](y, y, float(x.copy_to_host().sum())), False),
    ],
)
def test_transfers_on_the_default_stream_are_not_lost(work, is_replayed, neighbour):
    def program(wrap):
        def step(x, y):
            scale[1, 32](x, x, 2.0)
            work(x, y)

        cached, x, y = wrap(step), cuda.to_device(np.ones(32)), cuda.to_device(np.ones(32))
        for _ in range(6):
            y.copy_to_device(np.ones(32))
            cached(x, y)
            yield x[0], y[0]

    with beside(neighbour):
        cached, _ = against_eager(lambda wrap: list(program(wrap)))
    assert bool(replays(cached)) == is_replayed, cached.explain()
