"""Keeps device copies of the host data that a captured function uploads, as in ``x[:, [-2]]``.

The function has made that data from guarded state, so every replay would upload the same bytes.
"""

from __future__ import annotations

import functools

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.memory.arena import Arena, ArenaAllocator
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.streams import SideStream
from cuda_graphkit.cache.state.ignored_objects import snapshot_of
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory

MOST_BYTES, SMALLEST_BLOCK = 16 << 20, 16 << 10


class Constants:
    """The constants of one capture. They have memory of their own, since no replay fills them again."""

    def __init__(self, tracer: Tracer, keep_alive: tuple[object, ...], context: int) -> None:
        self._tracer, self._keep_alive, self._context = tracer, keep_alive, context
        self._allocator, self._size = ArenaAllocator(Arena()), 0

    @functools.cached_property
    def _unguarded(self) -> Regions:
        snapshots = self._tracer.ignored_state, snapshot_of(list(self._keep_alive))
        return Regions(record.span() for each in snapshots for record in each.arrays if not record.words)

    def can_keep(self, source: ArrayInfo) -> bool:
        """Return whether the data can be a constant for all replays."""
        first, end = source.span()
        is_unguarded = self._tracer.without_modes(lambda: self._unguarded.overlaps(first, end))
        return self._size + end - first <= MOST_BYTES and not is_unguarded

    def add(self, source: ArrayInfo) -> DeviceMemory:
        """Copy the span of `source` to the device now, on a stream that is not being captured."""
        first, end = source.span()
        self._size += end - first
        with calls.relaxed_capture_mode():
            memory, stream = self._allocator.take(end - first, SMALLEST_BLOCK), SideStream(self._context)
            copy_on_stream(memory.address, first, end - first, stream.handle)
            calls.call("cuStreamSynchronize", stream.handle)
        return memory
