"""The state of a replay that has met a value which its entry was not captured for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cuda_graphkit.cache.features.breaks.changes import ObjectContents
from cuda_graphkit.cache.features.breaks.path import MarkedCall, Read
from cuda_graphkit.cache.features.breaks.returned import Mismatch
from cuda_graphkit.cache.features.breaks.temporaries import SavedTemporaries
from cuda_graphkit.cache.reasons import Refusal
from cuda_graphkit.cache.state.records import FieldValues
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.cache.trace.effects import Change
from cuda_graphkit.cache.trace.trace import Trace


@dataclass
class Called:
    """The outcome of a marked function's call in a replay."""

    given: list[Any]  # the copies of the temporaries that it could reach
    arguments: list[Any]  # the function, and then the values of its arguments
    passed: list[Any]  # the arrays among those
    result: Any
    # If the call had made or set objects by then: their contents before the function ran.
    made: ObjectContents | None = None
    stored: Sequence[tuple[Any, FieldValues]] = ()  # each with its holder
    # What the function has changed for the rest of the call. A resumed run has to repeat that.
    changes: list[Change] = field(default_factory=list)
    reshaped: list[Any] = field(default_factory=list)
    has_changed_state: bool = False


Outcome = bytes | Called


def values_from(expected: Read | MarkedCall, outcome: Outcome) -> list[Any]:
    """Return the values that a break hands to later segments. Raises Mismatch if the path differs."""
    if isinstance(expected, Read):
        if (
            not isinstance(outcome, bytes)
            or len(outcome) != len(expected.data)
            or not expected.accepts(outcome)
        ):
            raise Mismatch
        return [expected.number_in(outcome)] if expected.uses and expected.uses.is_returned else []
    if isinstance(outcome, bytes) or outcome.has_changed_state:
        raise Mismatch
    values = list(outcome.given)
    expected.returned.collect(outcome.result, outcome.passed, values)
    return values


@dataclass
class Fork:
    """A call that has run on the device up to its latest break. None of its effects has been stored."""

    entry: Entry | None  # the one that has run so far, unless that was a probe
    trace: Trace
    outcomes: list[Outcome]  # of each break so far
    drawn: list[Any]  # the random numbers that it has drawn on the host
    temporaries: SavedTemporaries | None  # None before the first break
    cause: Refusal  # the reason to give if the calls that fork here can never be replayed

    def is_on_path_of(self, trace: Trace) -> bool:
        """Return whether the run that left `trace` went the same way as this call has so far."""
        count = len(self.outcomes)
        if len(trace.breaks) < count or len(trace.draws) < len(self.drawn):
            return False
        try:
            for expected, outcome in zip(trace.breaks, self.outcomes, strict=False):
                values_from(expected, outcome)
        except Mismatch:
            return False
        return all(draw.accepts(value) for (_, draw), value in zip(trace.draws, self.drawn, strict=False))
