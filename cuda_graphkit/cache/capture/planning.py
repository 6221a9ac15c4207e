"""Turns a captured call into the steps of a program and the guards of a variant."""

from __future__ import annotations

from typing import Any

from cuda_graphkit.cache.capture import findings
from cuda_graphkit.cache.capture.feeds import StandIns, named_arrays, span_of
from cuda_graphkit.cache.capture.ownership import Ownership
from cuda_graphkit.cache.checks._ambient import library_bit
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.checks.effects import Effects
from cuda_graphkit.cache.checks.guards import Compiler, Place
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.memory.leases import Lease
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.replay.arrays import NewArrays, describe
from cuda_graphkit.cache.replay.copy_kernel import copy_kernel
from cuda_graphkit.cache.replay.steps import FeedStep, Operands, Steps
from cuda_graphkit.cache.table._states import Variant
from cuda_graphkit.cache.table.origin import Origin
from cuda_graphkit.interop.base import ArrayInfo, Library


class Plan:
    """Starts with what one launch needs, and is completed if the graph is to be kept."""

    def __init__(
        self,
        watch: Watch,
        effects: Effects,
        options: Options,
        place: Place,
        lease: Lease,
        ownership: Ownership,
        stand_ins: StandIns,
        steps: Steps,
    ) -> None:
        self.watch, self.effects, self.options, self.place = watch, effects, options, place
        self.lease, self.ownership, self.steps = lease, ownership, steps
        self.stand_ins = stand_ins.arrays
        self.operands = Operands(list(self.stand_ins))
        self.named = set(named_arrays(watch.snapshot, watch.call, options.copy_inputs))
        self.fed: set[Record] = set()
        self._guards: Guards | None = None
        self._bypass_guards: Guards | None = None
        self._depends_on_its_effects = True
        self._plan_feeds()

    def _plan_feeds(self) -> None:
        unused = set()
        for record, stand_in in self.stand_ins.items():
            first, end = describe(stand_in).span()
            # State that is only replaced, as gradients are, is not worth a copy.
            if record in self.named or self.ownership.may_use(first, end):
                assert record.rule.reader is not None
                self.fed.add(record)
                self.steps.feeds.append(
                    FeedStep(self.operands.position_of(record), record.rule.reader, first, end - first)
                )
            else:
                unused.add(id(stand_in))
                self.lease.temporaries = self.lease.temporaries.without((first, end))
        self.lease.kept = [each for each in self.lease.kept if id(each) not in unused]
        if self.fed:
            fixed = [
                span_of(each)
                for each in self.watch.snapshot.arrays
                if each.words and each not in self.stand_ins
            ]
            self.steps.fixed_memory = Regions([*fixed, *self.lease.temporaries])

    def complete(self, result: Any, is_repeatable: bool) -> None:
        """Raises Refused if the result or an effect cannot be made again."""
        watch, steps, lease = self.watch, self.steps, self.lease
        arrays = NewArrays(watch.snapshot, self.place.stream, lease.temporaries, self.stand_ins)
        recipe = findings.write_recipe(
            watch, self.effects, result, self.operands, arrays, self.options.outputs == "borrow"
        )
        steps.outputs, steps.finish, steps.constant_result = (
            arrays.outputs,
            recipe.finisher,
            recipe.constant_result,
        )
        lease.kept += [
            array for array, _ in arrays.copied if describe(array).address not in lease.temporaries
        ]
        for library in arrays.libraries:
            self.uses_stream_of(library)
        if len(steps.feeds) + len(steps.outputs) > 1:
            steps.copy_kernel = copy_kernel(self.place.context)
        self._plan_writes()
        self._name_tensors(arrays.described[arrays.stored :])

        displaced = findings.displaced_records(watch, self.effects)
        self._depends_on_its_effects = not is_repeatable or any(
            each in self.fed or each in recipe.used or self._is_read_in_place(each) for each in displaced
        )
        moving, operands = self.stand_ins.keys(), self.operands.records()
        if self.options.check == "arguments":
            kernel_names = {kernel.name for kernel in self.ownership.contents.kernels}
            self._guards = Compiler(watch, moving, operands, self.ownership.pinned).whole_call(
                self.place, kernel_names
            )
        if self.named:
            self._bypass_guards = Compiler(watch, moving, operands).some_arguments(self.options.copy_inputs)

    def _is_read_in_place(self, record: Record) -> bool:
        if not record.words or record in self.stand_ins:
            return False
        first, end = span_of(record)
        return any(first <= address < end for address in self.ownership.contents.addresses)

    def _plan_writes(self) -> None:
        for record in self.watch.snapshot.arrays:
            library = record.rule.library
            if library is not None and library.note_writes is not None and record.words:
                # A stand-in is new, and so starts at no writes.
                stand_in = self.stand_ins.get(record)
                if (
                    library.version(record.value) != record.version
                    if stand_in is None
                    else library.version(stand_in)
                ):
                    self.steps.note_writes = library.note_writes
                    self.steps.written.append(self.operands.position_of(record))

    def _name_tensors(self, results: list[ArrayInfo]) -> None:
        names: dict[ArrayInfo, str] = {}
        for record in self.watch.snapshot.arrays:
            if record.words and record.array and (record in self.fed or record not in self.stand_ins):
                address = (
                    describe(self.stand_ins[record]).address if record in self.fed else record.array.address
                )
                names.setdefault(record.array._replace(address=address), record.path)
        numbered = [
            (info, f"result {index}" if len(results) > 1 else "result") for index, info in enumerate(results)
        ]
        self.lease.undeclared_tensors = [*names.items(), *numbered]

    def uses_stream_of(self, library: Library) -> None:
        """A replay will allocate or enqueue through `library`, whose current stream may be another."""
        is_followed = self.watch.call.stream is None and self.place.libraries & library_bit(library)
        self.steps.switches_stream |= library.has_current_stream and not is_followed

    def operand_values(self) -> tuple[Any, ...]:
        return tuple(record.value for record in self.operands.records())

    def variant(self, program: Program) -> Variant:
        variant = Variant(
            program, self._guards, self._bypass_guards, Origin(self.watch.walk.finish(), len(self.stand_ins))
        )
        variant.size, variant.libraries, variant.device = (
            self.lease.temporaries.size(),
            self.place.libraries,
            self.place.device,
        )
        return variant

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
