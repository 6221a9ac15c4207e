"""Calls that cannot be captured, and calls that raise.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import gc
import sys
import types

import pytest
from kernels import Vector, add
from support import (
    against_eager,
    chain,
    filled,
    first,
    plus_one,
    replays,
    until_replayed,
)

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


def test_a_function_that_enqueues_nothing(stream):
    cached = gk.graphed(lambda value: value + 1, stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="enqueued nothing"):
        assert [cached(1) for _ in range(4)] == [2] * 4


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


def test_a_strict_cache_raises_with_the_state_as_it_was(stream):
    state = types.SimpleNamespace(u=filled(stream, 0), names=[])

    @gk.graphed(stream=stream, strict=True)
    def step():
        state.names.append("step")
        state.u = plus_one(state.u, stream)
        stream.sync()
        state.names.pop()

    step()
    before = state.u
    with pytest.raises(gk.CaptureError):
        step()
    assert state.u is before and first(before) == 1 and state.names == []


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"check": "graph"}])
def test_a_users_error_that_mentions_cuda_is_the_users(stream, options):
    trigger, x = types.SimpleNamespace(is_set=False), Vector([0])

    @gk.graphed(stream=stream, ignore=[trigger], **options)
    def step():
        add(x, 1, stream)
        if trigger.is_set:
            raise RuntimeError("expected a cuda tensor")

    step()
    trigger.is_set = True
    with pytest.raises(RuntimeError, match=r"^expected a cuda tensor$"):
        step()
    assert (x.read(), step.stats.failures) == ([2], 0)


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
