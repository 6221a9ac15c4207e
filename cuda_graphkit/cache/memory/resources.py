"""Owns everything that a cached graph uses.

It is freed only after the graph's last launch has finished, and never during a capture, which freeing memory
could invalidate.
"""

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
from cuda_graphkit.cache.memory.pools import Pool, PoolMember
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

# A capture holds this lock throughout, since PyTorch allows one at a time. A sweep holds it too.
capture_lock = threading.Lock()


class GraphResources(PoolMember):
    """The graphs and executables of one entry, one for each segment, with the memory and objects they use."""

    def __init__(self, side_stream: SideStream, pool: Pool) -> None:
        super().__init__()
        self.side_stream, self.pool = side_stream, pool
        self.graphs: list[Graph] = []
        self.as_captured: list[Graph] = []  # the original graphs, if passes have rewritten them
        self.executables: list[GraphExec] = []
        self.kept: list[object] = []
        self.arena_regions: list[Region] = []  # its static inputs
        self.undeclared_tensors: list[tuple[ArrayInfo, str]] = []
        self._fence: Any = None

    def instantiate(self, auto_free: bool) -> None:
        for graph in self.graphs:
            self.executables.append(graph.instantiate(auto_free=auto_free))

    def take_executable_of(self, donor: GraphResources) -> bool:
        """Update the donor's executable to this graph and take it over. Return whether that worked.

        The launch attributes are compared first, because an update can succeed and keep the old ones.
        """
        is_alike = (
            len(donor.executables) == len(self.graphs) == 1
            and not (donor.as_captured or self.as_captured)  # an update could pair parallel nodes either way
        )
        with suppress(CudaError):
            if is_alike and donor.has_loaded_code() and have_one_launch(donor.graphs[0], self.graphs[0]):
                donor.set_fence()
                donor.executables[0].update(self.graphs[0])
                self.executables, donor.executables = donor.executables, []
        return bool(self.executables)

    def described_graphs(self) -> list[Graph]:
        """Return the graphs, annotated with the call's arrays. Few are ever asked for, so it is lazy."""
        tensors, self.undeclared_tensors = self.undeclared_tensors, []
        for graph in self.graphs:
            for info, name in tensors:
                declare(annotations_of(graph).tensors, info, name)
        return self.graphs

    def name_graphs(self, name: str) -> None:
        for number, graph in enumerate(self.graphs, 1):
            annotations_of(graph).name = name if len(self.graphs) == 1 else f"{name}, segment {number}"

    def lend(self) -> list[tuple[Graph, GraphExec]]:
        """Return each graph with its executable, which a user then cannot close or update as a whole."""
        pairs = list(zip(self.described_graphs(), self.executables, strict=False))
        for graph, executable in pairs:
            graph._is_lent = executable._is_lent = True
        return pairs

    def has_loaded_code(self) -> bool:
        """Return whether the kernels are still loaded. If not, only destroying the graph is safe."""
        return all(scope.has_loaded_code() for scope in self.scopes.values())

    def set_fence(self) -> None:
        """Record an event that completes once all launches so far have finished.

        An upload of an executable waits for its launches, so the event can follow an upload on the side
        stream. That adds nothing to a launch, and works after the user's stream has been destroyed.
        """
        if self.executables and self._fence is None:
            self._fence = self.side_stream.new_event()
            for executable in self.executables:
                executable.upload(self.side_stream.handle)
            calls.call("cuEventRecord", self._fence, self.side_stream.handle)

    def is_idle(self, wait: bool) -> bool:
        """Return whether all launches have finished. With `wait`, block until they have."""
        try:
            if self._fence is None and not self.has_loaded_code():
                calls.call("cuCtxSynchronize")
                return True
            self.set_fence()
            if self._fence is not None:
                calls.call("cuEventSynchronize" if wait else "cuEventQuery", self._fence)
        except CudaError as error:
            if error.code == calls.NOT_READY:
                return False
            with suppress(CudaError):  # the fence has failed, so wait for the whole device
                calls.call("cuCtxSynchronize")
        return True

    def release(self) -> None:
        if self._fence is not None:
            calls.bindings().cuEventDestroy(self._fence)
        handles: list[GraphExec | Graph] = [*self.executables, *self.graphs, *self.as_captured]
        for handle in handles:
            handle._is_lent = False
            handle.close()
        self.kept.clear()
        self.pool.remove(self)
        for scope in self.scopes.values():
            scope.release()


class ReleaseQueue:
    """The resources of graphs that will not be launched again, until they can be freed."""

    def __init__(self) -> None:
        self.waiting: list[GraphResources] = []
        self.is_open, self.has_been_used = True, False

    def sweep(self, wait: bool = False, is_urgent: bool = False) -> None:
        """Free the idle resources. With `wait`, wait for the rest, and give the memory to the device."""
        if not (self.waiting or wait) or not self.is_open or capture_lock.locked():
            return
        with InterruptsDeferred():
            if not capture_lock.acquire(blocking=False):
                return
            try:
                if not open_captures and not _a_library_is_capturing():
                    self._release_idle(wait, is_urgent)
            except Exception:  # the failure is unrelated to the call that happens to sweep
                log.warning("could not release a cached graph", exc_info=True)
            finally:
                capture_lock.release()

    def _release_idle(self, wait: bool, is_urgent: bool) -> None:
        seen: set[GraphResources] = set()
        # Releasing one graph can close its pool, which adds the pool's other graphs to the queue.
        while batch := [each for each in self.waiting if each not in seen]:
            seen.update(batch)
            for resources in batch:
                with calls.relaxed_capture_mode():
                    if resources.is_idle(wait):
                        self.waiting.remove(resources)
                        resources.release()
        for library in interop.libraries() if wait else ():
            library.trim(is_urgent)

    def close(self) -> None:
        self.is_open = False

    def close_if_used(self) -> None:
        """A forked child cannot free its parent's graphs. If there were none, it frees its own."""
        if self.has_been_used:
            self.close()


def _a_library_is_capturing() -> bool:
    streams = (library.current_stream() for library in interop.libraries())
    return any(stream and capturing_graph(stream_handle(stream)) for stream in streams)


release_queue = ReleaseQueue()
atexit.register(release_queue.close)
os.register_at_fork(after_in_child=release_queue.close_if_used)


class ResourceOwner:
    """Queues a graph's resources for release once no program or backward pass uses them."""

    def __init__(self, resources: GraphResources) -> None:
        self.resources, release_queue.has_been_used = resources, True

    def __del__(self, queue: ReleaseQueue = release_queue) -> None:
        queue.waiting.append(self.resources)
        queue.sweep()
