import gc
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import kernels
import numpy as np
import pytest
from cuda.core import Stream
from kernels import enqueue
from support import against_eager, beside, gpu_library, replays, settle, until_replayed

import cuda_graphkit as gk
from cuda_graphkit._driver.calls import memory_type
from cuda_graphkit.interop import ranks

cupy = gpu_library("cupy")
from cuda_graphkit.interop.cupy import scope  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


def polynomial(x):
    return (x * x + 1) * (x - 2)


def same(a, b):
    return bool(cupy.array_equal(a, b))


def test_sentinels_survive_replays_also_after_emptying_the_pool():
    cached, x = gk.graphed(polynomial), cupy.arange(1024, dtype="f")
    until_replayed(cached, lambda: cached(x))
    for _ in range(2):
        sentinels = [cupy.full(1024, 7, "f") for _ in range(8)]
        x += 1
        assert same(cached(x), polynomial(x))
        assert all((each == 7).all() for each in sentinels)
        del sentinels
        cupy.get_default_memory_pool().free_all_blocks()
    assert replays(cached) == 3


def test_results_stay_right_after_later_calls_and_after_the_cache():
    cached, x, results = gk.graphed(lambda x: {"y": (x + 1, x.reshape(2, 2).T * 2)}), cupy.zeros(4), []
    for value in range(5):
        x[:] = cupy.arange(4) + value
        results.append((cached(x)["y"], x.copy()))
    assert replays(cached) == 3
    del cached
    settle()
    assert all(same(a, x + 1) and same(b, x.reshape(2, 2).T * 2) for (a, b), x in results)


@pytest.mark.parametrize("view", [lambda x: x[:96], lambda x: x[::2], lambda x: x[:64].view("i")])
def test_another_shape_stride_or_dtype(view):
    cached, x = gk.graphed(lambda x: x.sum()), cupy.arange(128, dtype="f")
    for each in (x[:64], view(x)):
        assert all(same(got, each.sum()) for got in until_replayed(cached, lambda each=each: cached(each)))


@pytest.mark.parametrize(
    "first, second",
    [
        (lambda x: x, lambda x: x.T),
        (lambda x: x[:1], lambda x: x[::4]),
        (lambda x: x[:2, :2], lambda x: x.ravel()[:4].reshape(2, 2)),
    ],
)
def test_views_that_differ_only_in_their_strides(first, second):
    cached, x = gk.graphed(lambda x: (x + 1, x.strides)), cupy.arange(16.0).reshape(4, 4)
    for view in (first(x), second(x)):
        for total, strides in until_replayed(cached, lambda view=view: cached(view)):
            assert same(total, view + 1) and strides == view.strides


@pytest.mark.parametrize("shape", [(), (0,), (1,), (6,), (0, 3), (3, 0), (1, 6), (2, 3), (6, 1), (2, 3, 4)])
def test_the_check_reads_what_the_array_says(shape):
    for x in (cupy.zeros(shape, "f"), cupy.zeros(shape, "d", order="F")):
        cached, y = gk.graphed(lambda x, y: y + 1), cupy.zeros(1)
        until_replayed(cached, partial(cached, x, y))
        read = next(tensor for tensor in cached.documents()[0].tensors if tensor.name == "x")
        assert (read.address, read.shape, read.strides) == (x.data.ptr, x.shape, x.strides)


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_view_has_the_base_that_it_has_eagerly(rows, moves):
    def views(x, part):
        new = x + 1
        return x[:, 1:], x.view("i"), part[::-1], new.T, new, new[:, ::2]

    def program(wrap):
        step, seen = wrap(views), []
        inputs = [(cupy.full((rows, 6), at, "f"), cupy.arange(8.0)) for at in range(8 if moves else 1)]
        for x, whole in inputs * (1 if moves else 8):
            results = step(x, whole[2:])
            owners = [None, x, whole, results[4]]
            seen += [([each.base is owner for owner in owners], each.tolist()) for each in results]
        return seen

    cached, texts = against_eager(program)
    assert texts == [] and replays(cached) >= 4


def test_a_shape_that_is_changed_in_place():
    cached, x = gk.graphed(lambda x: x.sum(0)), cupy.arange(16.0)
    for x.shape in ((2, 8), (8, 2)):
        assert all(same(got, x.sum(0)) for got in until_replayed(cached, lambda: cached(x)))


@pytest.mark.parametrize(
    "overrides", [{}, {"shape": property(lambda self: cupy.ndarray.shape.__get__(self))}]
)
def test_a_subclass(overrides):
    cached, x = gk.graphed(lambda x: cupy.asarray(x) + 1), cupy.arange(16.0).reshape(4, 4)
    cls = type("Subclass", (cupy.ndarray,), overrides)
    for view in (x.view(type=cls), x.T.view(type=cls)):
        assert all(same(got, view + 1) for got in until_replayed(cached, partial(cached, view)))


def test_the_current_stream_is_followed():
    cached, x, side = gk.graphed(lambda x: x.__iadd__(1)), cupy.zeros(4), cupy.cuda.Stream(non_blocking=True)
    until_replayed(cached, lambda: cached(x, generation=1))
    cupy.cuda.Device().synchronize()
    with side:
        enqueue("spin", Stream.from_handle(side.ptr), np.int64(10**8))
        x *= 10
        assert until_replayed(cached, lambda: cached(x, generation=1))[-1] is x
        assert x.tolist() == [33] * 4


def test_a_stream_that_use_made_current_stays_current():
    cached, x, side = gk.graphed(polynomial), cupy.ones(4), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    side.use()
    try:
        assert all(same(each, polynomial(x)) for each in until_replayed(cached, lambda: cached(x)))
        assert cupy.cuda.get_current_stream() is side
    finally:
        cupy.cuda.Stream.null.use()


def test_a_named_stream_becomes_current():
    x, side = cupy.ones(4), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    cached = gk.graphed(polynomial, stream=side)
    results = until_replayed(cached, lambda: cached(x))
    side.synchronize()
    assert all(same(each, polynomial(x)) for each in results)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * cupy.tile(x, 1 << 12).get().sum(),
        lambda x: (cupy.cuda.get_current_stream().synchronize(), x + 1)[1],
    ],
)
def test_what_cannot_be_captured_runs_eagerly(function):
    cached, x = gk.graphed(function), cupy.ones((2, 2))
    allocator = cupy.cuda.get_allocator()
    with pytest.warns(gk.EagerFallbackWarning):
        assert all(same(cached(x), function(x)) for _ in range(100))
    assert (cupy.cuda.get_allocator(), cupy.cuda.get_current_stream().ptr) == (allocator, 0)
    later = gk.graphed(polynomial)
    assert same(until_replayed(later, lambda: later(x))[-1], polynomial(x))


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("draw", [lambda: cupy.random.rand(8), lambda: cupy.random.exponential(1, size=8)])
def test_host_seeded_random_numbers_never_repeat(draw):
    cached = gk.graphed(draw)
    assert len({cached().tobytes() for _ in range(6)}) == 6


def test_a_generator_with_device_state_replays():
    generator, twin = (cupy.random.default_rng(1) for _ in range(2))
    cached = gk.graphed(lambda: generator.random(8))
    assert all(same(cached(), twin.random(8)) for _ in range(5))
    assert replays(cached) == 3


def test_an_fft_plan_outlives_cupys_plan_cache():
    cached, x = gk.graphed(lambda x: cupy.fft.fft(x)), cupy.arange(3000, dtype="F")
    expected = until_replayed(cached, lambda: cached(x))[0]
    cupy.fft.config.get_plan_cache().clear()
    sentinels = [cupy.full(3000, 7, "F") for _ in range(8)]
    assert same(cached(x), expected) and all((each == 7).all() for each in sentinels)


def test_copy_inputs():
    cached, inputs = gk.graphed(polynomial, copy_inputs="x"), [cupy.full(8, value, "f") for value in range(6)]
    assert all(same(cached(x), polynomial(x)) for x in inputs)
    assert replays(cached) == 4


def test_a_dropped_input_under_a_bound_generation():
    cached, x = gk.graphed(polynomial), cupy.full(1 << 20, 3, "f")
    until_replayed(cached, lambda x=x: cached(x, generation=2))
    del x
    cupy.get_default_memory_pool().free_all_blocks()
    sentinel = cupy.full(1 << 20, 7, "f")
    assert (cached(sentinel, generation=2) == 10).all()


def test_device_memory_levels_off():
    cache, x, addresses = gk.GraphCache(max_entries=4, outputs="borrow"), cupy.ones(1 << 20, "f"), set()
    for key in range(40):
        addresses.add([cache.run(key, polynomial, x) for _ in range(20)][-1].data.ptr)
        cupy.cuda.Device().synchronize()
    # Free memory would count other processes too, so ask which results the driver still knows.
    assert cache.stats.captures == 40 and sum(map(bool, map(memory_type, addresses))) <= 3 * 6


def test_audit_sees_an_ignored_scalar_and_ignores_temporaries():
    class Deep:
        factor = 2.0

    deep, x = Deep(), cupy.ones(8)
    cached = gk.graphed(lambda x: polynomial(x) * deep.factor, audit=1, ignore=[deep])
    for _ in range(5):
        cached(x)
    assert cached.stats.audits == 3
    deep.factor = 3.0
    with pytest.raises(gk.AuditError, match=r"node 4 \(cupy_multiply.*argument 1"):
        cached(x)


def test_dlpack_only_arrays():
    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    cached, x = gk.graphed(lambda x: x.array.sum()), cupy.arange(8.0)
    for size in (4, 8):
        results = until_replayed(cached, lambda size=size: cached(Foreign(x[:size])))
        assert [float(each) for each in results] == [sum(range(size))] * 3


def test_wrapping_and_labelling_cupys_own_capture():
    x, side = cupy.zeros(4), cupy.cuda.Stream(non_blocking=True)
    x += 0
    cupy.cuda.Device().synchronize()
    with side:
        side.begin_capture()
        x += 1
        with gk.label("second"):
            x += 2
        theirs = side.end_capture()
    graph = gk.wrap(theirs)
    assert [[label.name for label in node.labels] for node in graph.to_document().nodes] == [[], ["second"]]
    gk.wrap(theirs, executable=True).launch(side)
    side.synchronize()
    assert x.tolist() == [3] * 4


def test_a_kernel_made_inside_outlives_clear_memo():
    source = 'extern "C" __global__ void bump(float* x) { x[threadIdx.x] += 1; }'
    cached, x = gk.graphed(lambda x: cupy.RawKernel(source, "bump")((1,), (8,), (x,))), cupy.zeros(8, "f")
    until_replayed(cached, lambda: cached(x))
    x.fill(0)
    for _ in range(6):
        cupy.clear_memo()
        gc.collect()
        cached(x)
    assert x.tolist() == [6] * 8 and replays(cached) == 7


def test_a_refused_capture_leaves_no_uncomputed_array():
    def program(wrap):
        state = {"u": cupy.zeros(4, "f")}

        @wrap
        def step():
            state["u"] = state["u"] + 1
            cupy.cuda.get_current_stream().synchronize()

        return [(step(), state["u"].tolist()) for _ in range(8)]

    assert against_eager(program)[0].stats.failures


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, 2], lambda x: x[1:, ::-3]])
def test_a_view_that_moves_and_is_written(view):
    def program(wrap):
        def step(x):
            x += 1
            return x * 2

        step, wholes = wrap(step), [cupy.arange(64.0).reshape(8, 8) + value for value in range(5)]
        return [step(view(whole)).tolist() for whole in wholes], [each.tolist() for each in wholes]

    assert replays(against_eager(program)[0]) == 3


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, ::2]])
def test_a_numpy_array_and_a_number_are_fed(view):
    cached = gk.graphed(lambda host, t: cupy.asarray(host, dtype="f") * t, copy_inputs="t")
    for value in range(5):
        host = view(np.arange(40_000.0).reshape(200, 200) + value)
        found, wanted = cached(host, value / 2), cupy.asarray(host, dtype="f") * (value / 2)
        assert (found == wanted).all() and (found.dtype, found.strides) == (wanted.dtype, wanted.strides)
    assert replays(cached) == 3


def test_shapes_share_a_pool_and_buckets_pad():
    cached = gk.graphed(polynomial, buckets={"axes": "n", "n": [1 << 18, 1 << 19, 1 << 20]})
    cached.capture_buckets(cupy.ones(5, "f"))
    largest = gk.graphed(polynomial, copy_inputs="x", max_bytes=1 << 30)
    until_replayed(largest, lambda: largest(cupy.ones(1 << 20, "f")))
    for size in (3, 300_000, 1 << 20):
        x = cupy.arange(size, dtype="f")
        assert (cached(x) == polynomial(x)).all()
    assert replays(cached) >= 2 and cached.stats.evictions == 0 and cached.stats.bytes <= largest.stats.bytes


@pytest.mark.parametrize("joins", [False, True])
def test_the_runtime_given_a_stream_that_is_a_bare_integer(joins):
    runtime = cupy.cuda.runtime
    other, event = runtime.streamCreateWithFlags(runtime.streamNonBlocking), runtime.eventCreateWithFlags(2)

    def order(first, then):
        if joins:
            runtime.eventRecord(event, first)
            runtime.streamWaitEvent(then, event)

    def copy(target, source, number):
        arguments = target.data.ptr, source.data.ptr, source.nbytes, runtime.memcpyDeviceToDevice
        runtime.memcpyAsync(*arguments, stream=number)

    def program(wrap):
        def step(x, source, target):
            x += 1
            order(cupy.cuda.get_current_stream().ptr, other)
            copy(target, source, other)
            order(other, cupy.cuda.get_current_stream().ptr)

        cached, seen = wrap(step), []
        x, source, target = (cupy.zeros(1) for _ in range(3))
        for _ in range(100):  # the interpreter shortens a builtin's call once it has made it often
            copy(target, source, other)
        for call in range(6):
            source.fill(call)
            runtime.deviceSynchronize()
            cached(x, source, target)
            runtime.deviceSynchronize()
            seen.append((x.item(), target.item()))
        return seen

    cached, texts = against_eager(program)
    runtime.eventDestroy(event)
    runtime.streamDestroy(other)
    assert replays(cached) == 0 and ("bare handle" if joins else "adds nothing to the graph") in texts[0]


def test_a_look_at_the_memory_in_use():
    x = cupy.ones(4)
    cached = gk.graphed(lambda: (x + 1, cupy.get_default_memory_pool().used_bytes()))
    with pytest.warns(gk.EagerFallbackWarning, match="how much device memory"):
        for _ in range(4):
            cached()
    assert replays(cached) == 0


def test_two_generators_never_share_a_graph():
    def program(wrap):
        draw = wrap(lambda generator: generator.random(4))
        generators = (cupy.random.default_rng(seed) for seed in (1, 2, 1))
        return [draw(each).tolist() for each in generators for _ in range(4)]

    cached, _ = against_eager(program)
    assert replays(cached) >= 3


def test_a_callback_on_the_stream_runs_once_for_each_call():
    x, heard = cupy.ones(4), []
    cached = gk.graphed(lambda: (x + 1, cupy.cuda.get_current_stream().launch_host_func(heard.append, 1)))
    with pytest.warns(gk.EagerFallbackWarning, match="call a Python function"):
        for _ in range(6):
            cached()
    cupy.cuda.runtime.deviceSynchronize()
    assert (heard, cached.stats.captures) == ([1] * 6, 0)


def test_state_that_is_kept_by_stream():
    def program(wrap):
        x, totals = cupy.ones(4), {}

        @wrap
        def step():
            total = totals.setdefault(cupy.cuda.get_current_stream().ptr, cupy.zeros(4))
            total += x
            return total * 1

        return [step().tolist() for _ in range(6)], list(totals)

    _, warned = against_eager(program)
    assert any("the current stream" in each for each in warned)


def test_a_collective_of_nccl_is_not_captured(monkeypatch):
    class Communicator:
        def allReduce(self, x):
            x += 1

    monkeypatch.setattr(ranks, "has_other_ranks", lambda: True)
    x, communicator = cupy.zeros(1), Communicator()
    cached = gk.graphed(lambda: communicator.allReduce(x))
    with pytest.warns(gk.EagerFallbackWarning, match="other ranks"):
        for _ in range(4):
            cached()
    assert (x.item(), cached.stats.captures) == (4, 0)


def test_a_call_that_does_not_use_cupy_leaves_its_functions_alone(stream, monkeypatch):
    intercepted = []
    monkeypatch.setattr(scope, "intercept_products", intercepted.append)
    vector, x = kernels.Vector([0]), cupy.zeros(1)
    without, using = gk.graphed(kernels.add, stream=stream), gk.graphed(lambda x: x + 1)
    until_replayed(without, lambda: without(vector, 1))
    assert not intercepted
    until_replayed(using, lambda: using(x))
    assert intercepted


@pytest.mark.parametrize(
    "synchronize", [lambda: cupy.cuda.Device().synchronize(), lambda: cupy.cuda.runtime.deviceSynchronize()]
)
def test_another_thread_synchronises_the_device_during_a_capture(synchronize):
    x, futures = cupy.ones(4), []

    def interfere():
        if cupy.cuda.get_current_stream().is_capturing():
            assert isinstance(x.device, cupy.cuda.Device) and x.device == cupy.cuda.Device()
            futures.append(pool.submit(synchronize))
            wait(futures, 0.2)

    def step(x):
        with cupy.cuda.Device(0):
            return x * 2, interfere()

    cached = gk.graphed(step, ignore=[interfere, futures], strict=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(synchronize).result()
        results = [cached(x)[0].tolist() for _ in range(4)]
    assert [each.result() for each in futures] == [None]
    assert results == [[2] * 4] * 4 and replays(cached) == 2


@pytest.mark.parametrize(
    "work",
    [
        lambda x, y, host: y.data.memset(0, y.nbytes),
        lambda x, y, host: y.data.copy_from_device(x.data, y.nbytes),
        lambda x, y, host: y.data.copy_from(x.data, y.nbytes),
        lambda x, y, host: y.data.copy_from_host(host.ctypes.data, y.nbytes),
        lambda x, y, host: x.data.copy_to_host(host.ctypes.data, y.nbytes),
        lambda x, y, host: y.set(host),
        lambda x, y, host: x.get(out=host),
        lambda x, y, host: cupy.cuda.runtime.memset(y.data.ptr, 0, y.nbytes),
    ],
)
def test_synchronous_transfers_are_not_lost_beside_another_thread(work):
    def program(wrap):
        def step(x, y, host):
            x += 1
            work(x, y, host)

        cached, x, y, host = wrap(step), cupy.ones(4), cupy.ones(4), np.zeros(4)
        for _ in range(6):
            y.fill(-1)
            cached(x, y, host)
            yield x.tolist(), y.tolist(), host.tolist()

    with beside("idle"):
        against_eager(lambda wrap: list(program(wrap)))
