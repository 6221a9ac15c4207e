"""Cuts a capture at each marked function, which does not run there, and plans the stops in between."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import itemgetter
from types import CellType, FrameType
from typing import Any, NamedTuple

from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.input_analysis import extent_of
from cuda_graphkit.cache.features.breaks.replay import (
    EagerStep,
    SegmentedProgram,
    Touched,
    are_the_same,
    contents_of,
)
from cuda_graphkit.cache.features.breaks.returned import Array, Returned
from cuda_graphkit.cache.features.breaks.warm_up import Break, EagerStepPlan, changed_modes, passed_values
from cuda_graphkit.cache.marked import eager, name_of
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.replay.arrays import NewArrays, describe
from cuda_graphkit.cache.replay.steps import Extent, InputStep, OutputStep, Steps
from cuda_graphkit.cache.state.accessors import ABSENT, Entries
from cuda_graphkit.cache.state.constants import is_constant
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.cache.trace.effects import Change, Effects
from cuda_graphkit.document.model import RESUMES, STOPS
from cuda_graphkit.graph._annotations import Mark, annotations_of
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import ArrayInfo, Uncacheable

# A larger array is fed only to the segments that have its address.
ALWAYS_FED = 64 << 10
WIDEST_UNIT = 16

_serials = itertools.count()


class Token:
    """Stands for a value that nothing looks at."""


class SegmentValue(NamedTuple):
    """An array that a stop has been given or has returned, and the graph's memory that stands in for it."""

    record: Record
    extent: Extent | None  # None for a token, or an array without elements
    stop: int
    is_returned: bool


def _itself(root: Any, operands: Sequence[Any]) -> Any:
    return root


def _keep_outputs(operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return outputs


class Segmenter(Feature):
    """Ends a segment at each marked function. `disable` is called after an error in one of the replays.

    It holds the arrays that cross between segments, so that no later temporary takes their memory.
    """

    def __init__(self, disable: Callable[[Refusal | None], object], capture: Capture) -> None:
        self.capture, self.tracer, self.static_inputs = capture, capture.tracer, capture.static_inputs
        self.breaks: Sequence[Break] = capture.tracer.trace.breaks
        self.needs_replay, self._disable = bool(self.breaks), disable
        self.operands, self.stream = capture.operands, capture.place.stream
        self.stops: list[EagerStep] = []
        self.segment_values: list[SegmentValue] = []
        self._outputs: list[list[OutputStep]] = []
        self._changes: list[list[Change]] = []
        self._contents: list[Contents] = []  # of each segment
        self._given: list[Any] = []
        self._unchanging: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []

    def during(self, stack: ExitStack) -> None:
        self.tracer.on_marked_call = self.on_marked_call

    def on_marked_call(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        name, tracer = name_of(marked), self.tracer
        try:
            if [each.name for each in self.breaks[len(self.stops) :][:1]] != [name]:
                raise Uncacheable(
                    "a call that the warm-up did not make", "Call it at the same places every time"
                )
            if not all(each.is_on_stream(self.capture.streams.captured) for each in tracer.libraries):
                raise Uncacheable("another current stream", "Call it outside that stream's block")
            modes = changed_modes(tracer)
            result = tracer.without_modes(self._plan_stop, marked, args, kwargs)
            self.stops[-1].modes = modes
            self.capture.cut()
            return result
        except Uncacheable as reason:
            detail = f"the marked function `{name}` would be given {reason.detail}"
            refusal = Refusal(Kind.BREAK, detail, tracer.users_line(frame), reason.remedy)
        except Exception as error:
            refusal = Refusal.for_error(error)
        self.capture.fail(refusal)

    def _plan_stop(self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracer, static_inputs, learned = self.tracer, self.static_inputs, self.breaks[len(self.stops)]
        returned, passed = learned.returned, passed_values(args, kwargs)
        arrays = NewArrays(
            tracer.snapshot, self.stream, None, static_inputs.arrays, self.operands.segment_records()
        )
        with static_inputs.substitution.suspended():
            changes = Effects(tracer).changes
        plan = EagerStepPlan(tracer, changes, self.operands, arrays)
        plan.add_call(marked, args, kwargs)
        result_plan = plan.result_plan
        if result_plan.with_history and (library := rule_of(result_plan.with_history[0]).library):
            result_plan.attaches(library.without_history, ())
        layouts = [
            (result_plan.slot_of(each), reader, reader.layout_of(each))
            for each in result_plan.new_arrays
            if (reader := rule_of(each).reader)
        ]
        made = [result_plan.slot_of(each) for each in result_plan.mutable]
        touched = list(map(self._touched, changes))
        result_builder = result_plan.finish(always=True)
        assert result_builder is not None
        self.stops.append(
            EagerStep(
                name_of(marked),
                result_builder,
                plan.function,
                plan.is_marked,
                plan.args,
                plan.kwargs,
                plan.passed,
                layouts,
                made,
                returned,
                touched,
            )
        )
        containers = [each for each in result_plan.mutable if type(each) is not CellType]
        self._note_unchanging(partial(contents_of, containers))
        self._outputs.append(arrays.outputs)
        self._changes.append(changes)
        for library in arrays.libraries:
            self.capture.uses_stream_of(library)
        self._given += [array for array, _ in arrays.copied]
        for output, (array, is_final) in zip(arrays.outputs, arrays.samples, strict=True):
            self._cross_given(output, array, is_final and not arrays.has_history(array))
        return returned.placeholder(passed, self._cross_returned)

    def _note_unchanging(self, read: Callable[[], list[Any]]) -> None:
        """A replay makes it once, as it is now, and the marked function may keep it."""
        self._unchanging.append((self.stops[-1].name, read, read()))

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

    def _cross(self, value: Any, info: ArrayInfo | None, extent: Extent | None, is_returned: bool) -> Record:
        record = Record(value, rule_of(value), f"an array of `{self.stops[-1].name}`", None)
        record.array = info
        self.segment_values.append(SegmentValue(record, extent, len(self.stops) - 1, is_returned))
        self.operands.add_segment_value(record, has_memory=extent is not None)
        if (reader := record.rule.reader) is not None and (library := record.rule.library) is not None:
            self._note_unchanging(lambda: [reader.words(value)[0], library.flags(value)])
        return record

    def _cross_given(self, output: OutputStep, array: Any, is_itself: bool) -> None:
        first, end = output.address, output.address + output.size
        if any(each.span()[0] < end and first < each.span()[1] for each in self.operands.segment_records()):
            raise Uncacheable("an array that overlaps one that was passed before", "Pass the whole array")
        info = ArrayInfo(first, (output.size,), (1,), "uint8", 1, describe(array).device)
        extent = Extent(1, output.size, 0, WIDEST_UNIT) if output.size else None
        record = self._cross(array, info, extent, is_returned=False)
        if is_itself:
            self.tracer.snapshot.substitutes[id(array)] = record

    def _cross_returned(self, form: Returned) -> Any:
        if isinstance(form, Array) and form.library is not None:
            size = form.info.span()[1]
            memory = self.static_inputs.pieces.take(max(size, 1) + -size % WIDEST_UNIT)
            value = form.view(form.library.bytes_over(memory, None, self.stream))
            info = form.info._replace(address=memory.address + form.offset)
            record = self._cross(value, info, extent_of([info]) if size else None, is_returned=True)
            self.static_inputs.placeholders.append(memory)
        else:
            record = self._cross(value := Token(), None, None, is_returned=True)
        self.tracer.snapshot.substitutes[id(value)] = record
        return value

    def after(self) -> None:
        if not self.breaks:
            return
        final, resources = self.capture.effects(), self.capture.resources
        self._contents = [Contents(graph, copy_kernel.NAME) for graph in resources.graphs]
        if any(each.allocations for each in self._contents):
            detail = "it has marked functions and stream-ordered allocations"
            raise Refused(Refusal(Kind.BREAK, detail, remedy="Allocate from the device"))
        resources.kept += [
            each for each in self._given if describe(each).address not in resources.temporaries
        ]
        if len(self.stops) != len(self.breaks):
            raise Refused(Refusal(Kind.BREAK, "under capture it left out a marked function"))
        if any(each.rewinds_generators(self.tracer.builtin_names) for each in self.tracer.libraries):
            detail = (
                "it has a marked function, and a checkpoint that would draw other random numbers after it"
            )
            raise Refused(Refusal(Kind.BREAK, detail, remedy="Call the marked function outside the step"))
        for name, read, before in self._unchanging:
            if not are_the_same(before, read()):
                detail = f"it changes an object after the marked function `{name}` has seen it"
                raise Refused(Refusal(Kind.BREAK, detail, remedy="Pass it a tuple, or a copy"))
        for stop, changes in zip(self.stops, self._changes, strict=True):
            pairs = zip(stop.touched, changes, strict=True)
            stop.touched = [each for touched, change in pairs for each in _by_fate(touched, change, final)]

    def on_entry(self, entry: Entry) -> None:
        if self.stops:
            capture = self.capture
            steps = self._split(capture.steps, self._contents, capture.resources)
            entry.program, *later = (Program(capture.lock, capture.holder, each) for each in steps)
            entry.segmented = SegmentedProgram(self.stops, later, capture.resources.pool, self._disable)

    def _split(self, whole: Steps, contents: Sequence[Contents], resources: GraphResources) -> list[Steps]:
        """The steps of each segment, from those that the call would have as one graph."""
        count, found = len(self.operands.records()), []
        shadows = {
            each.record: self.static_inputs.take(each.extent.size(), resources)
            for each in self.segment_values
            if each.extent
        }
        for index, segment in enumerate(contents):
            steps = replace(whole, segment=index, copy_nodes=(0, 0, 0))
            steps.before_launch = whole.before_segment.get(index, [])
            steps.inputs = [
                each for each in whole.inputs if _is_needed(each.static_address, each.extent, segment)
            ]
            earlier = [each for each in self.segment_values if each.stop < index]
            for order, each in enumerate(earlier):
                record, extent, is_next = each.record, each.extent, each.stop == index - 1
                if extent is None or record.array is None or record.rule.reader is None:
                    continue
                first = record.span()[0]
                is_needed = is_next and (each.is_returned or extent.size() <= ALWAYS_FED)
                if is_needed or segment.may_use(first, first + extent.span()):
                    member = (
                        count + len(earlier) - 1 - order,
                        record.rule.reader,
                        record.array.address - first,
                    )
                    steps.inputs.append(
                        InputStep([member], first, shadows[record], extent, any_alignment=True)
                    )
            if len(segment.own_nodes) == 2:
                steps.copy_nodes = *segment.own_nodes, self.static_inputs.take_table(resources)
            if index < len(self.stops):
                steps.outputs, steps.finish, steps.written = self._outputs[index], _keep_outputs, []
            found.append(steps)
        self._mark_ends(resources)
        return found

    def _mark_ends(self, resources: GraphResources) -> None:
        """So that a profile can tell the time between two segments."""
        graphs = resources.graphs
        for stop, before, after in zip(self.stops, graphs, graphs[1:], strict=False):
            serial, last = next(_serials), len(before.nodes)
            annotations_of(before).marks.append(
                Mark(f"before {stop.name}", {STOPS: serial}, max(last - 1, 0), last)
            )
            annotations_of(after).marks.append(
                Mark(f"after {stop.name}", {RESUMES: serial, "function": stop.name}, 0, 1)
            )


def _is_needed(static_address: int, extent: Extent, segment: Contents) -> bool:
    return extent.size() <= ALWAYS_FED or segment.may_use(static_address, static_address + extent.span())


def _by_fate(touched: Touched, change: Change, final: Effects) -> list[Touched]:
    last = next((each for each in final.changes if each.part is change.part), None)
    if last is None or last.is_whole or touched.keys is None:
        return [touched._replace(lasts=last is not None)]
    return [touched._replace(keys=[key], lasts=key in last.keys) for key in touched.keys]
