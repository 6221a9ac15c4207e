"""Runs a call eagerly under a tracer, to find out what a capture of the same call would need."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from cuda_graphkit.cache.capture import findings
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis, InputInfo
from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards.compiler import Compiler, place_of
from cuda_graphkit.cache.guards.differences import difference
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.replay.arrays import NewArrays
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.constants import is_constant
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.state.rules import WRAPPERS, rule_of
from cuda_graphkit.cache.trace.effects import (
    Change,
    Effects,
    clear_memos_of_temporaries,
    refusal_for_change,
    refusal_for_settings,
)
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import Region


@dataclass
class WarmUpResult:
    """What a warm-up showed. It holds none of the call's data."""

    trace: Trace
    # The guards for the state before the call, or None if that could not be read. Their operands are the
    # libraries' arrays, which may have any address.
    guards: Guards | None = None
    arrays: Sequence[InputInfo] = ()
    addresses: Sequence[int] = ()
    fixed_memory: Sequence[Region] = ()  # the memory of the arrays that are not in `arrays`
    copy_inputs_problem: str | None = None
    refusal: Refusal | None = None
    changes_own_state: Refusal | None = None  # set if the call's own changes make its guards fail
    own_change: str | None = None  # the first guard that those changes fail
    is_tentative: bool = False  # another warm-up has to show that its path recurs
    owners: list[weakref.ref[Any]] = field(default_factory=list)  # see `owners_of`
    reached_models: Sequence[tuple[str, weakref.ref[Any]]] = ()  # the outermost ones, each after its path


class WarmUp:
    """One eager run under a tracer. A failure of the tracing becomes a refusal, and is never raised."""

    def __init__(
        self,
        call: Call,
        options: Options,
        ignored: Ignored,
        compared_paths: Collection[str],
        earlier: Trace | None = None,
    ) -> None:
        self.call, self.options, self.compared_paths = call, options, compared_paths
        self.tracer: Tracer | None = None
        self._failure: Refusal | None = None
        self._features: list[Feature] = []
        try:
            tracer = Tracer(call, ignored, options.check == "graph", earlier)
            tracer.record_settings()
            self.tracer = tracer
        except Exception as error:
            self._failure = Refusal.for_error(error)

    def run(
        self, features: Sequence[Callable[[WarmUp], Feature]], runner: Callable[..., Any] | None = None
    ) -> Any:
        """Run the call. A `runner` takes the place of `Tracer.run`, and has to call it."""
        if self.tracer is None:
            return eagerly(self.call)
        self._features = [make(self) for make in features]
        libraries = self.tracer.libraries
        offsets = [each.generator_offset() for each in libraries]
        with ExitStack() as stack:
            for feature in self._features:
                feature.during(stack)
            result = eagerly(self.call, runner or self.tracer.run)
        self.tracer.trace.has_drawn |= offsets != [each.generator_offset() for each in libraries]
        self.tracer.trace.eager_errors.update(text for *_, text in self.tracer.hooks.capture_errors)
        return result

    def describe_state(self, summary: WarmUpResult, replaced: Sequence[Any] = ()) -> None:
        """Give `summary` the guards and the arrays of the state that this warm-up's snapshot found."""
        summary.guards = None
        if (tracer := self.tracer) is not None and tracer.is_complete:
            tracer.without_modes(self._describe_state, tracer, summary, replaced)

    def _describe_state(self, tracer: Tracer, summary: WarmUpResult, replaced: Sequence[Any]) -> None:
        analysis = InputAnalysis(tracer)
        on_device, on_host = analysis.device_arrays(), analysis.host_arrays(self.compared_paths)
        movable = [each for each in on_device if each.rule.library and not each.is_root]
        replaced_records = set(filter(None, map(tracer.snapshot.record_of, replaced)))
        summary.arrays = analysis.describe(movable, self.options.copy_inputs, replaced_records)
        summary.addresses = [each.array.address for each in movable if each.array]
        summary.fixed_memory = [each.span() for each in set(on_device).difference(movable)]
        summary.refusal = analysis.refusal_for_large_host_arrays(on_host) or summary.refusal
        summary.guards = Compiler(tracer, [*movable, *on_host], movable).whole_call(place_of(tracer), None)

    def function_seconds(self) -> float:
        return self.tracer.hooks.function_seconds if self.tracer else 0.0

    def summarize(self, result: Any) -> WarmUpResult:
        tracer = self.tracer
        if tracer is None:
            return WarmUpResult(Trace(), refusal=self._failure)
        summary = WarmUpResult(tracer.builder.finish(), owners=owners_of(self.call))
        summary.reached_models = _outermost_models(tracer)
        try:
            self._summarize(tracer, result, summary)
        except Exception as error:
            summary.refusal = Refusal.for_error(error)
        return summary

    def _summarize(self, tracer: Tracer, result: Any, summary: WarmUpResult) -> None:
        if not tracer.is_complete:
            summary.refusal = next(iter(tracer.refusals_for_context()), tracer.refusals[-1])
            return
        without_modes = tracer.without_modes
        without_modes(clear_memos_of_temporaries, tracer)
        effects = without_modes(Effects, tracer)
        # Filling a memo or changing a setting may happen only once, so guard the state after the call.
        summary.changes_own_state = refusal_for_settings(tracer)
        has_only_set_up = bool(effects.changes or summary.changes_own_state) and all(
            each.record.is_memo for each in effects.changes
        )
        if has_only_set_up:
            effects.changes = []
        refusals = findings.all_refusals(tracer, effects)
        summary.trace.writes = (
            effects.signatures() | without_modes(Effects, tracer, tracer.ignored_state).signatures()
        )
        replaced = without_modes(self._try_to_plan_result, tracer, effects, result, refusals)
        summary.refusal = next((each for each in refusals if self.options.is_stopped_by(each)), None)
        # Compare the host arrays that the call changed, since with other contents it might not change them.
        self.compared_paths = {*self.compared_paths, *(each.record.path for each in effects.changes)}
        summary.copy_inputs_problem = without_modes(
            InputAnalysis(tracer).problem_with, self.options.copy_inputs
        )
        if self.options.check == "graph":
            return
        if has_only_set_up:
            afterwards = WarmUp(self.call, self.options, tracer.ignored, self.compared_paths, summary.trace)
            afterwards.describe_state(summary, replaced)
            return
        self.describe_state(summary, replaced)
        assert summary.guards is not None
        if effects.changes and summary.refusal is None and (change := difference(summary.guards, self.call)):
            summary.own_change, detail = change, f"it changes its own state on every call ({change})"
            summary.changes_own_state = refusal_for_change(
                tracer, _likeliest(effects.changes, change), Kind.CHANGES_STATE, detail
            )

    def _try_to_plan_result(
        self, tracer: Tracer, effects: Effects, result: Any, refusals: list[Refusal]
    ) -> list[Any]:
        """Add to `refusals`, and return the arrays that the call has replaced with new ones."""
        arrays = NewArrays(tracer.snapshot)
        arrays.allows_history = True
        try:
            findings.plan_result(tracer, effects, result, Operands(), arrays, self._features)
        except Refused as refused:
            refusals.append(refused.refusal)
        refusals += findings.refusals_for_inputs(tracer)
        displaced = findings.displaced_records(tracer, effects) if arrays.stored else []
        return [record.value for record in displaced if record.words]


def _outermost_models(tracer: Tracer) -> list[tuple[str, weakref.ref[Any]]]:
    """List the models that no other model holds, and that are not graphed already."""
    models = [each for each in tracer.snapshot.records.values() if each.rule.member_tables]
    inner = {id(child) for each in models for child in each.value.children()}
    return [
        (each.path, weakref.ref(each.value))
        for each in models
        if id(each.value) not in inner and not (each.parent and each.parent.rule.cls in WRAPPERS)
    ]


def _likeliest(changes: list[Change], description: str) -> Change:
    return max(changes, key=lambda each: (each.path() in description, any(map(is_constant, each.values))))


def owners_of(call: Call) -> list[weakref.ref[Any]]:
    """Return weak references to the plain objects, such as a model, among the function and its arguments."""
    references = []
    for value in (getattr(call.function, "__self__", call.function), *call.values()):
        if (rule := rule_of(value)).base is object and rule.reader is None:
            with suppress(TypeError):
                references.append(weakref.ref(value))
    return references
