"""Arrays that move from call to call, and the stand-ins that a graph uses in their place."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from cuda_graphkit.cache.checks import facets
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._layouts import own_dict
from cuda_graphkit.cache.checks.reach import argument_names
from cuda_graphkit.cache.checks.records import Part, Record
from cuda_graphkit.cache.checks.rules import are_scalars
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.interop.base import Field, Region

Holding = tuple[Record, Part, int]  # the holder, and where among its values


def span_of(record: Record) -> Region:
    assert record.array is not None
    return record.array.span()


def named_arrays(snapshot: Snapshot, call: Call, names: Collection[str]) -> list[Record]:
    """The device arrays in these arguments."""
    if not names:
        return []
    values = zip(argument_names(call), (*call.args, *call.kwargs.values()), strict=True)
    pending = [value for name, value in values if name in names]
    found: dict[Record, None] = {}
    while pending:
        record = snapshot.record_of(pending.pop())
        if record is not None and record not in found and not record.is_root:
            found[record] = None
            if record.array is None:
                pending += [value for part in record.parts for value in part.values]
    return [record for record in found if record.words]


def _holdings(snapshot: Snapshot) -> dict[int, list[Holding]]:
    found: defaultdict[int, list[Holding]] = defaultdict(list)
    for holder in snapshot.all_records():
        for part in holder.parts:
            for index, value in enumerate(() if are_scalars(part.values) else part.held()):
                if id(value) in snapshot.records:
                    found[id(value)].append((holder, part, index))
    return found


def _is_plain_tuple(record: Record) -> bool:
    return (
        record.rule.base is tuple and not record.is_root and not any(part.keys for part in record.parts[1:])
    )


def feedable(snapshot: Snapshot, arrays: Iterable[Record]) -> list[Record]:
    """Those of `arrays` that a copy can replace wherever the call could find them."""
    wanted = [
        record
        for record in dict.fromkeys(arrays)
        if record.rule.library and record.array and not record.is_root and record.array.is_dense()
        if record.rule.library.can_stand_in_for(record.value)
    ]
    if not wanted:
        return []
    holdings = _holdings(snapshot)

    spans = [span_of(record) for record in snapshot.arrays if record.words]
    merged = Regions(spans)
    sharers = Counter(merged.around(first) for first, end in spans if first < end)
    return [
        record
        for record in wanted
        if sharers[merged.around(span_of(record)[0])] == 1 and _can_be_replaced(record, holdings)
    ]


def _can_be_replaced(record: Record, holdings: dict[int, list[Holding]]) -> bool:
    return all(
        _can_be_replaced(holder, holdings) if _is_plain_tuple(holder) else _can_put(holder, part, index)
        for holder, part, index in holdings.get(id(record.value), ())
    )


def _can_put(holder: Record, part: Part, index: int) -> bool:
    if index >= len(part.values) or not part.facet.can_put or holder.repair is not None:
        return False
    key = part.keys[index]
    return key.is_writable if isinstance(key, Field) else True


class StandIns:
    """Owns an array at a fixed address for each that moves, and puts it where the call will look."""

    def __init__(self, snapshot: Snapshot, moving: list[Record], stream: int) -> None:
        self.snapshot = snapshot
        self.arrays = {record: _twin_of(record, stream) for record in moving}
        self._replacements: dict[Record, Any] = dict(self.arrays)
        self._placed: list[tuple[Record, Part, int, Any]] = []

    def put_in_place(self) -> None:
        holdings = _holdings(self.snapshot) if self.arrays else {}
        pending = list(self.arrays)
        replaced = set(pending)
        for record in pending:  # a tuple has to be replaced itself
            tuples = {
                holder for holder, _, _ in holdings.get(id(record.value), ()) if _is_plain_tuple(holder)
            }
            pending += tuples - replaced
            replaced |= tuples
        for record in pending:
            replacement = self._replacement(record, replaced)
            self.snapshot.stand_ins[id(replacement)] = record
            for holder, part, index in holdings.get(id(record.value), ()):
                if not _is_plain_tuple(holder):
                    self._placed.append((holder, part, index, replacement))
                    part.facet.put(holder.value, part.keys[index], replacement)

    def _replacement(self, record: Record, replaced: set[Record]) -> Any:
        if record not in self._replacements:
            inner = [(self.snapshot.record_of(item), item) for item in record.parts[0].values]
            items = [
                self._replacement(each, replaced) if each and each in replaced else item
                for each, item in inner
            ]
            self._replacements[record] = tuple.__new__(record.rule.cls, items)
        return self._replacements[record]

    def instead_of(self, value: Any) -> Any:
        record = self.snapshot.record_of(value)
        return value if record is None else self._replacements.get(record, value)

    def take_away(self) -> None:
        """From where they still are. One that the call has moved counts as its original."""
        placed, self._placed = self._placed, []
        for holder, part, index, replacement in placed:
            key = part.keys[index]
            keys, values = part.facet.read(holder.value, [key])
            if any(
                value is replacement and (each is key or each == key)
                for each, value in zip(keys, values, strict=True)
            ):
                part.facet.put(holder.value, key, part.values[index])


def _twin_of(record: Record, stream: int) -> Any:
    library, array, (first, end) = record.rule.library, record.value, span_of(record)
    assert library is not None
    blank = library.blank(array, end - first, stream)
    twin = blank.allocate() if blank.is_twin else library.viewer(array, 0)(blank.allocate())
    if record.rule.namespace is facets.ATTRIBUTES:
        twin.__dict__ = own_dict(array)
    return twin
