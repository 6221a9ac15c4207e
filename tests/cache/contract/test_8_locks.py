"""Calls that synchronise with other threads.

Line 8 of the contract: As in any threaded program, another thread needs a lock to read what the call is
storing.
"""

import threading
import time
import types

import pytest
from kernels import Vector, add, scale
from support import (
    bump,
    filled,
    first,
)

import cuda_graphkit as gk


def test_a_lock_keeps_out_half_an_update(device, stream):
    lock, half, out, x = threading.Lock(), threading.Event(), Vector([0]), Vector([1])

    @gk.graphed(stream=stream)
    def step():
        with lock:
            scale(out, x, 1, stream)

    def update():
        device.set_current()
        with lock:
            x.write([-99]), half.set(), time.sleep(0.1), x.write([2])

    with pytest.warns(gk.EagerFallbackWarning, match="uses a lock"):
        step(), step(), step()
    (thread := threading.Thread(target=update)).start()
    half.wait(), step(), thread.join()
    assert out.read() == [2]


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("pause", [time.sleep, abs])
def test_a_wait_for_another_threads_flag_ends_when_that_is_set(stream, pause):
    ready, x = types.SimpleNamespace(value=False), Vector([0])

    @gk.graphed(stream=stream)
    def step():
        while not ready.value:
            pause(0.001)
        add(x, 1, stream)

    for _ in range(5):
        ready.value, supplied = False, []
        (
            timer := threading.Timer(0.05, lambda to=supplied: (to.append(1), setattr(ready, "value", True)))
        ).start()
        step()
        assert supplied
        timer.join()
    assert x.read() == [5]


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize("options", [{}, {"check": "graph"}, {"copy_inputs": "state"}])
@pytest.mark.parametrize("make_lock", [threading.Lock, threading.RLock, threading.Condition])
def test_a_call_that_takes_a_lock_leaves_no_static_input_in_shared_objects(stream, make_lock, options):
    lock, state, seen = make_lock(), types.SimpleNamespace(), []

    def look():
        seen.append(state.x is inputs[len(seen)])

    def step(state, stream):
        look()
        with lock:
            bump(state.x, stream)

    inputs = [filled(stream, 0) for _ in range(8)]
    cached = gk.graphed(step, stream=stream, ignore=[look, seen], **options)
    for state.x in inputs:
        cached(state)
    assert seen == [True] * 8 and list(map(first, inputs)) == [1] * 8
