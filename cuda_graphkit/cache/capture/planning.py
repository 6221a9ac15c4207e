"""Turns a captured call into the steps of a program and the guards of a variant."""

from __future__ import annotations

from typing import Any

from cuda_graphkit.cache.capture import findings
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis
from cuda_graphkit.cache.capture.ownership import Ownership
from cuda_graphkit.cache.capture.segments import Segmenter
from cuda_graphkit.cache.capture.static_inputs import StaticInputs
from cuda_graphkit.cache.checks._ambient import library_bit
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.checks.effects import Effects
from cuda_graphkit.cache.checks.guards import Compiler, Place
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.features.autograd.capture import TapeCapture
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.replay.arrays import NewArrays, describe
from cuda_graphkit.cache.replay.copy_kernel import copy_kernels
from cuda_graphkit.cache.replay.steps import Steps
from cuda_graphkit.cache.table._states import Variant
from cuda_graphkit.cache.table.origin import Origin
from cuda_graphkit.interop.base import ArrayInfo
from cuda_graphkit.interop.duties import Library


class Plan:
    """Starts with what one launch needs, and is completed if the graph is to be kept."""

    def __init__(
        self,
        watch: Watch,
        effects: Effects,
        options: Options,
        place: Place,
        resources: GraphResources,
        ownership: Ownership,
        static_inputs: StaticInputs,
        steps: Steps,
        segmenter: Segmenter,
    ) -> None:
        self.watch, self.effects, self.options, self.place = watch, effects, options, place
        self.resources, self.ownership, self.static_inputs, self.steps = (
            resources,
            ownership,
            static_inputs,
            steps,
        )
        self.static_arrays, self.copied_records = static_inputs.arrays, static_inputs.copied_records()
        self.segmenter, self.operands = segmenter, segmenter.operands
        self._guards: Guards | None = None
        self._bypass_guards: Guards | None = None
        self._depends_on_its_effects = True
        static_inputs.plan(steps, self.operands, ownership.contents, resources)
        if steps.inputs or segmenter.stops:
            steps.copy_kernels = copy_kernels(place.context)
        if len(ownership.contents.own_nodes) == 2:
            steps.copy_nodes = *ownership.contents.own_nodes, static_inputs.take_table(resources)

    def complete(self, result: Any, is_repeatable: bool, tape_capture: TapeCapture | None = None) -> None:
        """Raises Refused if the result or an effect cannot be made again."""
        watch, steps, resources = self.watch, self.steps, self.resources
        arrays = NewArrays(
            watch.snapshot,
            self.place.stream,
            resources.temporaries,
            self.static_arrays,
            self.segmenter.crossed(),
        )
        arrays.allows_history = tape_capture is not None
        recipe = findings.write_recipe(
            watch, self.effects, result, self.operands, arrays, self.options.outputs == "borrow", tape_capture
        )
        if tape_capture is not None:
            steps.preconditions.append(resources.pool.save_pending_activations)
            self.uses_stream_of(tape_capture.activations.library)
        steps.outputs, steps.finish, steps.constant_result = (
            arrays.outputs,
            recipe.finisher,
            recipe.constant_result,
        )
        copied = [*(array for array, _ in arrays.copied), *self.segmenter.given]
        resources.kept += [array for array in copied if describe(array).address not in resources.temporaries]
        for library in arrays.libraries | self.segmenter.libraries:
            self.uses_stream_of(library)
        if steps.outputs:
            steps.copy_kernels = copy_kernels(self.place.context)
        self._plan_writes()
        self._name_tensors(arrays.described[arrays.stored :])

        displaced = findings.displaced_records(watch, self.effects)
        self._depends_on_its_effects = not is_repeatable or any(
            each in self.copied_records or each in recipe.used or self._is_read_in_place(each)
            for each in displaced
        )
        moving, operands = [*self.static_arrays, *self.static_inputs.host.unread()], self.operands.records()
        pinned = [*self.ownership.pinned, *InputAnalysis(watch).host_arrays_known_by_address()]
        if self.options.check == "arguments":
            kernel_names = {kernel.name for kernel in self.ownership.contents.kernels}
            self._guards = Compiler(watch, moving, operands, pinned).whole_call(self.place, kernel_names)
        if self.options.copy_inputs:
            compiler = Compiler(watch, moving, operands, pinned)
            self._bypass_guards = compiler.some_arguments(self.options.copy_inputs)

    def only_holds_moving_arrays(self, owner: object) -> bool:
        """If so, the graph can serve another object of its kind once this one has gone."""
        arrays = [each for each in InputAnalysis(self.watch).arrays_in([owner]) if each.words]
        return bool(arrays) and all(each in self.static_arrays for each in arrays)

    def _is_read_in_place(self, record: Record) -> bool:
        if not record.words or record in self.static_arrays:
            return record.array is not None and not record.words
        first, end = record.span()
        return any(first <= address < end for address in self.ownership.contents.addresses)

    def _plan_writes(self) -> None:
        for record in self.watch.snapshot.arrays:
            library = record.rule.library
            if library is not None and library.note_writes is not None and record.words:
                before = self.static_inputs.versions.get(record, record.version)
                if library.version(self.static_arrays.get(record, record.value)) != before:
                    self.steps.note_writes = library.note_writes
                    self.steps.written.append(self.operands.position_of(record))

    def _name_tensors(self, results: list[ArrayInfo]) -> None:
        names: dict[ArrayInfo, str] = {}
        for record in self.watch.snapshot.arrays:
            if (
                record.words
                and record.array
                and (record in self.copied_records or record not in self.static_arrays)
            ):
                address = (
                    describe(self.static_arrays[record]).address
                    if record in self.copied_records
                    else record.array.address
                )
                names.setdefault(record.array._replace(address=address), record.path)
        numbered = [
            (info, f"result {index}" if len(results) > 1 else "result") for index, info in enumerate(results)
        ]
        self.resources.undeclared_tensors = [*names.items(), *numbered]

    def uses_stream_of(self, library: Library) -> None:
        """A replay will allocate or enqueue through `library`, whose current stream may be another."""
        is_followed = self.watch.call.stream is None and self.place.libraries & library_bit(library)
        self.steps.switches_stream |= library.has_current_stream and not is_followed

    def prepare_launch(self) -> None:
        """Add what the libraries want done before each segment."""
        steps = self.steps
        for library, scope in self.resources.scopes.items():
            for segment, prepare in scope.preparation().items():
                steps.before_segment.setdefault(segment, []).append(prepare)
                self.uses_stream_of(library)
        steps.before_launch = steps.before_segment.get(0, [])

    def operand_values(self) -> tuple[Any, ...]:
        return tuple(record.value for record in self.operands.records())

    def variant(self, program: Program) -> Variant:
        replaced = tuple(
            at for at, each in enumerate(self.static_arrays) if each in self.static_inputs.replaced
        )
        origin = Origin(self.watch.walk.finish(), len(self.static_arrays), replaced)
        variant = Variant(program, self._guards, self._bypass_guards, origin)
        variant.libraries, variant.device = self.place.libraries, self.place.device
        return variant

    def is_surely_bindable(self) -> bool:
        return not (self._depends_on_its_effects or self.effects.changes)

    def is_bindable(self, variant: Variant) -> bool:
        """After the first launch: whether the call leaves its state fit for the same replay again.

        A generation promises that the caller has changed nothing. It cannot speak for the function.
        """
        if self._depends_on_its_effects:
            return False
        if variant.guards is not None:
            return not self.effects.changes or variant.guards.hold_for(self.watch.call)
        changes = self.effects.changes
        return all(rule_of(value).reader for each in changes for value in (*each.values, *each.old_values))
