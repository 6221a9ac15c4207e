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
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.trace.effects import Change, Effects, refusal_for_change, refusal_for_settings
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import Region


@dataclass
class WarmUpResult:
    """What a warm-up showed. It holds none of the call's data."""

    trace: Trace
    # On the state that the call met, or None if it could not be read. The libraries' arrays are its operands,
    # and may have any address.
    guards: Guards | None = None
    arrays: Sequence[InputInfo] = ()
    addresses: Sequence[int] = ()
    fixed_memory: Sequence[Region] = ()  # that of the other arrays
    copy_inputs_problem: str | None = None  # about copy_inputs
    refusal: Refusal | None = None
    changes_own_state: Refusal | None = None  # how it left that state, if the same call would not match now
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

    def run(self, features: Sequence[Callable[[WarmUp], Feature]]) -> Any:
        if self.tracer is None:
            return eagerly(self.call)
        self._features = [make(self) for make in features]
        libraries = self.tracer.libraries
        offsets = [each.generator_offset() for each in libraries]
        with ExitStack() as stack:
            for feature in self._features:
                feature.during(stack)
            result = eagerly(self.call, self.tracer.run)
        self.tracer.trace.has_drawn |= offsets != [each.generator_offset() for each in libraries]
        return result

    def describe_state(self, learned: WarmUpResult, replaced: Sequence[Any] = ()) -> None:
        """Give `learned` the guards and the arrays of the state that the call met, or would meet."""
        learned.guards = None
        if (tracer := self.tracer) is not None and tracer.is_complete:
            tracer.without_modes(self._describe_state, tracer, learned, replaced)

    def _describe_state(self, tracer: Tracer, learned: WarmUpResult, replaced: Sequence[Any]) -> None:
        analysis = InputAnalysis(tracer)
        on_device, on_host = analysis.device_arrays(), analysis.host_arrays(self.compared_paths)
        loose = [each for each in on_device if each.rule.library and not each.is_root]
        replaced_records = set(filter(None, map(tracer.snapshot.record_of, replaced)))
        learned.arrays = analysis.describe(loose, self.options.copy_inputs, replaced_records)
        learned.addresses = [each.array.address for each in loose if each.array]
        learned.fixed_memory = [each.span() for each in set(on_device).difference(loose)]
        learned.refusal = analysis.refusal_for_large_ones(on_host) or learned.refusal
        learned.guards = Compiler(tracer, [*loose, *on_host], loose).whole_call(place_of(tracer), None)

    def function_seconds(self) -> float:
        return self.tracer.hooks.function_seconds if self.tracer else 0.0

    def summarize(self, result: Any) -> WarmUpResult:
        tracer = self.tracer
        if tracer is None:
            return WarmUpResult(Trace(), refusal=self._failure)
        learned = WarmUpResult(tracer.builder.finish(), owners=owners_of(self.call))
        try:
            self._learn(tracer, result, learned)
        except Exception as error:
            learned.refusal = Refusal.for_error(error)
        return learned

    def _learn(self, tracer: Tracer, result: Any, learned: WarmUpResult) -> None:
        if not tracer.is_complete:
            learned.refusal = next(iter(tracer.refusals_for_context()), tracer.refusals[-1])
            return
        without_modes = tracer.without_modes
        effects = without_modes(Effects, tracer)
        # A filled memo or a changed setting may be set-up, so the next call is compared with what follows.
        learned.changes_own_state = refusal_for_settings(tracer)
        has_only_set_up = bool(effects.changes or learned.changes_own_state) and all(
            each.record.is_memo for each in effects.changes
        )
        if has_only_set_up:
            effects.changes = []
        refusals = findings.all_refusals(tracer, effects)
        learned.trace.writes = (
            effects.signatures() | without_modes(Effects, tracer, tracer.ignored_state).signatures()
        )
        replaced = without_modes(self._try_to_plan_result, tracer, effects, result, refusals)
        learned.refusal = next((each for each in refusals if self.options.is_stopped_by(each)), None)
        # The same call may leave other contents as they are.
        self.compared_paths = {*self.compared_paths, *(each.record.path for each in effects.changes)}
        learned.copy_inputs_problem = without_modes(
            InputAnalysis(tracer).problem_with, self.options.copy_inputs
        )
        if self.options.check == "graph":
            return
        if has_only_set_up:
            afterwards = WarmUp(self.call, self.options, tracer.ignored, self.compared_paths, learned.trace)
            afterwards.describe_state(learned, replaced)
            return
        self.describe_state(learned, replaced)
        assert learned.guards is not None
        if effects.changes and learned.refusal is None and (change := difference(learned.guards, self.call)):
            detail = f"it changes its own state on every call ({change})"
            learned.changes_own_state = refusal_for_change(
                tracer, _likeliest(effects.changes, change), Kind.CHANGES_STATE, detail
            )

    def _try_to_plan_result(
        self, tracer: Tracer, effects: Effects, result: Any, refusals: list[Refusal]
    ) -> list[Any]:
        """Add to `refusals`, and return the arrays that will have given way to new ones by the next call."""
        arrays = NewArrays(tracer.snapshot)
        arrays.allows_history = True
        try:
            findings.plan_result(tracer, effects, result, Operands(), arrays, self._features)
        except Refused as refused:
            refusals.append(refused.refusal)
        refusals += findings.refusals_for_inputs(tracer)
        displaced = findings.displaced_records(tracer, effects) if arrays.stored else []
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
