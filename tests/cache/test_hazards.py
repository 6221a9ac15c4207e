"""Threads, interrupts, adapters that fail, and things that could be freed under a graph."""

import copy
import ctypes
import functools
import gc
import pickle
import signal
import sys

import numpy as np
import pytest
from cuda.bindings import driver
from kernels import Vector, add, checked
from support import chain, filled, run_python, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.cache.memory.resources import capture_lock
from cuda_graphkit.cache.state._ambient import where
from cuda_graphkit.interop import core


def test_four_threads_make_the_first_cached_call_together():
    done = run_python(
        code="""
        import sys, threading
        from cuda.core import Device
        from kernels import Vector, add, compiled
        import cuda_graphkit as gk

        Device().set_current(), compiled()
        sys.setswitchinterval(1e-6)
        gate, xs = threading.Barrier(4), [Vector([0]) for _ in range(4)]

        def work(x):
            Device().set_current()
            stream = Device().create_stream()
            gate.wait()
            cached = gk.graphed(add, stream=stream, guard=False)
            for _ in range(20):
                cached(x, 1)
            stream.sync()

        threads = [threading.Thread(target=work, args=(x,)) for x in xs]
        [each.start() for each in threads], [each.join() for each in threads]
        print([x.read() for x in xs])
        """
    )
    assert (done.returncode, done.stdout) == (0, f"{[[20.0]] * 4}\n"), done.stderr


@pytest.mark.parametrize("call", [0, 1])
def test_an_interrupt_at_each_moment_of_a_warm_up_or_a_capture(stream, call, request):
    # Python swallows an interrupt in the collector's callbacks, such as Hypothesis's, and in finalisers.
    request.addfinalizer(functools.partial(gc.callbacks.extend, list(gc.callbacks)))
    gc.callbacks.clear()
    surroundings = where(None)

    def interrupt_at(moment):
        """Return False if the call was over before that line came."""
        x, lines = Vector([0]), iter(range(moment))
        cached = gk.graphed(add, stream=stream)

        def trace(frame, event, detail):
            if next(lines, None) is None:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
            return trace

        for _ in range(call):
            cached(x, 1)
        was_interrupted = False
        gc.collect()
        try:
            sys.settrace(trace)
            cached(x, 1)
        except KeyboardInterrupt:
            was_interrupted = True
        finally:
            sys.settrace(None)
        assert gc.isenabled() and sys.getprofile() is None and not capture_lock.locked()
        assert where(None) == surroundings
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert x.read()[0] in (call, call + 1) and len(chain(stream, x, 1).nodes) == 1
        x.write([0])
        assert [len(until_replayed(cached, lambda: cached(x, 1)))] == x.read()
        return was_interrupted

    moment = 1
    while interrupt_at(moment):
        moment += 1 + moment // 40
    assert moment > 1000


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (core.Adapter, "settings"),
        (core.Adapter, "scope"),
        (core.Adapter, "storage_of"),
        (core.Adapter, "blank"),
        (core.Adapter, "is_noteworthy"),
        (core.CoreScope, "redirect"),
        (core.CoreScope, "end"),
        (core.CoreScope, "regions"),
        (core.CoreScope, "secure"),
        (core.CoreScope, "preparation"),
    ],
)
def test_a_failure_in_an_adapter_becomes_a_warning(stream, monkeypatch, owner, method):
    def fail(*args):
        raise AttributeError("no longer there")

    monkeypatch.setattr(owner, method, fail)
    x = Vector([0])
    cached = gk.graphed(lambda: (add(x, 1, stream), filled(stream, 1)), stream=stream)
    with pytest.warns(gk.EagerFallbackWarning, match="AttributeError: no longer there"):
        for _ in range(6):
            cached()
    assert x.read() == [6]


def test_keep_alive_covers_only_what_it_names(stream):
    x, named, other = Vector([0]), np.ones(1, np.float32), []

    def upload(host):
        checked(driver.cuMemcpyAsync(x.address, host.ctypes.data, 4, stream.handle))

    def from_a_temporary():
        upload(np.full(1, 7, np.float32))

    cached = gk.graphed(from_a_temporary, stream=stream, keep_alive=[named])
    with pytest.warns(gk.EagerFallbackWarning, match="host memory that may not outlive the call"):
        for _ in range(4):
            cached()
            other.append(np.zeros(1, np.float32))
            assert x.read() == [7]

    address = ctypes.c_size_t(named.ctypes.data)
    cached = gk.graphed(
        lambda: checked(driver.cuMemcpyAsync(x.address, address.value, 4, stream.handle)),
        stream=stream,
        keep_alive=[named],
    )
    until_replayed(cached, cached)
    assert x.read() == [1]


@gk.graphed(max_entries=3)
def decorated(x, stream):
    add(x, 1, stream)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize("make", [lambda: decorated, lambda: gk.graphed(plain)])
def test_a_graphed_function_can_be_copied_and_pickled(stream, make, duplicate):
    x, twin = Vector([0]), duplicate(make())
    calls = len(until_replayed(twin, lambda: twin(x, stream=stream)))
    assert x.read() == [calls]
    twin.clear()


def plain(x, stream):
    add(x, 1, stream)


@pytest.mark.parametrize("function", ["waits", "allocates", "stops", "takes_a_number"])
def test_an_interrupt_never_leaves_a_library_on_the_calls_stream(function):
    """A stream that stayed current would crash the library once its owner had closed it."""
    done = run_python(
        function,
        code="""
        import contextlib, itertools, signal, sys, warnings, cuda.core, cuda_graphkit as gk, kernels
        from cuda_graphkit.interop.core import Adapter
        current = [0]

        @contextlib.contextmanager
        def on_stream(self, stream):
            previous, current[0] = current[0], stream
            try:
                yield
            finally:
                current[0] = previous

        Adapter.has_current_stream, Adapter.on_stream = True, on_stream
        Adapter.current_stream = lambda self: current[0]
        Adapter.is_on_stream = lambda self, stream: current[0] == stream
        device = cuda.core.Device(); device.set_current()
        stream, x, pause = device.create_stream(), kernels.Vector([0]), gk.eager(lambda: None)

        def waits(number, stream):
            stream.sync()
        def allocates(number, stream):
            kernels.add(x, 1, stream)
            return cuda.core.Device().allocate(16, stream=stream)
        def stops(number, stream):
            kernels.add(x, 1, stream), pause(), kernels.add(x, 1, stream)
        def takes_a_number(number, stream):
            kernels.add(x, 1, stream)

        named = ["number"] if sys.argv[1] == "takes_a_number" else []
        cached = gk.graphed(globals()[sys.argv[1]], stream=stream, copy_inputs=named)
        warnings.simplefilter("ignore")
        for moment in itertools.count():
            for _ in range(6):
                cached(1)
            lines = iter(range(moment))
            def trace(frame, event, detail):
                if next(lines, None) is None:
                    sys.settrace(None)
                    signal.raise_signal(signal.SIGINT)
                return trace
            try:
                sys.settrace(trace)
                cached(1)
                sys.settrace(None)
                break
            except KeyboardInterrupt:
                assert current == [0], moment
        print(moment > 20, bool(cached.stats.checked_replays))
        """,
    )
    assert (done.returncode, done.stdout) == (0, f"True {function != 'waits'}\n"), done.stderr
