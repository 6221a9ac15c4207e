"""Replays a call that has marked functions in it: a segment, a stop, the next segment, and so on.

A temporary that a marked function is given leaves the graph as a copy. From then on that copy is the array,
and the temporary is its buffer, as a placeholder is for what the function returns. These *crossings* join
the operands. They are numbered from the end, since the others are not all known while they are planned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_graphkit.cache.features.breaks.returned import Returned
from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards.differences import difference
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._program import UNAVAILABLE, NotLaunched, Program
from cuda_graphkit.cache.replay._slots import Mismatch, ResultBuilder, call_marked
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state._ambient import call_on_stream
from cuda_graphkit.cache.state._arrays import ArrayReader
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.constants import are_equal
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.errors import CaptureError


def contents_of(objects: Iterable[Any]) -> list[Any]:
    """All that these containers and plain objects hold, in a list that `are_the_same` compares."""
    found: list[Any] = []
    for value in objects:
        rule = rule_of(value)
        for accessor in rule.accessors:
            keys, values = accessor.read(value, ())
            found += [*(keys if isinstance(accessor, accessors.Entries) else ()), *values, accessors.ABSENT]
        found += accessors.FIELDS.read(value, rule.fields)[1]
        if rule.namespace is accessors.ATTRIBUTES:
            found += [each for pair in accessors.ATTRIBUTES.table(value).items() for each in pair]
    return found


def are_the_same(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return len(before) == len(after) and all(map(are_equal, before, after))


class Touched(NamedTuple):
    """State that the call has changed by the time of a stop: some keys of one holder, or with None all."""

    holder: Callable[[Sequence[Any]], Any]  # finds it among the operands
    accessor: accessors.Accessor
    keys: Sequence[Any] | None
    lasts: bool = True  # False if the call puts it back later, as a block does that an exception leaves

    def read(self, operands: Sequence[Any]) -> accessors.Contents:
        if self.keys is None or not isinstance(
            self.accessor, accessors.Entries | accessors.Items | accessors.Listed
        ):
            return self.accessor.read(self.holder(operands), self.keys or ())
        present = dict(zip(*self.accessor.read(self.holder(operands), ()), strict=True))
        return self.keys, [present.get(key, accessors.ABSENT) for key in self.keys]

    def restore(self, operands: Sequence[Any], contents: accessors.Contents) -> None:
        if self.keys is None:
            self.accessor.refill(self.holder(operands), *contents)
        else:
            for key, value in zip(*contents, strict=True):
                self.accessor.put(self.holder(operands), key, value)


@dataclass
class EagerStep:
    """One marked function's call. The numbers are slots of the `result_builder`.

    The function sees the effects so far. Afterwards they are taken back, so that the guards can tell whether
    it has changed anything, and the last segment stores them all.
    """

    name: str
    result_builder: ResultBuilder
    function: int
    is_marked: bool  # else the slot has the plain function, since the mark was made during the call
    args: list[int]
    kwargs: dict[str, int]
    passed: list[int]
    layouts: list[tuple[int, ArrayReader, bytes | None]]
    made: list[int]  # the mutable objects among what it is given
    returned: Returned
    touched: list[Touched] = field(default_factory=list)
    modes: list[Callable[[], AbstractContextManager[object]]] = field(default_factory=list)

    def run(self, operands: Sequence[Any], outputs: list[Any]) -> None:
        """Adds what crosses from the function to `outputs`. Raises Mismatch if the call cannot go on."""
        if self.touched or self.made:
            self._run_with_care(operands, outputs)
        else:
            call_marked(self, self.result_builder.fill(operands, outputs), outputs)

    def _run_with_care(self, operands: Sequence[Any], outputs: list[Any]) -> None:
        old = [each.read(operands) for each in self.touched]
        slots = self.result_builder.fill(operands, outputs)
        before = self._state(operands, slots)
        try:
            call_marked(self, slots, outputs)
            if not are_the_same(before, self._state(operands, slots)):
                raise Mismatch("but changed an object that the rest of the call made or set")
        except BaseException:
            for each, contents in zip(self.touched, old, strict=True):
                if not each.lasts:
                    each.restore(operands, contents)
            raise
        for each, contents in zip(self.touched, old, strict=True):
            each.restore(operands, contents)

    def _state(self, operands: Sequence[Any], slots: list[Any]) -> list[Any]:
        stored = [value for each in self.touched for value in each.read(operands)[1]]
        return stored + contents_of(slots[slot] for slot in self.made)


class SegmentedProgram:
    """The segments after the first, whose program is the variant's own. The stream is free during a stop."""

    def __init__(
        self,
        stops: list[EagerStep],
        programs: list[Program],
        pool: Pool,
        disable: Callable[[Refusal | None], object],
    ) -> None:
        self.legs, self.pool, self.disable = list(zip(stops, programs, strict=True)), pool, disable

    def run(self, first: Program, operands: tuple[Any, ...], call: Call, guards: Guards | None) -> Any:
        """Raises NotLaunched only if nothing has run. Any `guards` are checked again after each stop."""
        pool = self.pool
        if not pool.replay_lock.acquire(blocking=False):  # its temporaries last across stops
            raise NotLaunched(UNAVAILABLE)
        try:
            if call.stream is None:
                return self._travel(first, operands, call, guards)
            return call_on_stream(first.lock.stream, self._travel, first, operands, call, guards)
        finally:
            pool.replay_lock.release()

    def _travel(self, first: Program, own: tuple[Any, ...], call: Call, guards: Guards | None) -> Any:
        result, operands = first.launch(own), own
        segment_values: tuple[Any, ...] = ()
        for stop, program in self.legs:
            try:
                stop.run(operands, result)
                if guards is not None and not guards.lead_to(call, own):
                    change = difference(guards, call) or "one of its arrays or objects is another"
                    raise Mismatch(f"but changed state that the rest of the call reads ({change})")
            except Mismatch as mismatch:
                raise self._stranded(call, stop, Kind.BREAK, f"`{stop.name}` returned {mismatch}") from None
            if result:
                segment_values = tuple(result[::-1]) + segment_values
                operands = own + segment_values
            try:
                result = program.launch(operands)
            except NotLaunched as failure:
                detail = f"the graph after `{stop.name}` could not run ({failure.refusal.detail})"
                raise self._stranded(call, stop, failure.refusal.kind, detail) from failure.__cause__
        return result

    def _stranded(self, call: Call, stop: EagerStep, kind: Kind, detail: str) -> CaptureError:
        is_accident = kind not in (Kind.BREAK, Kind.MISPLACED)
        remedy = (
            "Return arrays of one shape, and keep what changes in device arrays or inside marked functions"
        )
        self.disable(None if is_accident else Refusal(Kind.BREAK, detail, remedy=remedy))
        number = next(at for at, (each, _) in enumerate(self.legs, 1) if each is stop)
        return CaptureError(
            f"{call.key!r} could not go on: {detail}. It has run up to and including `{stop.name}`, "
            f"marked call {number} of {len(self.legs)}, and no further."
            + ("" if is_accident else f" Calls like it run eagerly from now on. {remedy}.")
        )
