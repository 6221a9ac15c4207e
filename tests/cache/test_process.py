"""The cache leaves signal handlers and file descriptors alone, and works in forked processes."""

import ctypes
import faulthandler
import gc
import os
import signal
import threading

import numpy as np
import pytest
from kernels import Vector, add
from support import (
    filled,
    first,
    replays,
    run_python,
    until_replayed,
    upload,
)

import cuda_graphkit as gk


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


def test_a_worker_that_was_forked_before_any_capture_frees_its_graphs():
    code = """
    import os, cuda_graphkit as gk
    if os.fork():
        raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
    from cuda.core import Device
    from kernels import Vector, add
    Device().set_current()
    cached, x = gk.graphed(add, stream=Device().create_stream()), Vector([0])
    for _ in range(3):
        cached(x, 1)
    ((graph, _),) = cached.graphs()
    cached.clear()
    assert graph.closed
    """
    assert (done := run_python(code=code)).returncode == 0, done.stderr


def test_host_arrays_cost_no_file_descriptors_and_no_fault_handler(stream):
    def handler_and_files():
        action = ctypes.create_string_buffer(256)
        assert ctypes.CDLL(None).sigaction(signal.SIGSEGV, None, action) == 0
        seen.append((action.raw[:8], len(os.listdir("/proc/self/fd"))))

    def step(out, hosts, stream):
        handler_and_files()
        for host in hosts * 10:  # Otherwise the check would take longer than the call.
            upload(out, host, stream)

    seen, out = [], filled(stream, 0)
    cached = gk.graphed(step, stream=stream, ignore=[handler_and_files, seen])
    for value in range(4):
        cached(out, [np.full(16, value, "f") for _ in range(100)])
    assert (first(out), replays(cached)) == (3, 2)
    assert seen[1][0] == seen[0][0] and seen[1][1] < seen[0][1] + 50
