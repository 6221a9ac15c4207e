import ctypes
import functools
import gc
import sys
import warnings

import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked
from support import against_eager, chain, replays, settle, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.graph._stream import is_being_captured, stream_handle


def synchronising(x, stream):
    with gk.label("inside"):
        add(x, 1, stream)
        stream.sync()
        add(x, 1, stream)


def is_restored(stream, x):
    """Whether the collector is on, and a new capture works and carries no leftover label."""
    return gc.isenabled() and [node.labels for node in chain(stream, x, 1).to_document().nodes] == [()]


def test_a_function_that_synchronises_runs_eagerly_with_one_warning(stream):
    cached, x = gk.graphed(synchronising, stream=stream), Vector([0])
    with pytest.warns(gk.EagerFallbackWarning, match="CAPTURE_UNSUPPORTED") as caught:
        for _ in range(100):
            cached(x)
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert (x.read(), cached.stats.eager, cached.stats.entries) == ([200], 100, 0)
    assert 1 <= cached.stats.failures < 10
    assert is_restored(stream, x)


def test_strict_raises_and_runs_nothing(stream):
    cached, x = gk.graphed(synchronising, stream=stream, strict=True), Vector([0])
    cached(x)
    for _ in range(100):
        with pytest.raises(gk.CaptureError, match="cannot run as a graph"):
            cached(x)
    assert x.read() == [2]
    assert is_restored(stream, x)


class Trigger:
    error = None


@pytest.mark.parametrize("strict", [False, True])
def test_the_functions_own_exception_reaches_the_caller_unchanged(stream, strict):
    def step(x, trigger, stream):
        with gk.label("inside"):
            add(x, 1, stream)
            if trigger.error:
                raise trigger.error

    cached, x, trigger = gk.graphed(step, stream=stream, strict=strict), Vector([0]), Trigger()
    cached(x, trigger)
    for _ in range(100):
        trigger.error = KeyError("mine")
        with pytest.raises(KeyError) as caught:
            cached(x, trigger)
        assert caught.value is trigger.error and caught.value.__context__ is None
    assert x.read() == [101]
    assert is_restored(stream, x)
    trigger.error = None
    until_replayed(cached, lambda: cached(x, trigger))


def test_an_interrupt_during_a_capture(stream):
    def step(x, stream):
        add(x, 1, stream)
        if is_being_captured(stream_handle(stream)):
            raise KeyboardInterrupt

    cached, x = gk.graphed(step, stream=stream), Vector([0])
    cached(x)
    with pytest.raises(KeyboardInterrupt):
        cached(x)
    assert x.read() == [1] and is_restored(stream, x)


def test_old_graphs_are_collected_during_a_capture(stream):
    x, trigger = Vector([0]), Trigger()

    def step(x, trigger, stream):
        add(x, 1, stream)
        trigger.garbage = None
        gc.collect()
        add(x, 1, stream)

    old, cached = gk.graphed(add, stream=stream), gk.graphed(step, stream=stream, ignore=[trigger])
    until_replayed(old, lambda old=old: old(x, 0))
    cached(x, trigger)
    trigger.garbage = [old, chain(stream, x, 1).instantiate()]
    trigger.garbage.append(trigger.garbage)
    del old
    assert len(until_replayed(cached, lambda: cached(x, trigger))) == 2
    assert x.read() == [6]


@pytest.mark.parametrize("joins", [False, True])
def test_a_stream_that_the_function_makes(device, stream, joins):
    def program(wrap):
        def step(x, y, stream):
            other = device.create_stream()
            add(x, 1, stream)
            if joins:
                other.wait(stream)
            add(y, 1, other)
            if joins:
                stream.wait(other)

        cached, x, y = wrap(functools.partial(step, stream=stream), stream=stream), Vector([0]), Vector([0])
        for _ in range(6):
            cached(x, y)
            checked(driver.cuCtxSynchronize())  # nothing else orders the unjoined streams of two calls
        return x.read(), y.read()

    cached, texts = against_eager(program)
    assert bool(replays(cached)) == joins and any("never joins" in each for each in texts) != joins


@pytest.mark.parametrize("check", ["arguments", "graph"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_host_buffer_that_is_filled_copied_and_put_back(stream, check, writes):
    def program(wrap):
        host, out = (ctypes.c_float * 1)(1), Vector([0])

        def upload():
            checked(driver.cuMemcpyAsync(out.address, ctypes.addressof(host), 4, stream.handle))

        def borrow_and_upload():
            host[0] = 5
            upload()
            host[0] = 1

        cached = wrap(borrow_and_upload if writes else upload, stream=stream)
        return [(cached(), out.read()) for _ in range(5)]

    cached, _ = against_eager(program, check=check)
    assert (cached.stats.captures > 0) != writes


def test_a_function_that_enqueues_nothing(stream):
    cached = gk.graphed(lambda value: value + 1, stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="enqueued nothing"):
        assert [cached(1) for _ in range(4)] == [2] * 4


def test_an_array_on_another_device(stream):
    from cuda.core import Buffer, MemoryResource

    class Elsewhere(MemoryResource):
        is_device_accessible, is_host_accessible, device_id = True, False, 1

        def deallocate(self, ptr, size, *, stream=None):
            pass

    x = Vector([0])
    remote = Buffer.from_handle(x.address, 4, mr=Elsewhere(), stream=stream)
    cached = gk.graphed(lambda remote, stream: add(x, 1, stream), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="on device 1"):
        for _ in range(3):
            cached(remote)
    assert x.read() == [3]


@pytest.mark.parametrize("generation", [0, 4])
def test_a_warm_function_inside_another_capture(stream, generation):
    inner, x = gk.graphed(add, stream=stream), Vector([0])
    until_replayed(inner, lambda: inner(x, 1, generation=generation))
    with gk.capture(stream) as graph:
        inner(x, 1, generation=generation)
    assert (len(graph.nodes), x.read()) == (1, [3])

    outer = gk.graphed(lambda: inner(x, 1, generation=generation), stream=stream)
    assert len(until_replayed(outer, outer)) == 3
    assert x.read() == [6]


def test_each_driver_call_fails_in_turn(fake, device, stream):
    def step(x, amount, stream):
        scratch = device.allocate(64, stream=stream)
        scratch.close(stream)
        add(x, amount, stream)

    x, skip, has_failed = Vector([0]), 0, True
    before = fake.live()
    while has_failed:
        x.write([0])
        cached, expected = gk.graphed(step, stream=stream, max_entries=1, audit=2), 0
        fake.fail(skip=skip)
        for amount in (1, 1, 1, 1, 10, 10, 10):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", gk.EagerFallbackWarning)
                try:
                    cached(x, amount)
                    expected += amount
                except Exception as error:
                    assert type(error).__module__.startswith("cuda.core"), (skip, error)
        del cached
        has_failed, skip = fake.stop_failing(), skip + 1
        settle()
        assert (x.read(), fake.live()) == ([expected], before), skip
    assert skip > 50


@pytest.mark.parametrize("is_monitoring_taken", [False, True])
@pytest.mark.parametrize("only_under_capture", [False, True])
def test_an_error_that_the_function_catches(stream, only_under_capture, is_monitoring_taken, request):
    if is_monitoring_taken and hasattr(sys, "monitoring"):
        sys.monitoring.use_tool_id(3, "another tool")
        request.addfinalizer(lambda: sys.monitoring.free_tool_id(3))

    def fast_amount():
        if not only_under_capture:
            raise RuntimeError("no kernel for this CUDA device")
        if is_being_captured(int(stream.handle)):
            raise NotImplementedError("this is unsupported during stream capture")
        return 1

    def program(wrap):
        def step(x):
            try:
                amount = fast_amount()
            except RuntimeError:
                amount = 100
            add(x, amount, stream)

        cached, x = wrap(step), Vector([0])
        return [(cached(x), x.read()) for _ in range(6)]

    tracer = sys.gettrace()
    cached, texts = against_eager(program, stream=stream)
    assert bool(replays(cached)) != only_under_capture and sys.gettrace() is tracer
    assert any("and caught it" in each for each in texts) == only_under_capture
