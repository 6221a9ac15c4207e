"""Puts static inputs in the place of the call's arrays, in arguments and in the objects that hold them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda_graphkit.cache.capture.input_analysis import Holding, InputAnalysis, must_be_rebuilt
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state._layouts import own_dict
from cuda_graphkit.cache.state.records import FieldValues, Record


def share_attributes(record: Record, substitute: Any) -> Any:
    """Give a substitute the recorded array's ``__dict__``, so that both have the same attributes."""
    if record.rule.namespace is accessors.ATTRIBUTES:
        substitute.__dict__ = own_dict(record.value)
    return substitute


class Substitution:
    """Stores substitutes wherever the call could find their originals, and later restores the originals.

    Another thread that reads those objects meanwhile would find the substitutes. It needs a lock to read what
    the call uses, and a call that takes a lock is not captured.
    """

    def __init__(self, analysis: InputAnalysis, replacements: dict[Record, Any]) -> None:
        self.snapshot, self._replacements = analysis.snapshot, dict(replacements)
        self._analysis = analysis
        self._placed: list[tuple[Record, FieldValues, int, Any]] = []

    def add(self, record: Record, replacement: Any) -> None:
        self._replacements[record] = replacement

    def _holdings(self, record: Record) -> list[Holding]:
        return self._analysis.holdings.get(id(record.value), [])

    def _replaced(self) -> list[Record]:
        """Return the arrays that get substitutes, and the tuples and weak references that hold them."""
        pending = list(self._replacements)
        found = set(pending)
        for record in pending:
            holders = {holder for holder, _, _ in self._holdings(record) if must_be_rebuilt(holder)}
            pending += holders - found
            found |= holders
        return pending

    def install(self) -> None:
        replaced = set(pending := self._replaced())
        for record in pending:
            replacement = self._replacement(record, replaced)
            self.snapshot.substitutes[id(replacement)] = record
            for holder, part, index in self._holdings(record):
                if not must_be_rebuilt(holder):
                    self._placed.append((holder, part, index, replacement))
                    part.accessor.put(holder.value, part.keys[index], replacement)

    def is_needed(self) -> bool:
        return bool(self._replacements)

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
        """Return the substitute for an argument, or the argument itself if it has none."""
        record = self.snapshot.record_of(value)
        return value if record is None else self._replacements.get(record, value)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Restore the originals for the length of the block."""
        taken = self.remove()
        try:
            yield
        finally:
            self._placed = taken
            for holder, part, index, replacement in taken:
                part.accessor.put(holder.value, part.keys[index], replacement)

    def remove(self) -> list[tuple[Record, FieldValues, int, Any]]:
        """Restore the originals where substitutes still are. One that the call has moved is an effect."""
        placed, self._placed, taken = self._placed, [], []
        for holder, part, index, replacement in placed:
            key = part.keys[index]
            keys, values = part.accessor.read(holder.value, [key])
            if any(
                value is replacement and (each is key or each == key)
                for each, value in zip(keys, values, strict=True)
            ):
                part.accessor.put(holder.value, key, part.values[index])
                taken.append((holder, part, index, replacement))
        return taken
