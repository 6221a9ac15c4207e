"""State and code that `ignore=` names.

Line 9 of the contract: `ignore=` and a nonzero generation are your promises, and are not checked. `audit=`
tests them.
"""

import time

import pytest
from building import load_extension
from kernels import Vector, add
from support import (
    replays,
    until_replayed,
)

import cuda_graphkit as gk


class Meter:
    def __init__(self):
        self.count, self.gain = 0, 1

    def update(self):
        self.count += 1
        self.time = time.time()


@pytest.mark.parametrize("whole", [False, True])
def test_ignored_state_does_not_stop_a_replay(stream, whole):
    meter, x = Meter(), Vector([0])

    def step():
        meter.update() if whole else setattr(meter, "count", meter.count + 1)
        add(x, meter.gain, stream)

    cached = gk.graphed(step, stream=stream, ignore=[meter if whole else (meter, "count")])
    for _ in range(6):
        cached()
    assert (x.read(), replays(cached)) == ([6], 4)
    meter.gain = 10
    cached()
    assert x.read() == [7 if whole else 16]


@pytest.mark.parametrize("bad", ["count", 3, [None]])
def test_ignore_refuses_what_cannot_be_state(bad):
    with pytest.raises(TypeError, match="ignore takes objects"):
        gk.GraphCache(ignore=bad)


def test_a_failed_capture_takes_back_ignored_changes_too(stream):
    meter, x = Meter(), Vector([0])
    cached = gk.graphed(
        lambda: (meter.update(), add(x, 1, stream), stream.sync()), stream=stream, ignore=[meter]
    )
    with pytest.warns(gk.EagerFallbackWarning):
        for _ in range(8):
            cached()
    assert (meter.count, x.read()) == (8, [8])


def test_compiled_code_can_be_ignored(stream):
    extension = load_extension()
    x = Vector([0])
    cached = gk.graphed(lambda: add(x, extension.draw() > 0, stream), stream=stream, ignore=[extension.draw])
    assert len(until_replayed(cached, cached)) == 3 and x.read() == [3]
