"""Learns from a watched eager run what a capture of the same call would need."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from cuda_graphkit.cache.capture import findings
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis, InputInfo
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.checks.constants import is_constant
from cuda_graphkit.cache.checks.differences import difference
from cuda_graphkit.cache.checks.effects import Change, Effects, refusal_for_change, refusal_for_settings
from cuda_graphkit.cache.checks.guards import Compiler, place_of
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.reach import Reach
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.replay.arrays import NewArrays
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.interop.base import Region


@dataclass
class Lesson:
    """What a warm-up showed. It holds none of the call's data."""

    reach: Reach
    # On the state that the call met, or None if it could not be read. The libraries' arrays are its operands,
    # and may have any address.
    guards: Guards | None = None
    arrays: Sequence[InputInfo] = ()
    addresses: Sequence[int] = ()
    fixed_memory: Sequence[Region] = ()  # that of the other arrays
    complaint: str | None = None  # about copy_inputs
    refusal: Refusal | None = None
    drift: Refusal | None = None  # how it left that state, if the same call would not match now
    is_tentative: bool = False  # until another warm-up's marked functions have returned the like
    owners: list[weakref.ref[Any]] = field(default_factory=list)  # the plain objects that it was given


class WarmUp:
    """One eager run under watch. Nothing that goes wrong with the watching reaches the caller."""

    def __init__(
        self,
        call: Call,
        options: Options,
        ignored: Ignored,
        compared_paths: Collection[str],
        earlier: Reach | None = None,
    ) -> None:
        self.call, self.options, self.compared_paths = call, options, compared_paths
        self.watch: Watch | None = None
        self._failure: Refusal | None = None
        self._features: list[Feature] = []
        try:
            watch = Watch(call, ignored, options.check == "graph", earlier)
            watch.read_surroundings()
            self.watch = watch
        except Exception as error:
            self._failure = Refusal.for_error(error)

    def run(self, features: Sequence[Callable[[WarmUp], Feature]]) -> Any:
        if self.watch is None:
            return eagerly(self.call)
        self._features = [make(self) for make in features]
        libraries = self.watch.libraries
        offsets = [each.generator_offset() for each in libraries]
        with ExitStack() as stack:
            for feature in self._features:
                feature.during(stack)
            result = eagerly(self.call, self.watch.run)
        self.watch.walk.reach.has_drawn |= offsets != [each.generator_offset() for each in libraries]
        return result

    def describe_state(self, lesson: Lesson, replaced: Sequence[Any] = ()) -> None:
        """Give `lesson` the guards and the arrays of the state that the call met, or would meet."""
        lesson.guards = None
        if (watch := self.watch) is not None and watch.is_complete:
            watch.tracer.unseen(self._describe_state, watch, lesson, replaced)

    def _describe_state(self, watch: Watch, lesson: Lesson, replaced: Sequence[Any]) -> None:
        analysis = InputAnalysis(watch)
        on_device, on_host = analysis.device_arrays(), analysis.host_arrays(self.compared_paths)
        loose = [each for each in on_device if each.rule.library and not each.is_root]
        replaced_records = set(filter(None, map(watch.snapshot.record_of, replaced)))
        lesson.arrays = analysis.describe(loose, self.options.copy_inputs, replaced_records)
        lesson.addresses = [each.array.address for each in loose if each.array]
        lesson.fixed_memory = [each.span() for each in set(on_device).difference(loose)]
        lesson.refusal = analysis.refusal_for_large_ones(on_host) or lesson.refusal
        lesson.guards = Compiler(watch, [*loose, *on_host], loose).whole_call(place_of(watch), None)

    def function_seconds(self) -> float:
        return self.watch.tracer.function_seconds if self.watch else 0.0

    def lesson(self, result: Any) -> Lesson:
        watch = self.watch
        if watch is None:
            return Lesson(Reach(), refusal=self._failure)
        lesson = Lesson(watch.walk.finish(), owners=owners_of(self.call))
        try:
            self._learn(watch, result, lesson)
        except Exception as error:
            lesson.refusal = Refusal.for_error(error)
        return lesson

    def _learn(self, watch: Watch, result: Any, lesson: Lesson) -> None:
        if not watch.is_complete:
            lesson.refusal = next(iter(watch.surrounding_objections()), watch.refusals[-1])
            return
        unseen = watch.tracer.unseen
        effects = unseen(Effects, watch)
        # A filled memo or a changed setting may be set-up, so the next call is compared with what follows.
        lesson.drift = refusal_for_settings(watch)
        has_only_set_up = bool(effects.changes or lesson.drift) and all(
            each.record.is_memo for each in effects.changes
        )
        if has_only_set_up:
            effects.changes = []
        refusals = findings.all_refusals(watch, effects)
        lesson.reach.writes = effects.signatures() | unseen(Effects, watch, watch.vouched).signatures()
        replaced = unseen(self._try_a_recipe, watch, effects, result, refusals)
        lesson.refusal = next((each for each in refusals if self.options.is_stopped_by(each)), None)
        # The same call may leave other contents as they are.
        self.compared_paths = {*self.compared_paths, *(each.record.path for each in effects.changes)}
        lesson.complaint = unseen(InputAnalysis(watch).complaint_about, self.options.copy_inputs)
        if self.options.check == "graph":
            return
        if has_only_set_up:
            afterwards = WarmUp(self.call, self.options, watch.ignored, self.compared_paths, lesson.reach)
            afterwards.describe_state(lesson, replaced)
            return
        self.describe_state(lesson, replaced)
        assert lesson.guards is not None
        if effects.changes and lesson.refusal is None and (change := difference(lesson.guards, self.call)):
            detail = f"it changes its own state on every call ({change})"
            lesson.drift = refusal_for_change(
                watch, _likeliest(effects.changes, change), Kind.CHANGES_STATE, detail
            )

    def _try_a_recipe(
        self, watch: Watch, effects: Effects, result: Any, refusals: list[Refusal]
    ) -> list[Any]:
        """Add to `refusals`, and return the arrays that will have given way to new ones by the next call."""
        arrays = NewArrays(watch.snapshot)
        arrays.allows_history = True
        try:
            findings.write_recipe(watch, effects, result, Operands(), arrays, self._features)
        except Refused as refused:
            refusals.append(refused.refusal)
        refusals += findings.objections_to_inputs(watch)
        displaced = findings.displaced_records(watch, effects) if arrays.stored else []
        return [record.value for record in displaced if record.words]


def _likeliest(changes: list[Change], description: str) -> Change:
    return max(changes, key=lambda each: (each.path() in description, any(map(is_constant, each.values))))


def owners_of(call: Call) -> list[weakref.ref[Any]]:
    references = []
    for value in (getattr(call.function, "__self__", call.function), *call.values()):
        if (rule := rule_of(value)).base is object and rule.reader is None:
            with suppress(TypeError):
                references.append(weakref.ref(value))
    return references
