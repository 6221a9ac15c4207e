"""Side streams and events. Only a real GPU can show the races among them.

Line 4 of the contract: We check the array libraries' documented settings, modes and hooks, the functions
that you patch, the environment and the stream.
"""

import contextlib
import ctypes
import functools
import types

import numpy as np
import pytest
from building import load_extension
from cuda.bindings import driver
from cuda.core import EventOptions, Stream
from kernels import Vector, add, checked, enqueue, scale
from support import (
    against_eager,
    beside,
    bump,
    filled,
    first,
    replays,
    until_replayed,
)

import cuda_graphkit as gk

CALLS = range(6)


def dawdle(stream):
    enqueue("spin", stream, np.int64(20_000_000))


@pytest.mark.parametrize("generation", [0, 1])
def test_work_that_was_on_a_side_stream_before_the_call(device, stream, generation):
    side, x, out, seen = device.create_stream(), Vector([0]), Vector([0]), []

    @gk.graphed(stream=stream)
    def step():
        stream.wait(side)
        scale(out, x, 10, stream)

    for _ in CALLS:
        dawdle(side)
        add(x, 1, side)
        step(generation=generation)
        seen += out.read()
    assert seen == [10, 20, 30, 40, 50, 60] and replays(step) == 4


def test_work_that_goes_to_a_side_stream_after_the_call(device, stream):
    side, x, out, seen = device.create_stream(), Vector([0]), Vector([0]), []

    @gk.graphed(stream=stream)
    def step():
        dawdle(stream)
        add(x, 1, stream)
        side.wait(stream)

    for _ in CALLS:
        step()
        scale(out, x, 10, side)
        seen += out.read()
    assert seen == [10, 20, 30, 40, 50, 60] and replays(step) == 4


def test_a_replay_that_cannot_follow_its_side_stream_runs_nothing(device, stream, fake):
    side, x = device.create_stream(), Vector([0])
    step = gk.graphed(lambda: (stream.wait(side), add(x, 1, stream)), stream=stream)
    for _ in range(3):
        step()
    fake.fail("cuStreamWaitEvent")
    with pytest.warns(gk.EagerFallbackWarning, match="cuStreamWaitEvent"):
        step()
    assert x.read() == [4] and replays(step) == 1


@pytest.mark.parametrize("has_timing", [False, True])
def test_an_event_that_is_recorded_inside_and_used_outside(device, stream, has_timing):
    def program(wrap):
        options = EventOptions(timing_enabled=has_timing)
        side, owner, x, out = device.create_stream(), stream.record(options=options), Vector([0]), Vector([0])
        seen = []
        step = wrap(lambda: (dawdle(stream), add(x, 1, stream), stream.record(owner)))
        for _ in CALLS:
            step()
            side.wait(owner)
            scale(out, x, 10, side)
            seen += out.read()
        return seen

    step, texts = against_eager(program, stream=stream)
    assert bool(replays(step)) != has_timing and any("with timing" in each for each in texts) == has_timing


def test_a_failed_capture_leaves_its_events_usable(device, stream):
    def program(wrap):
        event, x = stream.record(), Vector([0])

        def step():
            stream.wait(event)
            add(x, 1, stream)
            stream.record(event)
            stream.sync()

        cached = wrap(step)
        return [(cached(), event.sync(), x.read()) for _ in CALLS]

    step, _ = against_eager(program, stream=stream)
    assert step.stats.failures


def test_streams_that_are_ordered_through_bare_handles(device, stream):
    def program(wrap):
        side, event, x = device.create_stream(), stream.record(), Vector([0])

        @wrap
        def step():
            add(x, 1, stream)
            checked(driver.cuEventRecord(int(event.handle), stream.handle))

        return [(step(), side.wait(event), scale(x, x, 2, side), x.read()) for _ in CALLS]

    step, texts = against_eager(program, stream=stream)
    assert replays(step) == 0 and "bare handle" in texts[0]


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


@pytest.mark.parametrize("neighbour", [None, "idle", "busy"])
@pytest.mark.parametrize("stray", ["default", "named"])
def test_a_kernel_on_another_stream_runs_in_every_call(device, stream, stray, neighbour):
    def step(x, y, other, stream):
        add(x, 1, stream)
        add(y, 1, other)
        add(x, 1, stream)

    other = device.default_stream if stray == "default" else device.create_stream()
    cached, x, y = gk.graphed(step, stream=stream), Vector([0]), Vector([0])
    with beside(neighbour), pytest.warns(gk.EagerFallbackWarning, match="IMPLICIT|UNJOINED|stream"):
        for _ in range(5):
            cached(x, y, other)
    assert (x.read(), y.read(), replays(cached)) == ([10], [5], 0)


def test_a_blocking_stream_is_not_captured_beside_other_threads(device):
    from cuda.core import StreamOptions

    x, stream = Vector([0]), device.create_stream(options=StreamOptions(nonblocking=False))
    cached = gk.graphed(add, stream=stream)
    with beside("idle"), pytest.warns(gk.EagerFallbackWarning, match="non-blocking"):
        cached(x, 1), cached(x, 1)
    assert [len(until_replayed(cached, lambda: cached(x, 1))) + 2] == x.read()


def fill_by_bindings(extension, address, value, stream):
    checked(
        driver.cuMemsetD32Async(address, ctypes.c_uint.from_buffer(ctypes.c_float(value)).value, 1, stream)
    )


def fill_and_catch(*args):
    with contextlib.suppress(Exception):
        fill_by_bindings(*args)


FILLS = {
    "extension": lambda ext, *args: ext.fill(*args),
    "bindings": fill_by_bindings,
    "caught": fill_and_catch,
}


@pytest.mark.parametrize("neighbour", [None, "idle", "busy"])
@pytest.mark.parametrize("target", ["default", "bare handle"])
@pytest.mark.parametrize("way", FILLS)
def test_work_on_another_stream_runs_in_every_call(device, stream, way, target, neighbour):
    extension = load_extension()
    other = device.create_stream()
    handle = 0 if target == "default" else int(other.handle)

    def program(wrap):
        x, y = Vector([0]), Vector([0])
        step = wrap(lambda: (add(x, 1, stream), FILLS[way](extension, y.address, 7, handle))[0])
        with beside(neighbour):
            return [(y.write([0]), step(), x.read(), y.read()) for _ in range(8)]

    cached, warned = against_eager(program, stream=stream)
    assert replays(cached) == 0 and warned


def test_a_function_whose_work_all_goes_to_a_stream_that_cannot_be_seen(device, stream):
    hidden = device.create_stream()
    handle = int(hidden.handle)

    def program(wrap):
        state = types.SimpleNamespace(x=filled(stream, 0), y=filled(stream, 10))

        def step():
            bump(state.x, Stream.from_handle(handle))
            state.x, state.y = state.y, state.x
            return state.x

        step, arrays = wrap(step), (state.x, state.y)
        stream.sync()
        return [(arrays.index(step()), first(state.x), first(state.y)) for _ in range(6)]

    cached, warned = against_eager(program, stream=stream)
    assert replays(cached) == 0 and "enqueued nothing" in warned[0]
