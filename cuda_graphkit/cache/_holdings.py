"""Owns all that a cached graph uses, and lets go only after its last launch and outside any capture."""

from __future__ import annotations

import atexit
import os
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph._capture import open_captures
from cuda_graphkit.graph._stream import capturing_graph, stream_handle

if TYPE_CHECKING:
    from cuda_graphkit.cache._entry import Lane
    from cuda_graphkit.graph import Graph, GraphExec
    from cuda_graphkit.interop.base import ArrayInfo, Library, Region, Scope

NOT_READY = 600

# Held for a whole capture, since PyTorch allows one at a time, and for a sweep, which frees memory.
capture_lock = threading.Lock()


class Remains:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.executable: GraphExec | None = None
        self.scopes: dict[Library, Scope] = {}
        self.kept: list[object] = []
        self.regions: list[Region] = []
        self.fence: Any = None
        # For audits and documents.
        self.graph: Graph | None = None
        self.signature = b""
        self.parameters: tuple[str, ...] = ()
        self.staged_addresses: list[int] = []
        self.results: list[ArrayInfo] = []

    def declare_tensors(self) -> Graph:
        from cuda_graphkit.cache._documents import declare_tensors

        assert self.graph is not None  # an entry has been captured
        declare_tensors(self.graph, self)
        return self.graph

    def set_fence(self) -> None:
        """Mark the end of the launches so far.

        An upload waits for its executable's launches. So they can be awaited on our own stream, which
        costs the launches nothing and works after the user's stream has been destroyed.
        """
        if self.executable is not None and self.fence is None:
            stream = self.lane.side_stream
            self.fence = stream.new_event()
            self.executable.upload(stream.handle)
            calls.call("cuEventRecord", self.fence, stream.handle)

    def is_idle(self, wait: bool) -> bool:
        try:
            self.set_fence()
            if self.fence is not None:
                calls.call("cuEventSynchronize" if wait else "cuEventQuery", self.fence)
        except CudaError as error:
            if error.code == NOT_READY:
                return False
            with suppress(CudaError):  # no fence to be had, so wait for everything
                calls.call("cuCtxSynchronize")
        return True

    def release(self) -> None:
        if self.fence is not None:
            calls.bindings().cuEventDestroy(self.fence)
        for handle in (self.executable, self.graph):
            if handle is not None:
                handle.close()
        self.kept.clear()
        for scope in self.scopes.values():
            scope.release()


class Graveyard:
    def __init__(self) -> None:
        self.waiting: list[Remains] = []
        self.open = True

    def sweep(self, wait: bool = False) -> None:
        if not (self.waiting or wait) or not self.open or not capture_lock.acquire(blocking=False):
            return
        try:
            if open_captures or _a_library_is_capturing():
                return
            for remains in self.waiting[:]:
                with calls.relaxed_capture_mode():
                    if remains.is_idle(wait):
                        self.waiting.remove(remains)
                        remains.release()
            for library in interop.libraries() if wait else ():
                library.trim()
        finally:
            capture_lock.release()

    def close(self) -> None:
        self.open = False


def _a_library_is_capturing() -> bool:
    streams = (library.current_stream() for library in interop.libraries())
    return any(stream and capturing_graph(stream_handle(stream)) for stream in streams)


graveyard = Graveyard()
atexit.register(graveyard.close)
os.register_at_fork(after_in_child=graveyard.close)


class Holdings:
    """Only the entry refers to this, and a launch refers to the entry: neither ends under the other."""

    def __init__(self, lane: Lane) -> None:
        self.remains = Remains(lane)

    def __del__(self, graveyard: Graveyard = graveyard) -> None:
        graveyard.waiting.append(self.remains)
        graveyard.sweep()
