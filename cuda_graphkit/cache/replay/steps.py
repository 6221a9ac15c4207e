"""The description from which a Program is made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_graphkit.cache.checks._arrays import ArrayReader
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.memory.regions import Regions


class FeedStep(NamedTuple):
    """Copy an operand to its stand-in before the launch, and back after it."""

    operand: int
    reader: ArrayReader
    address: int
    size: int


class OutputStep(NamedTuple):
    """Copy a temporary to a new array."""

    allocate: Callable[[], Any]
    address: int
    size: int


@dataclass
class Steps:
    """What goes with a launch, in the order in which it happens."""

    switches_stream: bool = False  # a library that allocates or prepares may be on another stream
    preconditions: list[Callable[[], bool]] = field(default_factory=list)
    feeds: list[FeedStep] = field(default_factory=list)
    fixed_memory: Regions = field(default_factory=Regions)  # which no fed array may overlap
    before_launch: list[Callable[[], object]] = field(default_factory=list)
    outputs: list[OutputStep] = field(default_factory=list)
    copy_kernel: int = 0  # makes the copies of feeds and outputs in one launch
    waits: bool = False  # as an eager copy to or from pageable memory does
    written: list[int] = field(default_factory=list)
    note_writes: Callable[[tuple[Any, ...]], object] | None = None
    # Without `finish`, the result is the only output if there is one, and else the constant.
    finish: Callable[[Sequence[Any], Sequence[Any]], Any] | None = None
    constant_result: Any = None


class Operands:
    """Numbers the objects of a call that its program needs. At each replay, the guards find them anew."""

    def __init__(self, first: Sequence[Record] = ()) -> None:
        self._positions = {record: position for position, record in enumerate(first)}

    def position_of(self, record: Record) -> int:
        return self._positions.setdefault(record, len(self._positions))

    def records(self) -> list[Record]:
        return list(self._positions)
