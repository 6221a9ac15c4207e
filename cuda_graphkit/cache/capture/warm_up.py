"""Learns from a watched eager run what a capture of the same call would need."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cuda_graphkit.cache.capture import feeds, findings
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.checks.differences import difference
from cuda_graphkit.cache.checks.effects import Change, Effects, refusal_for_change, refusal_for_settings
from cuda_graphkit.cache.checks.guards import Compiler, place_of
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.reach import Reach
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.rules import is_constant, rule_of
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.replay.arrays import NewArrays
from cuda_graphkit.cache.replay.steps import Operands


@dataclass
class Lesson:
    """What a warm-up showed. It holds none of the call's data."""

    reach: Reach
    # On the state that the call met, with the arrays that move as operands. None if it could not be read.
    guards: Guards | None = None
    refusal: Refusal | None = None
    drift: Refusal | None = None  # how it left that state, if the same call would not match now
    visitors: list[weakref.ref[Any]] = field(default_factory=list)  # the plain objects that it was given


class WarmUp:
    """One eager run under watch. Nothing that goes wrong with the watching reaches the caller."""

    def __init__(self, call: Call, options: Options, ignored: Ignored, earlier: Reach | None = None) -> None:
        self.call, self.options = call, options
        self.watch: Watch | None = None
        self._failure: Refusal | None = None
        try:
            watch = Watch(call, ignored, options.check == "graph", earlier)
            watch.read_surroundings()
            self.watch = watch
        except Exception as error:
            self._failure = Refusal.for_error(error)

    def run(self) -> Any:
        return eagerly(self.call, self.watch.run if self.watch else None)

    def guards_beforehand(self, moving: Sequence[Any] = ()) -> Guards | None:
        """On the state that the call would meet, without running it."""
        watch = self.watch
        if watch is None or not watch.is_complete:
            return None
        records = list(filter(None, map(watch.snapshot.record_of, moving)))
        return watch.tracer.unseen(Compiler(watch, records, records).whole_call, place_of(watch), None)

    def function_seconds(self) -> float:
        return self.watch.tracer.function_seconds if self.watch else 0.0

    def lesson(self, result: Any) -> Lesson:
        watch = self.watch
        if watch is None:
            return Lesson(Reach(), refusal=self._failure)
        lesson = Lesson(watch.walk.finish(), visitors=_visitors(self.call))
        try:
            self._learn(watch, result, lesson)
        except Exception as error:
            lesson.refusal = Refusal.for_error(error)
        return lesson

    def _learn(self, watch: Watch, result: Any, lesson: Lesson) -> None:
        if not watch.is_complete:
            lesson.refusal = watch.refusals[-1]
            return
        unseen = watch.tracer.unseen
        effects = unseen(Effects, watch.snapshot)
        # A filled memo or a changed setting may be set-up, so the next call is compared with what follows.
        lesson.drift = refusal_for_settings(watch)
        has_only_set_up = bool(effects.changes or lesson.drift) and all(
            each.record.is_memo for each in effects.changes
        )
        if has_only_set_up:
            effects.changes = []
        refusals = findings.all_refusals(watch, effects)
        moving = unseen(self._try_a_recipe, watch, effects, result, refusals)
        lesson.refusal = next((each for each in refusals if self.options.is_stopped_by(each)), None)
        if self.options.check == "graph":
            return
        if has_only_set_up:
            afterwards = WarmUp(self.call, self.options, watch.ignored, lesson.reach)
            lesson.guards = afterwards.guards_beforehand([record.value for record in moving])
            return
        lesson.guards = unseen(Compiler(watch, moving, moving).whole_call, place_of(watch), None)
        if effects.changes and lesson.refusal is None and (change := difference(lesson.guards, self.call)):
            detail = f"it changes its own state on every call ({change})"
            lesson.drift = refusal_for_change(
                watch, _likeliest(effects.changes, change), Kind.CHANGES_STATE, detail
            )

    def _try_a_recipe(
        self, watch: Watch, effects: Effects, result: Any, refusals: list[Refusal]
    ) -> list[Record]:
        """Add to `refusals`, and return the arrays that will be other ones at the next call."""
        snapshot, arrays = watch.snapshot, NewArrays(watch.snapshot)
        refusals += findings.objections_to_inputs(watch)
        try:
            findings.write_recipe(watch, effects, result, Operands(), arrays)
        except Refused as refused:
            refusals.append(refused.refusal)
        moving = feeds.named_arrays(snapshot, self.call, self.options.copy_inputs)
        if arrays.stored:  # otherwise it only permutes its arrays, and each order gets a variant
            moving += [record for record in findings.displaced_records(watch, effects) if record.words]
        return feeds.feedable(snapshot, moving)


def _likeliest(changes: list[Change], description: str) -> Change:
    return max(changes, key=lambda each: (each.path() in description, any(map(is_constant, each.values))))


def _visitors(call: Call) -> list[weakref.ref[Any]]:
    references = []
    for value in (getattr(call.function, "__self__", call.function), *call.args, *call.kwargs.values()):
        if (rule := rule_of(value)).base is object and rule.reader is None:
            with suppress(TypeError):
                references.append(weakref.ref(value))
    return references
