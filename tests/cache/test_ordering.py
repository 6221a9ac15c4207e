"""A call's side streams and events tie it to work outside. Only a real GPU can show the races among these."""

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import EventOptions
from kernels import Vector, add, checked, enqueue, scale
from support import against_eager, replays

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
