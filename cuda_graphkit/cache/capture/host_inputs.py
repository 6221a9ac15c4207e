"""Finds out which host arrays a call only uploads, so that a replay can upload new contents.

The capture runs on a tracked copy of each host array, and the libraries' uploads from that copy are diverted
to a staging buffer on the device. If the copy is untouched afterwards, the contents cannot have steered the
Python code. Otherwise the guards have to compare them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Mapping
from contextlib import ExitStack

from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.capture.substitution import share_attributes
from cuda_graphkit.cache.capture.tracked_memory import Access, accesses, tracked_copy
from cuda_graphkit.cache.memory.arena import ArenaAllocator
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.steps import Operands, Steps, UploadStep
from cuda_graphkit.cache.state.accessors import MOST_HOST_BYTES, refusal_for_size
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory, Region
from cuda_graphkit.interop.library import Library


class HostInput:
    """The static input for one host array: a tracked copy, and the staging buffers for its uploads."""

    def __init__(self, record: Record, library: Library) -> None:
        assert record.array is not None
        self.record = record
        source, end = record.span()
        self.size, self.offset = end - source, record.array.address - source
        self.is_pinned, self.is_large = bool(buffer_id(source)), self.size > MOST_HOST_BYTES
        self.buffer = tracked_copy(source, self.size)
        self.address = ctypes.addressof(self.buffer)
        self.array = share_attributes(record, library.host_view(record.value, self.buffer, self.offset))
        self.access = Access.NONE
        self.staged: list[tuple[int, DeviceMemory]] = []  # each with its offset from the array's address

    def span(self) -> Region:
        return self.address, self.address + self.size

    def holds_any(self, addresses: Collection[int]) -> bool:
        return any(self.address <= each < self.address + self.size for each in addresses)

    def was_changed(self) -> bool:
        """Return whether the copy differs from the original, or the original's memory has moved."""
        is_in_place = self.record.host_contents().describe(self.record.value).span() == self.record.span()
        return not is_in_place or self.buffer.raw != ctypes.string_at(self.record.span()[0], self.size)


class HostInputs:
    """The static inputs for one capture's host arrays."""

    def __init__(self, arrays: Mapping[Record, Library], allocator: ArenaAllocator) -> None:
        self.inputs = [HostInput(record, library) for record, library in arrays.items()]
        self._allocator = allocator
        self._copied_by_graph: list[HostInput] = []  # the sources of the graph's own copy nodes
        self._needed_in_place: list[HostInput] = []

    def track(self, stack: ExitStack) -> None:
        """Note which copies were touched, once `stack` closes."""
        if self.inputs:
            stack.callback(self._note_accesses)

    def _note_accesses(self) -> None:
        for each, access in zip(self.inputs, accesses([each.buffer for each in self.inputs]), strict=True):
            each.access = access

    def stage(self, source: ArrayInfo) -> DeviceMemory | None:
        """Return a buffer that a replay uploads the span of `source` to, if that lies in a static input."""
        first, end = source.span()
        for each in self.inputs:
            if each.address <= first < end <= each.address + each.size:
                memory = self._allocator.take(end - first)
                each.staged.append((first - each.address - each.offset, memory))
                return memory
        return None

    def unread(self) -> list[Record]:
        """Return the arrays whose contents had no effect on the capture, and so need no guard."""
        return [each.record for each in self.inputs if not each.access]

    def paths_read(self) -> set[str]:
        return {each.record.path for each in self.inputs if each.access}

    def paths_to_use_in_place(self, has_failed: bool) -> set[str]:
        """Return the arrays that should get no copy in later captures.

        A copy is never pinned, which may be why the capture of a pinned array `has_failed`.
        """
        return {
            each.record.path
            for each in self.inputs
            if (each.access and each.is_large)
            or each in self._needed_in_place
            or (has_failed and each.is_pinned)
        }

    def validate(self, contents: Contents) -> None:
        """Raise Refused unless the captured graph is right for the originals."""
        for each in self.inputs:
            path = each.record.path
            if each.access and each.is_large:
                raise Refused(refusal_for_size(path, each.size))
            # An array that ends unchanged may still have held other contents when it was uploaded.
            is_uploaded = bool(each.staged) or each.holds_any(contents.copied)
            if each.access is Access.WRITE and (is_uploaded or each.was_changed()):
                detail = f"it changes `{path}`, which a replay would not"
                raise Refused(Refusal(Kind.UNSTORABLE, detail, remedy="Fill it outside the function"))
            # Only pinned memory can be a kernel's argument, and the padding of structs holds stale addresses.
            words = contents.possible_addresses if each.is_pinned else contents.addresses
            # A download into pinned memory may be pending, so a guard on its contents could see old ones.
            if each.holds_any(words - contents.only_copied_from) or (each.is_pinned and each.access):
                self._needed_in_place.append(each)
            elif each.holds_any(contents.only_copied_from):
                self._copied_by_graph.append(each)
        if self._needed_in_place:
            path = self._needed_in_place[0].record.path
            raise Refused(Refusal(Kind.MISPLACED, f"its graph needs the host array `{path}` itself"))

    def staging_buffers(self) -> list[DeviceMemory]:
        return [memory for each in self.inputs for _, memory in each.staged]

    def keep_sources(self, resources: GraphResources) -> None:
        """Give `resources` the copies that the graph's own nodes read."""
        resources.kept += [each.buffer for each in self._copied_by_graph]
        resources.temporaries = Regions(
            [*resources.temporaries, *(each.span() for each in self._copied_by_graph)]
        )

    def add_steps(self, steps: Steps, operands: Operands) -> None:
        """Add the uploads that fill the staging buffers, and the graph's sources, before each launch."""
        for each in self.inputs:
            copies = [(offset, memory.address, memory.size) for offset, memory in each.staged]
            if each in self._copied_by_graph:
                copies.append((-each.offset, each.address, each.size))
                steps.waits = True  # so that the graph has read the copy before the next call refills it
            describe = each.record.host_contents().describe
            steps.uploads += [
                UploadStep(operands.position_of(each.record), describe, *copy) for copy in copies
            ]
