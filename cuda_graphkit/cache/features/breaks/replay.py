"""Replays a call that has breaks: a segment, an eager step, the next segment, and so on.

A temporary that a marked function is given leaves the graph as a copy. From then on that copy is the array,
and the temporary is its static input. The same goes for an array that the function returns. These *segment
values* join the operands. They are numbered from the end, since the other operands are not all known while
they are planned.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_graphkit.cache.capture.warm_up import WarmUpResult
from cuda_graphkit.cache.features.breaks.changes import ObjectContents, change_of, changes_to_guarded_state
from cuda_graphkit.cache.features.breaks.fork import Called, Fork, Outcome, values_from
from cuda_graphkit.cache.features.breaks.path import MarkedCall, Read
from cuda_graphkit.cache.features.breaks.returned import Mismatch
from cuda_graphkit.cache.features.breaks.temporaries import SavedTemporaries, Temporaries
from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards.differences import difference
from cuda_graphkit.cache.memory.resources import ResourceOwner
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._program import FREED, UNAVAILABLE, NotLaunched, Program
from cuda_graphkit.cache.replay._reads import ReadBuffer
from cuda_graphkit.cache.replay._slots import ResultBuilder
from cuda_graphkit.cache.replay.arrays import storage_of
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state._ambient import call_on_stream
from cuda_graphkit.cache.state._arrays import ArrayReader
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.records import FieldValues
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.cache.trace import side_effects
from cuda_graphkit.interop.transfers import HostDraw


class Touched(NamedTuple):
    """State that the call has changed before an eager step: some keys of one holder, or with None all."""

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
class MarkedStep:
    """The eager step that calls a marked function. The numbers are slots of the `result_builder`.

    The function sees the effects so far. Afterwards they are undone, so that the guards can tell whether it
    has changed anything, and the last segment stores them all.
    """

    result_builder: ResultBuilder
    function: int
    is_marked: bool  # else the slot has the plain function, since the mark was made during the call
    args: list[int]
    kwargs: dict[str, int]
    passed: list[int]
    layouts: list[tuple[int, ArrayReader, bytes | None]]
    made: list[int]  # the mutable objects among what it is given
    addresses: list[int]  # of the temporaries that it is given copies of
    touched: list[Touched]
    is_isolated: bool  # It is an adapter's own, so no guard needs to run again after it.
    modes: list[Callable[[], AbstractContextManager[object]]] = field(default_factory=list)

    def run(self, operands: Sequence[Any], given: list[Any]) -> Called:
        if not (self.touched or self.made):
            return self._call(self.result_builder.fill(operands, given), given)
        old = [each.read(operands) for each in self.touched]
        slots = self.result_builder.fill(operands, given)
        made = ObjectContents(slots[slot] for slot in self.made)
        stored = self._stored_parts(operands)
        try:
            called = self._call(slots, given)
        except BaseException:
            for each, contents in zip(self.touched, old, strict=True):
                if not each.lasts:
                    each.restore(operands, contents)
            raise
        changes = [change for each in stored if (change := change_of(*each))]
        called.made, called.stored, called.changes = made, stored, [*made.changes(), *changes]
        called.has_changed_state |= bool(called.changes)
        for change in changes:
            change.undo()
        for each, contents in zip(self.touched, old, strict=True):
            each.restore(operands, contents)
        return called

    def _stored_parts(self, operands: Sequence[Any]) -> list[tuple[Any, FieldValues]]:
        """Read the touched state. A container is read whole, and so only once."""
        parts = {}
        for each in self.touched:
            holder = each.holder(operands)
            keys, values = each.accessor.read(holder, each.keys or ())
            identity = id(holder), id(each.accessor), id(each) if keys is each.keys else 0
            parts[identity] = holder, FieldValues(each.accessor, keys, values)
        return list(parts.values())

    def _call(self, slots: list[Any], given: list[Any]) -> Called:
        function = slots[self.function].__wrapped__ if self.is_marked else slots[self.function]
        args = [slots[slot] for slot in self.args]
        kwargs = {name: slots[slot] for name, slot in self.kwargs.items()}
        if self.modes:
            with ExitStack() as stack:
                for mode in self.modes:
                    stack.enter_context(mode())
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        called = Called(given, [function, *args, *kwargs.values()], [slots[at] for at in self.passed], result)
        for slot, reader, layout in self.layouts:
            if reader.layout_of(slots[slot]) != layout:
                called.reshaped.append(slots[slot])
                called.has_changed_state = True
        return called


class Segment(NamedTuple):
    """One graph's program, with the host draws that precede it and the break, if any, that ends it."""

    draws: list[HostDraw]
    program: Program
    expected: Read | MarkedCall | None = None
    step: ReadBuffer | MarkedStep | None = None
    temporaries: Temporaries | None = None  # those that are alive at the break


class SegmentedProgram:
    """Runs the segments of one entry. Its methods return the call's result, or a Fork.

    With only reads, the stream stays locked throughout. A marked function may run other graphs, so it runs
    with the stream free, and the temporaries are in a pool that is locked instead.
    """

    def __init__(
        self, entry: Entry, segments: list[Segment], preconditions: list[Callable[[], bool]], context: int
    ) -> None:
        self._entry, self._trace = weakref.ref(entry), entry.info.trace
        self.segments, self._preconditions, self._context = segments, preconditions, context
        self._lock, self._pool = entry.program.lock, entry.resources.pool
        self._marked_steps = [each.step for each in segments if isinstance(each.step, MarkedStep)]
        self._checks_again = not all(each.is_isolated for each in self._marked_steps)
        # cache/branch.py keeps these here, so that they go with the entry.
        self.learned_paths: list[WarmUpResult] = []  # those that resumed calls took from its forks
        self.resumed_memory: ResourceOwner | None = None

    def run(self, own: tuple[Any, ...], call: Call, guards: Guards | None, fork: Fork | None = None) -> Any:
        """Run the call, or what a `fork` has left of it. Raises NotLaunched if that has had no effect.

        Any `guards` are checked again after each marked function.
        """
        if not self._marked_steps:
            return self._lock.holding(self._run, own, call, None, fork)
        if not self._pool.replay_lock.acquire(blocking=False):
            raise NotLaunched(UNAVAILABLE)
        try:
            if call.stream is None:
                return self._run(own, call, guards, fork)
            return call_on_stream(self._lock.stream, self._run, own, call, guards, fork)
        finally:
            self._pool.replay_lock.release()

    def _run(self, own: tuple[Any, ...], call: Call, guards: Guards | None, fork: Fork | None) -> Any:
        outcomes: list[Outcome] = list(fork.outcomes) if fork else []
        drawn: list[Any] = list(fork.drawn) if fork else []
        values, known_draws = self._take_over(fork) if fork else ((), 0)
        objects = guards.objects_for(call) if guards and self._checks_again else None
        for draws, program, expected, step, _ in self.segments[len(outcomes) :]:
            for draw in draws[known_draws:]:
                drawn.append(draw.make())
                if not draw.accepts(drawn[-1]):
                    return self._fork(outcomes, drawn, side_effects.RANDOM.at(draw.place))
            known_draws, operands = 0, own + values
            if isinstance(step, ReadBuffer):
                step.clear()
            try:
                result = program.launch(operands)
            except NotLaunched as failure:
                if not (outcomes or drawn):
                    raise
                return self._fork(outcomes, drawn, failure.refusal)
            if expected is None or step is None:
                return result
            if isinstance(step, ReadBuffer):
                outcomes.append(step.wait(self._lock.stream))
            else:
                outcomes.append(called := step.run(operands, result))
                if guards and not step.is_isolated and not guards.lead_to(call, own):
                    return self._fork(outcomes, drawn, _undo_changes(called, expected, guards, call, objects))
            try:
                values = (*values_from(expected, outcomes[-1])[::-1], *values)
            except Mismatch:
                return self._fork(outcomes, drawn, expected.refusal_for_changes())

    def _fork(self, outcomes: list[Outcome], drawn: list[Any], cause: Refusal) -> Fork:
        saved = None
        if outcomes and (live := self.segments[len(outcomes) - 1].temporaries) is not None:
            saved = SavedTemporaries(live, self._pool, self._context, self._lock.stream)
        for segment, outcome in zip(self.segments, outcomes, strict=False):
            if saved is not None and isinstance(segment.step, MarkedStep) and isinstance(outcome, Called):
                for address, array in zip(segment.step.addresses, outcome.given, strict=True):
                    first, end = storage_of(array)
                    saved.overwrite(address, first, end - first)
        return Fork(self._entry(), self._trace, outcomes, drawn, saved, cause)

    def _take_over(self, fork: Fork) -> tuple[tuple[Any, ...], int]:
        """Fill in the fork's temporaries. Return the segment values, and the next segment's draws so far."""
        done = self.segments[: len(fork.outcomes)]
        if fork.temporaries is not None and (live := done[-1].temporaries) is not None:
            if self.segments[0].program.is_retired or not live.can_be_filled_from(fork.temporaries.source):
                raise NotLaunched(UNAVAILABLE)
            self._lock.holding(self._restore, fork.temporaries, live)
        pairs = zip(self._trace.breaks, fork.outcomes, strict=False)
        values = [value for expected, outcome in pairs for value in values_from(expected, outcome)]
        return tuple(values[::-1]), len(fork.drawn) - sum(len(each.draws) for each in done)

    def _restore(self, saved: SavedTemporaries, live: Temporaries) -> None:
        if not all(holds() for holds in self._preconditions):
            raise NotLaunched(FREED)
        saved.restore(live)


def _undo_changes(
    called: Called, expected: Read | MarkedCall, guards: Guards, call: Call, objects: list[Any] | None
) -> Refusal:
    """Take back a marked function's changes to the guarded state, since the function has to run again."""
    assert isinstance(expected, MarkedCall)
    change = difference(guards, call) or "one of its arrays or objects is another"
    changes = list(changes_to_guarded_state(guards, objects)) if objects else []
    for each in changes:
        each.undo()
    called.changes[:0], called.has_changed_state = changes, True
    detail = f"the marked function `{expected.name}` changes state that the rest of the call reads ({change})"
    return Refusal(
        Kind.BREAK, detail, expected.place, "Keep that state to marked functions, or on the device"
    )
