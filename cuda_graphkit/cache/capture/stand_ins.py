"""The arrays that a capture sees in place of those that move."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.capture.feeds import Feedability, Holding, extent_of, is_made_anew, overlapping
from cuda_graphkit.cache.checks import facets
from cuda_graphkit.cache.checks._layouts import own_dict
from cuda_graphkit.cache.checks.records import Part, Record
from cuda_graphkit.cache.memory.arena import Pieces
from cuda_graphkit.cache.replay.steps import ALIGNMENT, Extent
from cuda_graphkit.interop.base import DeviceMemory


class Group(NamedTuple):
    """Arrays that overlap. Their stand-ins overlap in the same way, and are aligned as they are."""

    records: list[Record]
    first: int  # of the arrays
    stand_in: int
    extent: Extent
    memory: DeviceMemory


def share_attributes(record: Record, twin: Any) -> Any:
    if record.rule.namespace is facets.ATTRIBUTES:
        twin.__dict__ = own_dict(record.value)
    return twin


class StandIns:
    """Owns a device array at a fixed address for each that moves."""

    def __init__(self, moving: list[Record], pieces: Pieces, stream: int) -> None:
        self.arrays: dict[Record, Any] = dict.fromkeys(moving)
        self.versions: dict[Record, object] = {}
        self.groups = [
            self._add_group([moving[index] for index in group], pieces, stream)
            for group in overlapping([each.span() for each in moving])
        ]

    def fill(self, stream: int) -> None:
        """Work that escapes the capture really runs, and has to find the arrays' contents."""
        self._copy([(each.stand_in, each.first, each.extent.span()) for each in self.groups], stream)

    def write_back(self, stream: int) -> None:
        """What escaped work has done to them, on whichever stream."""
        calls.call("cuCtxSynchronize")
        self._copy([(each.first, each.stand_in, each.extent.span()) for each in self.groups], stream)

    def _copy(self, copies: list[tuple[int, int, int]], stream: int) -> None:
        for copy in copies:
            copy_on_stream(*copy, stream)
        if copies:
            calls.call("cuStreamSynchronize", stream)

    def _add_group(self, records: list[Record], pieces: Pieces, stream: int) -> Group:
        spans = [each.span() for each in records]
        first, end = min(spans)[0], max(end for _, end in spans)
        origin = first - first % ALIGNMENT
        memory = pieces.take(end - origin + -(end - origin) % ALIGNMENT)
        bases: dict[object, Any] = {}
        for record in records:
            library, array = record.rule.library, record.value
            assert library is not None and record.array is not None
            if library not in bases:
                bases[library] = library.bytes_over(memory, array, stream)
            twin = library.viewer(array, record.array.address - origin)(bases[library])
            self.arrays[record], self.versions[record] = share_attributes(record, twin), library.version(twin)
        extent = extent_of([each.array for each in records if each.array])
        return Group(records, first, memory.address + first - origin, extent, memory)


class Substitution:
    """Puts stand-ins wherever the call could find their originals, and takes them away again."""

    def __init__(self, feedability: Feedability, stand_ins: dict[Record, Any]) -> None:
        self.snapshot, self._replacements = feedability.snapshot, dict(stand_ins)
        self._feedability = feedability
        self._placed: list[tuple[Record, Part, int, Any]] = []

    def add(self, record: Record, replacement: Any) -> None:
        self._replacements[record] = replacement

    def _holdings(self, record: Record) -> list[Holding]:
        return self._feedability.holdings.get(id(record.value), [])

    def _replaced(self) -> list[Record]:
        """With the holders that are made anew."""
        pending = list(self._replacements)
        found = set(pending)
        for record in pending:
            holders = {holder for holder, _, _ in self._holdings(record) if is_made_anew(holder)}
            pending += holders - found
            found |= holders
        return pending

    def put_in_place(self) -> None:
        replaced = set(pending := self._replaced())
        for record in pending:
            replacement = self._replacement(record, replaced)
            self.snapshot.stand_ins[id(replacement)] = record
            for holder, part, index in self._holdings(record):
                if not is_made_anew(holder):
                    self._placed.append((holder, part, index, replacement))
                    part.facet.put(holder.value, part.keys[index], replacement)

    def is_needed(self) -> bool:
        return bool(self._replacements)

    def changes_objects(self) -> bool:
        """Whether another thread could come across a stand-in."""
        return any(
            not is_made_anew(each[0]) for record in self._replaced() for each in self._holdings(record)
        )

    def _replacement(self, record: Record, replaced: set[Record]) -> Any:
        if record not in self._replacements:
            inner = [(self.snapshot.record_of(item), item) for item in record.parts[0].values]
            items = [
                self._replacement(each, replaced) if each and each in replaced else item
                for each, item in inner
            ]
            cls = record.rule.cls
            self._replacements[record] = cls(*items) if cls is weakref.ref else tuple.__new__(cls, items)
        return self._replacements[record]

    def instead_of(self, value: Any) -> Any:
        record = self.snapshot.record_of(value)
        return value if record is None else self._replacements.get(record, value)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        taken = self.take_away()
        try:
            yield
        finally:
            self._placed = taken
            for holder, part, index, replacement in taken:
                part.facet.put(holder.value, part.keys[index], replacement)

    def take_away(self) -> list[tuple[Record, Part, int, Any]]:
        """From where they still are. One that the call has moved counts as its original."""
        placed, self._placed, taken = self._placed, [], []
        for holder, part, index, replacement in placed:
            key = part.keys[index]
            keys, values = part.facet.read(holder.value, [key])
            if any(
                value is replacement and (each is key or each == key)
                for each, value in zip(keys, values, strict=True)
            ):
                part.facet.put(holder.value, key, part.values[index])
                taken.append((holder, part, index, replacement))
        return taken
