"""A call's side streams and events tie it to work outside. Only a real GPU can show the races among these."""

import numpy as np
import pytest
from cuda.bindings import driver
from cuda.core import EventOptions
from kernels import Vector, add, checked, enqueue, scale
from support import against_eager, replays

import cuda_graphkit as gk

CALLS = range(6)
FORMS = {
    "object": lambda event: event,
    "handle": lambda event: driver.CUevent(int(event.handle)),
    "integer": lambda event: int(event.handle),
}


def dawdle(stream):
    enqueue("spin", stream, np.int64(20_000_000))


def record(event, stream):
    checked(driver.cuEventRecord(getattr(event, "handle", event), stream.handle))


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


@pytest.mark.parametrize("is_bare", [False, True])
def test_work_that_goes_to_a_side_stream_after_the_call(device, stream, is_bare):
    side, x, out, seen = device.create_stream(), Vector([0]), Vector([0]), []
    number, event = int(side.handle), stream.record()

    def by_object():
        side.wait(stream)

    def by_integer():
        record(event, stream)
        checked(driver.cuStreamWaitEvent(number, event.handle, 0))

    @gk.graphed(stream=stream)
    def step(release):
        dawdle(stream)
        add(x, 1, stream)
        release()

    for _ in CALLS:
        step(by_integer if is_bare else by_object)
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


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_timing", [False, True])
def test_an_event_that_is_recorded_inside_and_used_outside(device, stream, form, has_timing):
    def program(wrap):
        options = EventOptions(timing_enabled=has_timing)
        side, owner, x, out = device.create_stream(), stream.record(options=options), Vector([0]), Vector([0])
        event, seen = FORMS[form](owner), []
        step = wrap(lambda: (dawdle(stream), add(x, 1, stream), record(event, stream)))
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
            record(event, stream)
            stream.sync()

        cached = wrap(step)
        return [(cached(), event.sync(), x.read()) for _ in CALLS]

    step, _ = against_eager(program, stream=stream)
    assert step.stats.failures
