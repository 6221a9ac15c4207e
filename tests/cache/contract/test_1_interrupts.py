"""Interrupts, at any moment of a call.

Line 1 of the contract: A graphed call returns what the eager call would, bit for bit, and leaves the same
device memory and Python objects. Otherwise it runs eagerly, and says why.
"""

import dis
import functools
import gc
import signal
import sys

import pytest
from kernels import Vector, add
from support import (
    chain,
    run_python,
    until_replayed,
)

import cuda_graphkit as gk
from cuda_graphkit.cache.memory.resources import capture_lock
from cuda_graphkit.cache.state._ambient import where


def is_leaving_a_handler(frame):
    """Python delivers no signal here, and raising from a trace function would leave the handler open."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "POP_EXCEPT"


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
            if next(lines, None) is None and not is_leaving_a_handler(frame):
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
        assert where(None) == surroundings and sys.exc_info()[1] is None
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert x.read()[0] in (call, call + 1) and len(chain(stream, x, 1).nodes) == 1
        x.write([0])
        assert [len(until_replayed(cached, lambda: cached(x, 1)))] == x.read()
        return was_interrupted

    moment = 1
    while interrupt_at(moment):
        moment += 1 + moment // 40
    assert moment > 1000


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
