"""Tells the host arrays that a call only copies to the device from those that it reads.

Each gets a static input under a seal. The libraries' copies to the device are diverted and leave it whole,
so a broken one means that the host has read the array. Only then do its contents have to be compared.
"""

from __future__ import annotations

import ctypes
import mmap
from contextlib import ExitStack
from typing import Any

from cuda_graphkit.cache.capture._seals import Seals
from cuda_graphkit.cache.capture.substitution import share_attributes
from cuda_graphkit.cache.checks._arrays import describe_buffer
from cuda_graphkit.cache.checks.facets import MOST_HOST_BYTES
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.memory.arena import ArenaAllocator
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory, Region
from cuda_graphkit.interop.duties import Library


class HostInput:
    """One host array's static input, and the parts of it that went to the device."""

    def __init__(self, record: Record, library: Library) -> None:
        assert record.array is not None
        self.record, (self.source, end) = record, record.span()
        self.size, self.below = end - self.source, record.array.address - self.source
        self.pages = mmap.mmap(-1, self.size + -self.size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.first = describe_buffer(self.pages).address
        self.twin = share_attributes(record, library.host_view(record.value, self.pages, self.below))
        self.is_large = self.size > MOST_HOST_BYTES
        self.was_read = self.was_written = False
        self.staged: list[tuple[int, DeviceMemory]] = []  # by their offset from the array's address
        if not self.is_large:
            ctypes.memmove(self.first, self.source, self.size)

    def span(self) -> Region:
        return self.first, self.first + self.size

    def seal(self) -> tuple[int, int, int, int]:
        """A large one may be a whole dataset, so it is filled only where it is touched."""
        return self.first, len(self.pages), self.source if self.is_large else 0, self.size

    def was_changed(self) -> bool:
        return ctypes.string_at(self.first, self.size) != ctypes.string_at(self.source, self.size)


class HostInputs:
    """The sealed arrays of one capture."""

    def __init__(self, arrays: dict[Record, Library], pieces: ArenaAllocator) -> None:
        self.sealed = [HostInput(record, library) for record, library in arrays.items()]
        self._pieces = pieces

    def twins(self) -> dict[Record, Any]:
        return {each.record: each.twin for each in self.sealed}

    def watch(self, stack: ExitStack, libraries: list[Library]) -> None:
        """Until `stack` closes."""
        if self.sealed:
            for library in libraries:
                library.divert_uploads(stack, self._stage)
            seals = Seals([each.seal() for each in self.sealed])
            stack.callback(self._note_reads, seals)
            stack.enter_context(seals)

    def _note_reads(self, seals: Seals) -> None:
        for each, faults in zip(self.sealed, seals.faults(), strict=True):
            each.was_read, each.was_written = faults > 0, faults > 1

    def _stage(self, source: ArrayInfo) -> DeviceMemory | None:
        first, end = source.span()
        for each in self.sealed:
            if each.first <= first < end <= each.first + each.size:
                memory = self._pieces.take(end - first)
                each.staged.append((first - each.first - each.below, memory))
                return memory
        return None
