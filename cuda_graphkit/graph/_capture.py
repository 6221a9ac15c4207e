"""Stream capture."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import CaptureError, CudaError
from cuda_graphkit.graph._graph import Graph, finish_capture, open_capture
from cuda_graphkit.graph._marking import captures_anywhere, inherit_labels, state
from cuda_graphkit.graph._stream import capturing_graph, is_being_captured, stream_handle

# Captures that this package has begun, in any thread. Memory is not freed while there is one.
open_captures: list[OpenCapture] = []


class OpenCapture:
    """A capture that has begun on `stream` and must be ended exactly once."""

    def __init__(self, stream: int) -> None:
        self.stream = stream
        self.graph = open_capture(capturing_graph(stream))
        open_captures.append(self)
        self._address = int(self.graph.handle)
        state.captures[self._address] = captures_anywhere[self._address] = self
        inherit_labels(self.graph)

    def end(self) -> Graph:
        succeeded = False
        try:
            succeeded = bool(int(calls.call("cuStreamEndCapture", self.stream)))
        except CudaError as error:
            raise CaptureError(f"The capture failed: {error}") from error
        finally:
            open_captures.remove(self)
            state.captures.pop(self._address, None)
            captures_anywhere.pop(self._address, None)
            finish_capture(self.graph, succeeded)
        return self.graph

    def abandon(self) -> None:
        with suppress(CaptureError):
            self.end().close()


@contextmanager
def capture(stream: object, *, mode: str = "thread_local") -> Iterator[Graph]:
    """Record the work enqueued on `stream` instead of running it.

    The Graph is complete when the block ends, and closed if the block raises. It keeps nothing alive:
    the memory and kernels that it uses are the caller's to hold. `mode` is the driver's capture mode:
    "thread_local", "global" or "relaxed".
    """
    handle = stream_handle(stream)
    if mode not in calls.CAPTURE_MODES:
        raise ValueError(f"mode must be one of {', '.join(calls.CAPTURE_MODES)}, not {mode!r}.")
    if handle == 0:
        raise CaptureError("The default stream cannot be captured. Create a stream and enqueue on that.")
    if is_being_captured(handle):
        raise CaptureError("This stream is already being captured. End that capture, or use another stream.")
    calls.begin_capture(handle, mode)
    opened = OpenCapture(handle)
    try:
        yield opened.graph
    except BaseException:
        opened.abandon()
        raise
    opened.end()
