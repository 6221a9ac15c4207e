"""Makes work that misses the capture fail, instead of running once and never again."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.trace import threads
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph._stream import PER_THREAD_STREAM, is_being_captured
from cuda_graphkit.interop import ranks


class StreamGuard:
    """A second capture, of a blocking stream, which has to stay empty.

    While it is open the driver refuses all work on the default stream, in every thread. So unless ``guard=``
    says otherwise, it spans the capture only when no other thread is running. Beside other threads,
    streams.py refuses calls that name the default stream, and ExtensionCheck opens it for single calls.
    """

    def __init__(self, option: bool | None) -> None:
        self.spans_capture = (
            threads.is_alone() and not ranks.has_native_threads() if option is None else option
        )
        self.is_beside_threads = option is None and not self.spans_capture
        self.has_caught = False
        self._stream = 0

    def open(self, capturing: int, launch_stream: int = 0, named: Collection[int] = ()) -> None:
        """Open the guard. The `named` streams join the real capture, which fails if one never rejoins."""
        with calls.relaxed_capture_mode():
            self._stream = int(calls.call("cuStreamCreate", 0))
            calls.begin_capture(self._stream, "relaxed")
            for stream in {*named, PER_THREAD_STREAM, launch_stream} - {0, capturing}:
                if not is_being_captured(stream):
                    calls.order_streams(capturing if stream in named else self._stream, stream)

    def close(self) -> None:
        stream, self._stream = self._stream, 0
        if not stream:
            return
        driver = calls.bindings()
        # A stream that has joined and has no work adds no node, and need not rejoin.
        failed, graph = driver.cuStreamEndCapture(stream)
        self.has_caught |= bool(failed)
        if not failed:
            with suppress(CudaError):
                self.has_caught |= calls.call("cuGraphGetNodes", graph)[-1] != 0
            driver.cuGraphDestroy(graph)
        driver.cuStreamDestroy(stream)
