"""The guards of an entry as Python objects, each with the source of what it checks."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from cuda_graphkit.cache.guards._kinds import Flag, GuardKind
from cuda_graphkit.cache.state._arrays import ArrayReader, info_of
from cuda_graphkit.cache.state.accessors import ABSENT, Accessor
from cuda_graphkit.cache.state.constants import is_constant

CONSTANT, ANYTHING = -1, -2  # in an edge, where its register would be


class Edge(NamedTuple):
    """A value that a guard finds. It has to equal `constant`, or else is loaded into `register`."""

    key: Any
    constant: Any
    register: int


class Guard(NamedTuple):
    """One check of the object in `register`. _kinds.pxd says which fields each kind uses.

    `source` is how the user would write that object. The guard holds none of the user's data.
    """

    kind: GuardKind
    register: int
    source: str
    cls: type | None
    edges: range
    label: Callable[[str, Any], str] | None = None  # gives an edge's source, from `source` and one of `keys`
    keys: Sequence[Any] = ()
    accessor: Accessor | None = None  # that which read the edges' values from the object
    flags: int = 0
    target: int = 0
    other_source: str = ""  # of the object in register `target`
    getter: Callable[[Any], Any] | None = None
    reader: ArrayReader | None = None
    words: bytes | None = None
    reference: weakref.ref[Any] | None = None
    known_keys: frozenset[Any] | None = None  # of a namespace in which a new key counts
    key_order: tuple[str, ...] | None = None


class GuardInfo(NamedTuple):
    """One thing that is checked before a replay."""

    kind: str
    source: str
    expected: str

    def __str__(self) -> str:
        return f"{self.kind} {self.source}: {self.expected}"


def text_of(value: Any) -> str:
    if value is ABSENT or is_constant(value):
        return repr(value)
    return value.__name__ if issubclass(type(value), type) else f"a {type(value).__name__}"


class Listing(NamedTuple):
    """All the guards of one entry, in order. The first edges are the function and its `arguments`."""

    guards: list[Guard]
    edges: list[Edge]
    arguments: list[str]

    def source_of(self, edge: int) -> str:
        if edge < len(self.arguments):
            return self.arguments[edge]
        guard = self.guards[bisect.bisect_right(self.guards, edge, key=lambda each: each.edges.start) - 1]
        assert guard.label is not None
        return guard.label(guard.source, guard.keys[edge - guard.edges.start])

    def describe(self) -> Iterator[GuardInfo]:
        yield from self._constants(range(len(self.arguments)), "ARGUMENTS")
        for guard in self.guards:
            if guard.cls is not None:
                yield GuardInfo(GuardKind.TYPE_MATCH.name, guard.source, guard.cls.__qualname__)
            if expected := _expectation(guard):
                yield GuardInfo(guard.kind.name, guard.source, expected)
            yield from self._constants(guard.edges, guard.kind.name)

    def _constants(self, edges: range, kind: str) -> Iterator[GuardInfo]:
        for edge in (each for each in edges if self.edges[each].register == CONSTANT):
            yield GuardInfo(kind, self.source_of(edge), text_of(self.edges[edge].constant))


def _expectation(guard: Guard) -> str | None:
    if guard.words is not None:
        array = info_of(guard.words)
        address = "any address" if guard.flags & Flag.ANY_ADDRESS else f"{array.address:#x}"
        return f"{array.dtype} {array.shape} with strides {array.byte_strides()}, at {address}"
    sizes = {GuardKind.DICT_ITEMS: len(guard.edges) // 2}
    sizes |= dict.fromkeys((GuardKind.SEQUENCE_ITEMS, GuardKind.SET_MEMBERS), len(guard.edges))
    if guard.kind in sizes:
        return f"length {sizes[guard.kind]}"
    return guard.other_source or None
