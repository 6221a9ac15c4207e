"""Turns a finished capture into an entry: the steps of its program, and its guards."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture import failures, findings
from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis
from cuda_graphkit.cache.capture.ownership import Ownership
from cuda_graphkit.cache.capture.streams import USES_AN_UNCAPTURED_STREAM
from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards.compiler import Compiler
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.replay.arrays import NewArrays, describe
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.cache.table.capture_info import CaptureInfo
from cuda_graphkit.cache.trace.effects import refusal_for_settings
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import ArrayInfo, Uncacheable

NOTHING_ENQUEUED = Refusal(
    Kind.CAPTURE_FAILED,
    "it enqueued nothing on the captured stream",
    remedy="Pass the stream that it uses as stream=",
)


class Plan:
    """Plans what one launch needs, and raises Refused if even that would be unsafe.

    If `refusal_to_keep` then finds nothing, the plan is complete, and `build` makes the entry.
    """

    def __init__(self, capture: Capture) -> None:
        self.capture, self.tracer = capture, capture.tracer
        self.resources, self.steps = capture.resources, capture.steps
        self.static_inputs, self._without_modes = capture.static_inputs, capture.tracer.without_modes
        self._guards: Guards | None = None
        self._bypass_guards: Guards | None = None
        self._depends_on_its_effects = True
        *earlier, last = self.resources.graphs
        self.contents = Contents(
            last, copy_kernel.NAME, [Contents(each, copy_kernel.NAME) for each in earlier]
        )
        self._pinned = self._without_modes(self._plan_launch)

    def _plan_launch(self) -> list[Record]:
        """Account for the graph's memory, and return the host arrays whose addresses it has."""
        capture, contents, resources, steps = self.capture, self.contents, self.resources, self.steps
        steps.ordering = capture.streams.ordering(capture.operands)
        pooled = [region for scope in resources.scopes.values() for region in scope.regions()]
        resources.temporaries = Regions([*contents.allocations, *pooled])
        self.static_inputs.settle(contents, resources)
        resources.temporaries = Regions([*resources.temporaries, *resources.arena_regions])
        ownership = Ownership(self.tracer, contents, resources, capture.options.keep_alive)
        try:
            ownership.secure(steps)
        except Uncacheable as reason:
            raise Refused(Refusal.of(Kind.CAPTURE_FAILED, reason)) from None
        capture.streams.refuse_if_spare_is_kept(capture.result, capture.effects().changes)

        self.static_inputs.plan(steps, capture.operands, contents, resources)
        if steps.inputs or len(resources.graphs) > 1:
            steps.copy_kernels = copy_kernel.copy_kernels(capture.place.context)
        if len(contents.own_nodes) == 2:
            steps.copy_nodes = *contents.own_nodes, self.static_inputs.take_table(resources)
        used = (region for region in pooled if region in resources.growth or contents.may_use(*region))
        resources.footprint = Regions([*contents.allocations, *used, *resources.arena_regions])
        return ownership.pinned

    def refusal_to_keep(self, most_bytes: int) -> Refusal | None:
        """Return why the graph cannot serve later calls. If it can, plan the replay and return None."""
        capture = self.capture
        if capture.raised is not None:
            return Refusal(Kind.RAISED, f"the last capture ended with {type(capture.raised).__name__}")
        try:
            for feature in capture.features:
                self._without_modes(feature.after)
            if not self.contents.params:
                return NOTHING_ENQUEUED
            if capture.streams.has_uncaptured():
                return USES_AN_UNCAPTURED_STREAM
            if (size := self.resources.footprint.size()) > most_bytes:
                detail = f"its temporaries take {size} bytes, over max_bytes ({most_bytes})"
                return Refusal(Kind.TOO_LARGE, detail, remedy="Raise max_bytes")
            refusals = findings.all_refusals(self.tracer, capture.effects())
            refusals += filter(None, [refusal_for_settings(self.tracer)])
            if refusal := next(filter(capture.options.is_stopped_by, refusals), None):
                return refusal
            self._without_modes(self._plan_replay, not refusals)
        except Refused as refused:
            return refused.refusal
        return None

    def _plan_replay(self, is_repeatable: bool) -> None:
        """Plan the result, the effects and the guards. Raises Refused if one cannot be made again."""
        capture, tracer, steps, resources = self.capture, self.tracer, self.steps, self.resources
        static_arrays, options = self.static_inputs.arrays, capture.options
        arrays = NewArrays(
            tracer.snapshot,
            capture.place.stream,
            resources.temporaries,
            static_arrays,
            capture.operands.segment_records(),
        )
        arrays.allows_history = tracer.trace.taped is not None
        result_plan = findings.plan_result(
            tracer,
            capture.effects(),
            capture.result,
            capture.operands,
            arrays,
            capture.features,
            options.outputs == "borrow",
        )
        steps.outputs, steps.finish = arrays.outputs, result_plan.result_builder
        steps.constant_result = result_plan.constant_result
        resources.kept += [
            each for each, _ in arrays.copied if describe(each).address not in resources.temporaries
        ]
        for library in arrays.libraries:
            capture.uses_stream_of(library)
        if steps.outputs:
            steps.copy_kernels = copy_kernel.copy_kernels(capture.place.context)
        self._plan_version_bumps()
        self._name_tensors(arrays.described[arrays.stored :])

        copied = self.static_inputs.copied_records()
        self._depends_on_its_effects = not is_repeatable or any(
            each in copied or each in result_plan.used or self._is_read_in_place(each)
            for each in findings.displaced_records(tracer, capture.effects())
        )
        moving, operands = [*static_arrays, *self.static_inputs.host.unread()], capture.operands.records()
        pinned = [*self._pinned, *InputAnalysis(tracer).host_arrays_known_by_address()]
        if options.check == "arguments":
            kernel_names = {kernel.name for kernel in self.contents.kernels}
            self._guards = Compiler(tracer, moving, operands, pinned).whole_call(capture.place, kernel_names)
        if options.copy_inputs:
            self._bypass_guards = Compiler(tracer, moving, operands, pinned).some_arguments(
                options.copy_inputs
            )

    def _is_read_in_place(self, record: Record) -> bool:
        if not record.words or record in self.static_inputs.arrays:
            return record.array is not None and not record.words
        first, end = record.span()
        return any(first <= address < end for address in self.contents.addresses)

    def _plan_version_bumps(self) -> None:
        """List the arrays that the graph writes. Autograd counts writes, and cannot see a replay's."""
        for record in self.tracer.snapshot.arrays:
            library = record.rule.library
            if library is not None and library.note_writes is not None and record.words:
                before = self.static_inputs.versions.get(record, record.version)
                if library.version(self.static_inputs.arrays.get(record, record.value)) != before:
                    self.steps.note_writes = library.note_writes
                    self.steps.written.append(self.capture.operands.position_of(record))

    def _name_tensors(self, results: list[ArrayInfo]) -> None:
        """Name the graph's arrays for its documents and repros."""
        static_arrays, copied = self.static_inputs.arrays, self.static_inputs.copied_records()
        names: dict[ArrayInfo, str] = {}
        for record in self.tracer.snapshot.arrays:
            if record.words and record.array and (record in copied or record not in static_arrays):
                address = (
                    describe(static_arrays[record]).address if record in copied else record.array.address
                )
                names.setdefault(record.array._replace(address=address), record.path)
        numbered = [
            (info, f"result {at}" if len(results) > 1 else "result") for at, info in enumerate(results)
        ]
        self.resources.undeclared_tensors = [*names.items(), *numbered]

    def instantiate(self, donor: GraphResources | None = None) -> bool:
        """Instantiate the graphs, or update the executable of `donor`. Return True if it was updated."""
        is_plain = not (self.contents.allocations or self.contents.own_nodes)
        with calls.relaxed_capture_mode():
            if donor is not None and is_plain and self.resources.take_executable_of(donor):
                return True
            self.resources.instantiate(auto_free=bool(self.contents.allocations))
            return False

    def build(self) -> Entry:
        """Make the entry. Its first launch is like any replay, so the captured run's changes are undone."""
        capture, static_arrays = self.capture, self.static_inputs.arrays
        capture.add_preparations()
        replaced = tuple(at for at, each in enumerate(static_arrays) if each in self.static_inputs.replaced)
        info = CaptureInfo(self.tracer.builder.finish(), len(static_arrays), replaced)
        entry = Entry(
            Program(capture.lock, capture.holder, self.steps), self._guards, self._bypass_guards, info
        )
        entry.libraries, entry.device = capture.place.libraries, capture.place.device
        entry.is_bindable = not (self._depends_on_its_effects or capture.effects().changes)
        for feature in capture.features:
            feature.on_entry(entry)
        self._without_modes(capture.effects().undo_changes)
        capture.result = None
        return entry

    def launch(self, entry: Entry) -> Any:
        """Launch the new entry, and find out whether a generation may be bound to it.

        A generation promises only that the caller has changed nothing, so the call itself has to leave its
        state fit for the same replay.
        """
        result, changes = self.capture.launch(entry.program), self.capture.effects().changes
        if changes and not self._depends_on_its_effects:
            entry.is_bindable = (
                all(rule_of(value).reader for each in changes for value in (*each.values, *each.old_values))
                if entry.guards is None
                else entry.guards.hold_for(self.tracer.call)
            )
        return result

    def can_launch_once(self) -> bool:
        """Return whether a graph that is not kept should be launched once, instead of rerunning eagerly."""
        capture = self.capture
        if capture.needs_replay():
            return False
        may_be_capture_error = capture.raised is not None and (
            not failures.is_raised_by_user(capture.raised) or self.tracer.asks_about_capture()
        )
        could_leak_static_inputs = (
            self.static_inputs.substitution.is_needed() and not self._has_run_on_static_inputs()
        )
        return not ((may_be_capture_error or could_leak_static_inputs) and capture.can_be_undone())

    def _has_run_on_static_inputs(self) -> bool:
        """Return whether work escaped to another stream. It has really run, and must not be repeated."""
        has_escaped = not self.contents.params or self.capture.streams.has_uncaptured()
        return has_escaped and self.static_inputs.is_filled and self.static_inputs.substitution.is_needed()

    def launch_once(self) -> Any:
        """Run a graph that will not be kept. The captured run's own effects and result stand."""
        capture = self.capture
        self.instantiate()
        if self._has_run_on_static_inputs():
            self.static_inputs.write_back(capture.place.stream)
            # The call may have stored or returned static inputs. A full program uses the caller's arrays.
            with suppress(Refused):
                self._without_modes(self._plan_replay, False)
                return self.launch(self.build())
        capture.add_preparations()
        capture.launch(Program(capture.lock, capture.holder, self.steps.without_effects()))
        return capture.result

    def owners_to_outlive(self, owners: Sequence[object]) -> list[object]:
        """Return the objects whose collection makes the entry useless.

        An owner that holds only moving arrays is left out, since the graph can serve another of its kind.
        """
        analysis, records = InputAnalysis(self.tracer), self.tracer.snapshot.records.values()

        def has_fixed_arrays(owner: object) -> bool:
            arrays = [each for each in analysis.arrays_in([owner]) if each.words]
            return not arrays or any(each not in self.static_inputs.arrays for each in arrays)

        unique = [each.value for each in records if each.rule.by_identity and not each.is_root]
        return [*filter(has_fixed_arrays, owners), *unique]
