"""What other threads and signal handlers do is never undone or repeated, and never fails for a capture."""

import collections
import ctypes
import faulthandler
import gc
import os
import signal
import threading
import time
import types

import pytest
from cuda.bindings import driver
from kernels import Vector, add, scale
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


def test_native_signal_handlers_are_kept(stream, tmp_path):
    def action():
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, state := ctypes.create_string_buffer(152))
        return state[:8], state[136:140]  # the handler and the flags

    x, previous = Vector([0]), signal.signal(signal.SIGUSR1, lambda *_: None)
    with open(tmp_path / "log", "w") as log:
        faulthandler.register(signal.SIGUSR1, log, chain=True)
        before, cached = action(), gk.graphed(add, stream=stream)
        until_replayed(cached, lambda: cached(x, 1))
        after = action()
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)
    assert after == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_that_is_forked_during_a_call_collects_garbage(stream):
    def fork():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def meanwhile():
        (thread := threading.Thread(target=fork)).start()
        thread.join()

    codes, x = [], Vector([0])
    gk.graphed(lambda: (add(x, 1, stream), meanwhile()), stream=stream, ignore=[meanwhile])()
    assert codes == [1]
