"""Plans the eager steps that call a capture's marked functions, and makes placeholders for their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from types import CellType
from typing import Any

from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.input_analysis import extent_of
from cuda_graphkit.cache.features.breaks.changes import ObjectContents
from cuda_graphkit.cache.features.breaks.marked_call import CallPlan, changed_modes, passed_values
from cuda_graphkit.cache.features.breaks.path import MarkedCall
from cuda_graphkit.cache.features.breaks.replay import MarkedStep, Touched
from cuda_graphkit.cache.features.breaks.returned import Array, Returned
from cuda_graphkit.cache.features.breaks.segment_values import SegmentValues
from cuda_graphkit.cache.marked import eager
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.arrays import NewArrays, describe
from cuda_graphkit.cache.replay.steps import Extent, OutputStep
from cuda_graphkit.cache.state.accessors import ABSENT, Entries
from cuda_graphkit.cache.state.constants import is_constant
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.trace.effects import Change, Effects
from cuda_graphkit.interop.base import ArrayInfo, Uncacheable

WIDEST_UNIT = 16


def _itself(root: Any, operands: Sequence[Any]) -> Any:
    return root


class MarkedSteps:
    """Plans one capture's calls of marked functions. Its methods raise Uncacheable, and `finish` Refused."""

    def __init__(self, capture: Capture, values: SegmentValues) -> None:
        self.capture, self.tracer, self.static_inputs = capture, capture.tracer, capture.static_inputs
        self.operands, self.stream, self._values = capture.operands, capture.place.stream, values
        self.outputs: dict[int, list[OutputStep]] = {}  # by the segment that copies them out
        self._planned: list[tuple[MarkedStep, list[Change]]] = []
        self._given: list[Any] = []
        # A replay makes these objects once, as they are at the step, and the marked function may keep them.
        self._change_tests: list[tuple[str, Callable[[], object]]] = []

    def plan(
        self,
        index: int,
        guess: MarkedCall,
        marked: eager[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[MarkedStep, Any]:
        """Return the step that follows segment `index`, and the result to give the captured function."""
        modes, without_modes = changed_modes(self.tracer), self.tracer.without_modes
        step = without_modes(self._plan_call, index, guess.name, marked, args, kwargs)
        step.modes = modes
        new = partial(self._placeholder, index, guess.name)
        return step, without_modes(
            guess.returned.placeholder, without_modes(passed_values, args, kwargs), new
        )

    def _plan_call(
        self, index: int, name: str, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> MarkedStep:
        tracer, static_inputs = self.tracer, self.static_inputs
        arrays = NewArrays(
            tracer.snapshot, self.stream, None, static_inputs.arrays, self.operands.segment_records()
        )
        changes = []
        if not marked._is_isolated:
            with static_inputs.substitution.suspended():
                changes = Effects(tracer).changes
        plan = CallPlan(tracer, changes, self.operands, arrays)
        plan.add_call(marked, args, kwargs)
        result_plan = plan.result_plan
        if result_plan.with_history and (library := rule_of(result_plan.with_history[0]).library):
            result_plan.attaches(library.without_history, ())
        layouts = [
            (result_plan.slot_of(each), reader, reader.layout_of(each))
            for each in result_plan.new_arrays
            if (reader := rule_of(each).reader) and not marked._is_isolated
        ]
        made = [result_plan.slot_of(each) for each in result_plan.mutable if not marked._is_isolated]
        touched = list(map(self._touched, changes))
        result_builder = result_plan.finish(always=True)
        assert result_builder is not None
        addresses = [each.address for each in arrays.outputs]
        call = plan.function, plan.is_marked, plan.args, plan.kwargs, plan.passed
        step = MarkedStep(result_builder, *call, layouts, made, addresses, touched, marked._is_isolated)
        self._planned.append((step, changes))
        self.outputs[index] = arrays.outputs
        containers = ObjectContents(each for each in result_plan.mutable if type(each) is not CellType)
        self._change_tests.append((name, containers.changes))
        for library in arrays.libraries:
            self.capture.uses_stream_of(library)
        self._given += [array for array, _ in arrays.copied]
        for output, (array, is_final) in zip(arrays.outputs, arrays.samples, strict=True):
            record = self._add_given(index, output, array)
            self._forbid_reshaping(name, record)
            if is_final and not arrays.has_history(array):
                tracer.snapshot.substitutes[id(array)] = record
        return step

    def _touched(self, change: Change) -> Touched:
        record, accessor = change.record, change.part.accessor
        # Single keys would not put a dict's order back.
        is_whole = change.is_whole or (
            isinstance(accessor, Entries)
            and any(each is ABSENT for each in (*change.values, *change.old_values))
        )
        if not is_whole and not all(is_constant(key) or isinstance(key, tuple) for key in change.keys):
            raise Uncacheable(f"`{record.path}` as it was just changed", "Move that change after it")
        holder = (
            partial(_itself, record.value)
            if record.is_root
            else itemgetter(self.operands.position_of(record))
        )
        return Touched(holder, accessor, None if is_whole else change.keys)

    def _add_given(self, index: int, output: OutputStep, array: Any) -> Record:
        first, end = output.address, output.address + output.size
        if any(each.span()[0] < end and first < each.span()[1] for each in self.operands.segment_records()):
            raise Uncacheable("an array that overlaps one that was passed before", "Pass the whole array")
        info = ArrayInfo(first, (output.size,), (1,), "uint8", 1, describe(array).device)
        extent = Extent(1, output.size, 0, WIDEST_UNIT) if output.size else None
        return self._values.add(array, info, extent, index, is_returned=False)

    def _placeholder(self, index: int, name: str, form: Returned) -> Any:
        if not isinstance(form, Array) or form.library is None:
            return self._values.add_token(index)
        size = form.info.span()[1]
        memory = self.static_inputs.pieces.take(max(size, 1) + -size % WIDEST_UNIT)
        self.static_inputs.placeholders.append(memory)
        value = form.view(form.library.bytes_over(memory, None, self.stream))
        info = form.info._replace(address=memory.address + form.offset)
        record = self._values.add(value, info, extent_of([info]) if size else None, index, is_returned=True)
        self.tracer.snapshot.substitutes[id(value)] = record
        self._forbid_reshaping(name, record)
        return value

    def _forbid_reshaping(self, name: str, record: Record) -> None:
        if (reader := record.rule.reader) is not None and (library := record.rule.library) is not None:

            def layout() -> object:
                return reader.words(record.value)[0], library.flags(record.value)

            before = layout()
            self._change_tests.append((name, lambda: layout() != before))

    def finish(self) -> None:
        """Complete the steps, once the function has returned."""
        resources = self.capture.resources
        resources.kept += [
            each for each in self._given if describe(each).address not in resources.temporaries
        ]
        for name, has_changed in self._change_tests:
            if has_changed():
                detail = f"it changes an object after the marked function `{name}` has seen it"
                raise Refused(Refusal(Kind.BREAK, detail, remedy="Pass it a tuple, or a copy"))
        for step, changes in self._planned:
            pairs, final = zip(step.touched, changes, strict=True), self.capture.effects()
            step.touched = [each for touched, change in pairs for each in _by_fate(touched, change, final)]


def _by_fate(touched: Touched, change: Change, final: Effects) -> list[Touched]:
    """Split `touched` by whether each key is still changed when the call ends."""
    last = next((each for each in final.changes if each.part is change.part), None)
    if last is None or last.is_whole or touched.keys is None:
        return [touched._replace(lasts=last is not None)]
    return [touched._replace(keys=[key], lasts=key in last.keys) for key in touched.keys]
