"""The breaks on one path through a function, with the outcome that each had."""

from __future__ import annotations

import itertools
import math
import operator
import struct
import sys
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

from cuda_graphkit.cache.features.breaks.returned import Discarded, Frozen, PassedOn, Returned
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state.origins import Origin, origin_of_namespace
from cuda_graphkit.cache.trace import call_sites
from cuda_graphkit.cache.trace.call_sites import NumberUses
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import ArrayInfo

MOST_BREAKS, MOST_READ_BYTES = 256, 4096
FLOATS = {"float16": "e", "bfloat16": "f", "float32": "f", "float64": "d"}
INTEGERS = {"int8": "b", "int16": "h", "int32": "i", "int64": "q", "uint8": "B", "uint32": "I"}
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}


class Site(NamedTuple):
    """The line that makes a read, and the type and shape of the array."""

    code: CodeType
    line: int
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, frame: FrameType, source: ArrayInfo) -> Site:
        return cls(frame.f_code, frame.f_lineno, str(source.dtype), tuple(source.shape))


@dataclass(frozen=True)
class Read:
    """One read of a device array. With `uses`, it is a number that the code only compares or returns."""

    site: Site
    place: str
    data: bytes
    uses: NumberUses | None

    @classmethod
    def made_by(cls, frame: FrameType, source: ArrayInfo, data: bytes, tracer: Tracer) -> Read:
        site = Site.of(frame, source)
        return cls(site, tracer.users_line(frame), data, _uses_of_number(frame, site, tracer))

    def number_in(self, data: bytes) -> Any:
        dtype = self.site.dtype
        # A bfloat16 is the upper half of a float32.
        return struct.unpack((FLOATS | INTEGERS)[dtype], bytes(2) + data if dtype == "bfloat16" else data)[0]

    def decisions_for(self, number: float) -> list[bool]:
        assert self.uses is not None
        return [COMPARISONS[name](number, other) for name, other in self.uses.comparisons]

    def accepts(self, data: bytes) -> bool:
        """Return whether the code would go the same way if the array held `data`."""
        if self.uses is None or data == self.data:
            return data == self.data
        return self.decisions_for(self.number_in(data)) == self.decisions_for(self.number_in(self.data))

    def may_vary(self) -> bool:
        return self.uses is None and not self._is_one_bool()

    def is_like(self, other: object) -> bool:
        return isinstance(other, Read) and other.site == self.site and self.accepts(other.data)

    def refusal_for_changes(self) -> Refusal:
        detail = "it reads a value to the host that keeps changing, so each call would need another graph"
        remedy = "Keep the value on the device, or return it, or use it in a function marked with gk.eager"
        return Refusal(Kind.HOST_READ, detail, self.place, remedy)

    def describe(self) -> str:
        if self.uses is not None:
            decisions = zip(self.uses.comparisons, self.decisions_for(self.number_in(self.data)), strict=True)
            tests = [f"{'' if holds else 'not '}{name} {other}" for (name, other), holds in decisions]
            outcome = " and ".join(tests) or "any number"
        elif self._is_one_bool():
            outcome = str(any(self.data))
        elif math.prod(self.site.shape) == 1 and self.site.dtype in FLOATS | INTEGERS:
            outcome = str(self.number_in(self.data))
        else:
            outcome = f"{math.prod(self.site.shape)} values of {self.site.dtype}"
        return f"{self.place or self.site.code.co_name} reads {outcome}"

    def _is_one_bool(self) -> bool:
        return self.site.dtype == "bool" and len(self.data) == 1


@dataclass
class MarkedCall:
    """One call of a marked function."""

    name: str
    returned: Returned
    place: str = field(compare=False)

    def may_vary(self) -> bool:
        is_one_of_few = any(self.returned == Frozen(each) for each in (None, False, True))
        return not (is_one_of_few or self.returned in (Discarded(), PassedOn()))

    def is_like(self, other: object) -> bool:
        return self == other

    def refusal_for_changes(self) -> Refusal:
        detail = f"the marked function `{self.name}` returns a host value or a shape that keeps changing"
        remedy = "Return a device array of one shape, or only pass the value on"
        return Refusal(Kind.BREAK, detail, self.place, remedy)

    def describe(self) -> str:
        value = f", which returns {self.returned.value!r}" if isinstance(self.returned, Frozen) else ""
        return f"{self.place} calls `{self.name}`{value}"


def describe_path(trace: Trace) -> str:
    """List a call's breaks and host draws in order, each with its outcome."""
    draws = [
        (position, f"{each.place} draws a number that gives {', '.join(str(test[1]) for test in each.tests)}")
        for position, each in trace.draws
    ]
    events = sorted(
        [*draws, *enumerate(each.describe() for each in trace.breaks)], key=operator.itemgetter(0)
    )
    runs = ((text, len(list(group))) for text, group in itertools.groupby(text for _, text in events))
    return ", then ".join(text if count == 1 else f"{text} ({count} times)" for text, count in runs)


def size_of(source: ArrayInfo) -> int:
    return math.prod(source.shape) * source.itemsize


def calling_frame() -> FrameType:
    """Return the innermost frame outside this package."""
    frame = sys._getframe()
    while frame.f_back is not None and origin_of_namespace(frame.f_globals) is Origin.OURS:
        frame = frame.f_back
    return frame


def is_only_returned_above(frame: FrameType, tracer: Tracer) -> bool:
    """Return whether the frames that called `frame` only hand its result back to the cached call's caller."""
    return all(
        origin_of_namespace(each.f_globals) is Origin.LIBRARY and call_sites.only_returns_result(each)
        for each in list(tracer.frames(frame))[1:]
    )


def _uses_of_number(frame: FrameType, site: Site, tracer: Tracer) -> NumberUses | None:
    converter = float if site.dtype in FLOATS else int if site.dtype in INTEGERS else None
    if converter is None or math.prod(site.shape) != 1:
        return None
    if call_sites.called_method(frame) != "item" and call_sites.callee(frame) is not converter:
        return None
    uses = call_sites.uses_of_number(frame, tracer.trace.assigned_names)
    if uses is None or not uses.is_returned:
        return uses
    # A capture marks a returned number by its value, and an integer has no spare digits for that.
    can_be_marked = converter is float or not uses.comparisons
    return uses if can_be_marked and is_only_returned_above(frame, tracer) else None
