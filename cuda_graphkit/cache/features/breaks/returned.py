"""The form of a marked function's result. A capture gets a placeholder of it, and a replay checks it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cuda_graphkit.cache.replay.arrays import describe
from cuda_graphkit.cache.state._arrays import ArrayReader
from cuda_graphkit.cache.state.constants import are_equal, is_constant
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.interop.base import HOST, ArrayInfo, Uncacheable
from cuda_graphkit.interop.library import Library

DEEPEST = 8
REMEDY = "Return None, or device arrays in tuples, lists or dicts"


class Mismatch(Exception):
    """A break has had an outcome that the rest of the call was not captured for."""


class Returned:
    """The form of one value. `passed` are the arrays among the function's arguments."""

    def placeholder(self, passed: Sequence[Any], new: Callable[[Returned], Any]) -> Any:
        return new(self)

    def collect(self, value: Any, passed: Sequence[Any], found: list[Any]) -> None:
        """Add what `placeholder` asks `new` for to `found`, in the same order. Raises Mismatch."""
        found.append(value)


@dataclass
class PassedOn(Returned):
    """Any value, since nothing looks at it before the call returns it."""


@dataclass
class Discarded(Returned):
    """Any value, since the code drops it."""

    def placeholder(self, passed: Sequence[Any], new: Callable[[Returned], Any]) -> Any:
        return None

    def collect(self, value: Any, passed: Sequence[Any], found: list[Any]) -> None:
        pass


@dataclass(eq=False)
class Frozen(Returned):
    """A host value, which the rest of the call is captured for."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and are_equal(self.value, other.value)

    def placeholder(self, passed: Sequence[Any], new: Callable[[Returned], Any]) -> Any:
        return self.value

    def collect(self, value: Any, passed: Sequence[Any], found: list[Any]) -> None:
        if value is not self.value and not are_equal(self.value, value):
            raise Mismatch


@dataclass
class Array(Returned):
    """A new array, or one that lies `offset` bytes from the address of the passed array `source`."""

    cls: type
    layout: bytes
    flags: object
    source: int | None
    offset: int
    is_itself: bool
    info: ArrayInfo = field(compare=False)
    reader: ArrayReader = field(compare=False)
    library: Library | None = field(compare=False)
    view: Callable[[Any], Any] = field(compare=False)

    def placeholder(self, passed: Sequence[Any], new: Callable[[Returned], Any]) -> Any:
        if self.source is None:
            return new(self)
        return passed[self.source] if self.is_itself else self.view(passed[self.source])

    def collect(self, value: Any, passed: Sequence[Any], found: list[Any]) -> None:
        if self.source is not None and self.is_itself:
            if value is not passed[self.source]:
                raise Mismatch
            return
        if type(value) is not self.cls or self.reader.layout_of(value) != self.layout:
            raise Mismatch
        if self.library is not None and self.library.flags(value) != self.flags:
            raise Mismatch
        if self.source is None:
            found.append(value)
        elif describe(value).address - describe(passed[self.source]).address != self.offset:
            raise Mismatch


@dataclass
class Container(Returned):
    """A tuple, a list or a dict."""

    cls: Any
    keys: tuple[Any, ...] | None
    items: list[Returned]

    def placeholder(self, passed: Sequence[Any], new: Callable[[Returned], Any]) -> Any:
        items = [each.placeholder(passed, new) for each in self.items]
        if self.keys is not None:
            return dict(zip(self.keys, items, strict=True))
        return getattr(self.cls, "_make", self.cls)(items)

    def collect(self, value: Any, passed: Sequence[Any], found: list[Any]) -> None:
        if (
            type(value) is not self.cls
            or len(value) != len(self.items)
            or (self.keys and tuple(value) != self.keys)
        ):
            raise Mismatch
        for form, each in zip(self.items, value if self.keys is None else value.values(), strict=True):
            form.collect(each, passed, found)


def form_of(value: Any, passed: Sequence[Any], depth: int = 0) -> Returned:
    """Raises Uncacheable, with a detail that says what the value is."""
    cls = type(value)
    if is_constant(value):
        return Frozen(value)
    if rule_of(value).reader is not None:
        return _form_of_array(value, passed)
    is_sequence = cls in (tuple, list) or (isinstance(value, tuple) and hasattr(cls, "__match_args__"))
    if depth < DEEPEST and (is_sequence or (cls is dict and is_constant(tuple(value)))):
        items = [form_of(each, passed, depth + 1) for each in (value if is_sequence else value.values())]
        return Container(cls, None if is_sequence else tuple(value), items)
    raise Uncacheable(f"a {cls.__name__}, which the rest of the call cannot be captured for", REMEDY)


def _position_of(value: Any, passed: Sequence[Any]) -> int | None:
    return next((at for at, each in enumerate(passed) if each is value), None)


def _form_of_array(array: Any, passed: Sequence[Any]) -> Array:
    rule, info = rule_of(array), describe(array)
    library, (first, end) = rule.library, info.span()
    assert rule.reader is not None
    source = _position_of(array, passed)
    is_itself, offset = source is not None, info.address - first
    if not is_itself:
        if library is None or info.device == HOST or library.refusal_for_result(array):
            raise Uncacheable("an array that is on the host, needs gradients, or that we cannot make", REMEDY)
        alike = {at: describe(each) for at, each in enumerate(passed) if rule_of(each).library is library}
        for at, other in alike.items():
            if other.span()[0] <= first < end <= other.span()[1]:
                source, offset = at, info.address - other.address
    return Array(
        rule.cls,
        rule.reader.layout_of(array) or b"",
        library and library.flags(array),
        source,
        offset,
        is_itself,
        info._replace(address=offset),
        rule.reader,
        library,
        library.viewer(array, offset) if library and not is_itself else lambda base: base,
    )
