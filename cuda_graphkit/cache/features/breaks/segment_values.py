"""The values that pass from an eager step to the later segments of one capture: see replay.py."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.replay.steps import Extent, InputStep
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import ArrayInfo

# A larger array is copied in only for the segments that have its address.
ALWAYS_COPIED = 64 << 10


class Token:
    """Stands for a value that the code does not look at."""


class SegmentValue(NamedTuple):
    """A value that a step was given or has returned. An array's record has the memory of its static input."""

    record: Record
    extent: Extent | None  # None for a token, or an array without elements
    step: int
    is_returned: bool


def is_needed_by(segment: Contents, step: InputStep) -> bool:
    first, extent = step.static_address, step.extent
    return extent.size() <= ALWAYS_COPIED or segment.may_use(first, first + extent.span())


class SegmentValues:
    """Numbers a capture's segment values as operands. It holds the arrays, so their memory is not reused."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._values: list[SegmentValue] = []
        self._shadows: dict[Record, int] = {}

    def add(
        self, value: Any, info: ArrayInfo | None, extent: Extent | None, step: int, is_returned: bool
    ) -> Record:
        record = Record(value, rule_of(value), "a value from an eager step", None)
        record.array = info
        self._values.append(SegmentValue(record, extent, step, is_returned))
        self._capture.operands.add_segment_value(record, has_memory=extent is not None)
        return record

    def add_token(self, step: int) -> Token:
        token = Token()
        self._capture.tracer.snapshot.substitutes[id(token)] = self.add(token, None, None, step, True)
        return token

    def inputs_of(self, index: int, segment: Contents) -> Iterator[InputStep]:
        """Yield the copies that the segment with this `index` needs. All other operands must be known."""
        capture, earlier = self._capture, [each for each in self._values if each.step < index]
        last_position = len(capture.operands.records()) + len(earlier) - 1
        for order, (record, extent, step, is_returned) in enumerate(earlier):
            if extent is None or record.array is None or record.rule.reader is None:
                continue
            if record not in self._shadows:
                self._shadows[record] = capture.static_inputs.take(extent.size(), capture.resources)
            first = record.span()[0]
            is_fresh = step == index - 1 and (is_returned or extent.size() <= ALWAYS_COPIED)
            if is_fresh or segment.may_use(first, first + extent.span()):
                member = last_position - order, record.rule.reader, record.array.address - first
                yield InputStep([member], first, self._shadows[record], extent, any_alignment=True)
