"""What other threads and signal handlers do during a capture.

Line 5 of the contract: A replay repeats the call's own assignments. What other threads and signal handlers
do is never undone or repeated.
"""

import collections
import os
import signal
import threading

import pytest
from cuda.bindings import driver
from kernels import Vector, add
from support import against_eager, beside, replays, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.graph._stream import is_being_captured


class Meanwhile:
    """Runs `action` once, in the middle of the capture. Tests name it in `ignore=`."""

    def __init__(self, stream, action):
        self.stream, self.actions = int(stream.handle), iter([action])

    def __call__(self):
        if is_being_captured(self.stream):
            next(self.actions, int)()


class State:
    def __init__(self):
        self.table, self.items, self.members, self.recent = {0: 1}, [1], {1}, collections.deque([1])
        self.flag = False

    def total(self):
        return self.table[0] + self.items[0] + min(self.members) + self.recent[0] + 0 * self.flag


WRITES = {
    "an insert": lambda state: state.table.update(new=2),
    "an append": lambda state: state.items.append(2),
    "a member": lambda state: state.members.add(2),
    "a deque's item": lambda state: state.recent.append(2),
    "an attribute": lambda state: setattr(state, "flag", True),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("by", ["thread", "handler"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_during_a_capture_happens_once(stream, request, write, by, fails):
    state, wanted, x = State(), State(), Vector([0])
    previous = signal.signal(signal.SIGUSR1, lambda *_: WRITES[write](state))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous))
    asked, done = threading.Event(), threading.Event()
    neighbour = threading.Thread(target=lambda: (asked.wait(), WRITES[write](state), done.set()))
    meanwhile = Meanwhile(stream, lambda: (asked.set(), done.wait()))
    if by == "thread":
        neighbour.start()
    else:
        # A handler runs on the call's own thread, and here not below the ignored object.
        meanwhile = Meanwhile(stream, threading.Timer(0, os.kill, (os.getpid(), signal.SIGUSR1)).run)

    def step():
        meanwhile()
        state.table["own"] = state.total()
        add(x, state.table.pop("own"), stream)
        if fails:
            stream.sync()

    cached = gk.graphed(step, stream=stream, ignore=[meanwhile])
    with pytest.warns(gk.EagerFallbackWarning):
        cached(), cached()
    WRITES[write](wanted)
    assert vars(state) == vars(wanted)
    for _ in range(12):
        vars(state).update(vars(State()))
        cached()
        assert vars(state) == vars(State())
    assert x.read() == [56] and bool(replays(cached)) != fails
    if by == "thread":
        neighbour.join()


def test_a_failed_capture_undoes_the_calls_own_keys_and_no_others(stream):
    table, x, asked, done = {"first": 1, "second": 2}, Vector([0]), threading.Event(), threading.Event()
    neighbour = threading.Thread(target=lambda: (asked.wait(), table.update(theirs=9), done.set()))
    meanwhile = Meanwhile(stream, lambda: (asked.set(), done.wait()))

    def step():
        table["mine"] = table.pop("first")
        meanwhile()
        add(x, 1, stream)
        stream.sync()

    cached = gk.graphed(step, stream=stream, ignore=[meanwhile], strict=True)
    neighbour.start()
    cached()
    table.clear(), table.update(first=1, second=2)
    with pytest.raises(gk.CaptureError):
        cached()
    neighbour.join()
    assert [each for each in table.items() if each[0] != "theirs"] == [("first", 1), ("second", 2)]
    assert table["theirs"] == 9


@pytest.mark.parametrize("neighbour", ["idle", "busy"])
def test_the_calls_own_writes_replay_beside_other_threads(stream, neighbour):
    def program(wrap):
        state, x = State(), Vector([0])

        @wrap
        def step():
            state.flag, state.table["new"] = True, 3
            state.items.append(4)
            add(x, 1, stream)

        with beside(neighbour):
            return [
                (vars(state).update(vars(State())), step(), repr(vars(state)), x.read()) for _ in range(6)
            ]

    cached, warned = against_eager(program, stream=stream)
    assert (replays(cached), warned) == (4, [])


def test_other_threads_allocate_and_launch_during_a_capture(device, stream):
    x, y, asked, done = Vector([0]), Vector([0]), threading.Event(), threading.Event()

    def work():
        device.set_current()
        asked.wait()
        status, address = driver.cuMemAlloc(64)
        add(y, 1 + status, device.default_stream)
        addresses.append(address), done.set()

    addresses, meanwhile = [], Meanwhile(stream, lambda: (asked.set(), done.wait()))
    (neighbour := threading.Thread(target=work)).start()
    cached = gk.graphed(
        lambda: (add(x, 1, stream), meanwhile()), stream=stream, ignore=[meanwhile, asked, done]
    )
    until_replayed(cached, cached)
    neighbour.join(), driver.cuMemFree(*addresses)
    assert (x.read(), y.read()) == ([3], [1])
