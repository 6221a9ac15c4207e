"""Carries what a marked function did in a replay over to the objects of the resumed run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda_graphkit.cache.features.breaks.changes import ObjectContents, parts_of
from cuda_graphkit.cache.features.breaks.fork import Called
from cuda_graphkit.cache.features.breaks.returned import DEEPEST
from cuda_graphkit.cache.replay.arrays import describe, storage_of
from cuda_graphkit.cache.state.constants import is_constant
from cuda_graphkit.cache.state.rules import rule_of


class Counterparts:
    """Pairs each object that a replay made for a marked function with the one that the resumed run has made.

    `arguments` are the resumed run's, in the order of `Called.arguments`.
    """

    def __init__(self, called: Called, arguments: Sequence[Any]) -> None:
        self._called = called
        self._found: dict[int, tuple[Any, Any]] = {}
        made, pairs = called.made or ObjectContents(()), list(zip(called.arguments, arguments, strict=False))
        for holder, part in called.stored:
            pairs += zip(part.values, part.accessor.read(holder, part.keys)[1], strict=False)
        while pairs:
            old, new = pairs.pop()
            if (
                old is not new
                and type(old) is type(new)
                and id(old) not in self._found
                and not is_constant(old)
            ):
                self._found[id(old)] = old, new
                for one, other in zip(made.parts_of(old), parts_of(new), strict=False):
                    pairs += zip(one.values, other.values, strict=False)

    def repeat_call(self) -> Any:
        """Make the function's changes again, and return its result."""
        for array in self._called.reshaped:
            if id(array) in self._found and (library := rule_of(array).library) is not None:
                library.take_layout(self._found[id(array)][1], array)
        for change in self._called.changes:
            change.redo(self._translate)
        return self._translate(self._called.result)

    def _translate(self, value: Any, depth: int = DEEPEST) -> Any:
        cls = type(value)
        if id(value) in self._found:
            return self._found[id(value)][1]
        if rule_of(value).reader is not None:
            return self._translate_view(value)
        if not depth or not (
            cls in (tuple, list, dict) or (isinstance(value, tuple) and hasattr(cls, "_make"))
        ):
            return value
        old = list(value.values() if cls is dict else value)
        new = [self._translate(each, depth - 1) for each in old]
        if all(one is other for one, other in zip(old, new, strict=True)):
            return value
        return dict(zip(value, new, strict=True)) if cls is dict else getattr(cls, "_make", cls)(new)

    def _translate_view(self, array: Any) -> Any:
        library, address = rule_of(array).library, describe(array).address
        for old, new in self._found.values():
            if library is not None and rule_of(old).library is library:
                first, end = storage_of(old)
                if first <= address < end:
                    return library.viewer(array, address - describe(old).address)(new)
        return array
