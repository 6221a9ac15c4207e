"""Owns all that a cached graph uses, and lets go only after its last launch and outside any capture."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from contextlib import suppress
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.memory.pools import Pool, Share
from cuda_graphkit.cache.memory.streams import SideStream
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph import Graph, GraphExec
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph._capture import open_captures
from cuda_graphkit.graph._contents import have_one_launch
from cuda_graphkit.graph._stream import capturing_graph, stream_handle
from cuda_graphkit.graph._tensors import declare
from cuda_graphkit.interop.base import ArrayInfo, Region

log = logging.getLogger("cuda_graphkit")

# Held for a whole capture, since PyTorch allows one at a time, and for a sweep, which frees memory.
capture_lock = threading.Lock()


class Lease(Share):
    """One call's graph and executable for each segment, with the temporaries and all else that they use."""

    def __init__(self, side_stream: SideStream, pool: Pool) -> None:
        super().__init__()
        self.side_stream, self.pool = side_stream, pool
        self.graphs: list[Graph] = []
        self.as_captured: list[Graph] = []  # copies, if the graphs have been given other edges since
        self.executables: list[GraphExec] = []
        self.kept: list[object] = []
        self.pieces: list[Region] = []  # of the pool's arena
        self.undeclared_tensors: list[tuple[ArrayInfo, str]] = []
        self._fence: Any = None

    def instantiate(self, auto_free: bool) -> None:
        for graph in self.graphs:
            self.executables.append(graph.instantiate(auto_free=auto_free))

    def take_executable_of(self, donor: Lease) -> bool:
        """False if it cannot be updated to this graph. An update can succeed and keep old attributes."""
        is_alike = (
            len(donor.executables) == len(self.graphs) == 1
            and not (donor.as_captured or self.as_captured)  # an update could pair parallel nodes either way
        )
        with suppress(CudaError):
            if is_alike and donor.has_its_code() and have_one_launch(donor.graphs[0], self.graphs[0]):
                donor.set_fence()
                donor.executables[0].update(self.graphs[0])
                self.executables, donor.executables = donor.executables, []
        return bool(self.executables)

    def described_graphs(self) -> list[Graph]:
        """With the call's arrays as their tensors. Few graphs are ever asked for those."""
        tensors, self.undeclared_tensors = self.undeclared_tensors, []
        for graph in self.graphs:
            for info, name in tensors:
                declare(annotations_of(graph).tensors, info, name)
        return self.graphs

    def has_its_code(self) -> bool:
        """Without it, the driver can crash on anything but destroying the graph."""
        return all(scope.has_its_code() for scope in self.scopes.values())

    def set_fence(self) -> None:
        """Mark the end of the launches so far.

        An upload waits for its executable's launches. So they can be awaited on our own stream, which
        costs the launches nothing and works after the user's stream has been destroyed.
        """
        if self.executables and self._fence is None:
            self._fence = self.side_stream.new_event()
            for executable in self.executables:
                executable.upload(self.side_stream.handle)
            calls.call("cuEventRecord", self._fence, self.side_stream.handle)

    def is_idle(self, wait: bool) -> bool:
        try:
            if self._fence is None and not self.has_its_code():
                calls.call("cuCtxSynchronize")
                return True
            self.set_fence()
            if self._fence is not None:
                calls.call("cuEventSynchronize" if wait else "cuEventQuery", self._fence)
        except CudaError as error:
            if error.code == calls.NOT_READY:
                return False
            with suppress(CudaError):  # no fence to be had, so wait for everything
                calls.call("cuCtxSynchronize")
        return True

    def release(self) -> None:
        if self._fence is not None:
            calls.bindings().cuEventDestroy(self._fence)
        handles: list[GraphExec | Graph] = [*self.executables, *self.graphs, *self.as_captured]
        for handle in handles:
            handle.close()
        self.kept.clear()
        self.pool.remove(self)
        for scope in self.scopes.values():
            scope.release()


class ReleaseQueue:
    """The leases that nothing will launch again."""

    def __init__(self) -> None:
        self.waiting: list[Lease] = []
        self.is_open = True

    def sweep(self, wait: bool = False, is_urgent: bool = False) -> None:
        """Release those that are idle. With `wait` that is all, and their memory goes back to the device."""
        if not (self.waiting or wait) or not self.is_open or capture_lock.locked():
            return
        with InterruptsDeferred():
            if not capture_lock.acquire(blocking=False):
                return
            try:
                if not open_captures and not _a_library_is_capturing():
                    self._release_idle(wait, is_urgent)
            except Exception:  # the call that happens to sweep has nothing to do with it
                log.warning("could not release a cached graph", exc_info=True)
            finally:
                capture_lock.release()

    def _release_idle(self, wait: bool, is_urgent: bool) -> None:
        seen: set[Lease] = set()
        while leases := [each for each in self.waiting if each not in seen]:  # one can take others with it
            seen.update(leases)
            for lease in leases:
                with calls.relaxed_capture_mode():
                    if lease.is_idle(wait):
                        self.waiting.remove(lease)
                        lease.release()
        for library in interop.libraries() if wait else ():
            library.trim(is_urgent)

    def close(self) -> None:
        self.is_open = False


def _a_library_is_capturing() -> bool:
    streams = (library.current_stream() for library in interop.libraries())
    return any(stream and capturing_graph(stream_handle(stream)) for stream in streams)


release_queue = ReleaseQueue()
atexit.register(release_queue.close)
os.register_at_fork(after_in_child=release_queue.close)


class LeaseHolder:
    """Queues a lease when its program goes. A launch refers to the program, so neither ends under it."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease

    def __del__(self, queue: ReleaseQueue = release_queue) -> None:
        queue.waiting.append(self.lease)
        queue.sweep()
