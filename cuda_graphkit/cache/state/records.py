"""The pieces of a snapshot: each object that was reached, and what it held at the time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from cuda_graphkit.cache.state.accessors import Accessor, Entries, HostContents
from cuda_graphkit.cache.state.rules import Rule
from cuda_graphkit.interop.base import ArrayInfo, Region


class Exposure(IntEnum):
    """Which of an object's attributes are guarded."""

    NAMED = 0  # the attributes that some code names
    ATTRIBUTES = 1  # all its attributes
    DEEP = 2  # all its attributes, and recursively those of the objects that it holds


class FieldValues:
    """One part of a record: the keys and values that one accessor read. Unnamed keys are in `waiting`."""

    __slots__ = ("accessor", "is_trusted", "keys", "order", "present", "shallow", "values", "waiting")

    def __init__(self, accessor: Accessor, keys: Sequence[Any], values: Sequence[Any]) -> None:
        self.accessor = accessor
        self.keys: Any = keys
        self.values: Any = values
        self.waiting: set[Any] = set()  # the keys that no code has named yet
        self.shallow: Collection[Any] = ()  # waiting keys whose values are guarded by identity alone
        self.present: frozenset[Any] | None = None  # a namespace's keys, if a new key should fail the guard
        self.order: Sequence[Any] = ()  # the same keys, in the order that reflection would list them
        self.is_trusted = False  # a library's namespace, where only the user's assignments are effects

    def list_keys(self, keys: Iterable[Any]) -> None:
        self.order = [*keys]
        self.present = frozenset(self.order)

    def held(self) -> Iterator[Any]:
        yield from self.values
        if isinstance(self.accessor, Entries):
            yield from self.keys


class Record:
    """One object in a snapshot. `path` is the expression for it, such as ``model.layers[0]``."""

    __slots__ = (
        "array",
        "clear_memo",
        "exposure",
        "is_member_table",
        "is_quick",
        "is_root",
        "parent",
        "parts",
        "path",
        "rule",
        "value",
        "version",
        "words",
    )

    def __init__(self, value: Any, rule: Rule, path: str, parent: Record | None) -> None:
        self.value, self.rule, self.path, self.parent = value, rule, path, parent
        self.parts: list[FieldValues] = []
        self.is_root = False  # The guards keep a reference to a root, and do not load it from a holder.
        self.exposure = Exposure.NAMED
        self.is_member_table = False
        self.clear_memo: Callable[[], object] | None = None  # for the table of an `lru_cache`
        # For an array:
        self.array: ArrayInfo | None = None
        self.words, self.is_quick = b"", False
        self.version: object = None

    @property
    def is_exposed(self) -> bool:
        return self.exposure is not Exposure.NAMED

    @property
    def is_memo(self) -> bool:
        return self.clear_memo is not None

    def last_name(self) -> str:
        """Return the end of the path, such as `config` or `layers[0]`."""
        return self.path.rpartition(".")[2]

    def span(self) -> Region:
        assert self.array is not None
        return self.array.span()

    def is_empty(self) -> bool:
        return self.array is not None and 0 in self.array.shape

    def host_contents(self) -> HostContents:
        return next(part.accessor for part in self.parts if isinstance(part.accessor, HostContents))

    def holders(self) -> list[Record]:
        """Return the records along the path, from the outermost to this one."""
        chain: list[Record] = [self]
        while chain[-1].parent is not None:
            chain.append(chain[-1].parent)
        return chain[::-1]


class ConsumedState(NamedTuple):
    """The position of an iterator or a random generator. It matters only if the call advances it."""

    value: Any
    path: str
    read: Callable[[Any], object]
    restore: Callable[[Any, Any], object] | None
    before: object
