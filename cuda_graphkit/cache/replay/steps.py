"""The description from which a Program is made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.replay.ordering import Ordering
from cuda_graphkit.cache.state._arrays import ArrayReader
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.interop.base import ArrayInfo

# Libraries choose kernels by alignment up to this, so an array has to be aligned like its static input.
ALIGNMENT = 16


class Extent(NamedTuple):
    """Rows of `width` bytes that lie `pitch` apart. No write to them may be wider than `unit`."""

    rows: int
    width: int
    pitch: int
    unit: int

    def size(self) -> int:
        return self.rows * self.width

    def span(self) -> int:
        return (self.rows - 1) * self.pitch + self.width


class InputStep(NamedTuple):
    """Copies overlapping operands to their static inputs before a launch, and changes back after it."""

    members: list[tuple[int, ArrayReader, int]]  # each operand, its reader, and its address within the extent
    static_address: int
    shadow: int
    extent: Extent
    any_alignment: bool = False  # after an eager step, it is too late to choose another graph


class UploadStep(NamedTuple):
    """Copy `size` bytes, from `offset` past the address of an operand on the host."""

    operand: int
    describe: Callable[[Any], ArrayInfo]
    offset: int
    address: int
    size: int


class OutputStep(NamedTuple):
    """Copy a temporary to a new array."""

    allocate: Callable[[], Any]
    address: int
    size: int


@dataclass
class Steps:
    """The work that goes with one launch, in the order in which it happens."""

    segment: int = 0  # which of the call's graphs
    switches_stream: bool = False  # a library that allocates or prepares may be on another stream
    preconditions: list[Callable[[], bool]] = field(default_factory=list)
    ordering: Ordering | None = None  # waits before the steps below, and records after them
    inputs: list[InputStep] = field(default_factory=list)
    fixed_memory: Regions = field(default_factory=Regions)  # which no copied array may overlap
    uploads: list[UploadStep] = field(default_factory=list)
    before_launch: list[Callable[[], object]] = field(default_factory=list)
    before_segment: dict[int, list[Callable[[], object]]] = field(default_factory=dict)  # by segment
    outputs: list[OutputStep] = field(default_factory=list)
    is_pure: bool = False  # the call has no effects, so it can still run eagerly after a launch
    copy_kernels: Sequence[int] = (0, 0)
    # The graph's first and last node, if they are copy nodes, and the address of the table that they share.
    copy_nodes: Sequence[int] = (0, 0, 0)
    waits: bool = False  # synchronise the stream, as an eager copy to or from pageable memory does
    written: list[int] = field(default_factory=list)
    note_writes: Callable[[tuple[Any, ...]], object] | None = None
    # Without `finish`, the result is the only output if there is one, and else the constant.
    finish: Callable[[Sequence[Any], Sequence[Any]], Any] | None = None
    constant_result: Any = None

    def without_effects(self) -> Steps:
        """Return the steps for a graph that runs once, whose function has made the result and effects."""
        return Steps(
            ordering=self.ordering,
            inputs=self.inputs,
            uploads=self.uploads,
            before_launch=self.before_launch,
            copy_kernels=self.copy_kernels,
            waits=self.waits,
        )


class Operands:
    """Numbers the objects of a call that its program needs. At each replay, the guards find them anew."""

    def __init__(self, first: Sequence[Record] = ()) -> None:
        self._positions = {record: position for position, record in enumerate(first)}
        self._segment_positions: dict[Record, int] = {}
        self._segment_arrays: list[Record] = []

    def add_segment_value(self, record: Record, has_memory: bool) -> None:
        """Number a value that passes between segments: see features/breaks/replay.py."""
        self._segment_positions[record] = -1 - len(self._segment_positions)
        self._segment_arrays += [record] if has_memory else []

    def segment_records(self) -> list[Record]:
        """Return the arrays among the values that pass between segments."""
        return list(self._segment_arrays)

    def position_of(self, record: Record) -> int:
        return self._segment_positions.get(record) or self._positions.setdefault(record, len(self._positions))

    def records(self) -> list[Record]:
        return list(self._positions)
