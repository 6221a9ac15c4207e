"""All that one capture feeds, on the device and from the host, and the steps that do it at a replay."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id, copy_on_stream
from cuda_graphkit.cache.capture.host_inputs import HostInput, HostInputs
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis, extent_of, overlapping
from cuda_graphkit.cache.capture.substitution import Substitution, share_attributes
from cuda_graphkit.cache.checks.facets import refusal_for_size
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.memory.arena import ArenaAllocator
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.copy_kernel import TABLE_SIZE
from cuda_graphkit.cache.replay.steps import ALIGNMENT, Extent, InputStep, Operands, Steps, UploadStep
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import DeviceMemory, Region

TOO_COSTLY = Refusal(Kind.TOO_COSTLY, "the state that it replaces is too large to be copied on every call")


@dataclass(frozen=True)
class InputPlan:
    """What the policy would like to be fed. A capture does so only where that is right."""

    moving: Sequence[Any] = ()
    replaced: Sequence[Any] = ()  # those of them that are worth no copy if the graph does not use them
    allowance: int | None = None  # the bytes that copies of those may take
    in_place_paths: Collection[str] | None = None  # of the host arrays that get no static input. None: all


class Group(NamedTuple):
    """Arrays that overlap. Their static inputs overlap in the same way, and are aligned as they are."""

    records: list[Record]
    first: int  # of the arrays
    static_address: int
    extent: Extent
    memory: DeviceMemory


def _any_within(addresses: Collection[int], region: Region) -> bool:
    return any(region[0] <= address < region[1] for address in addresses)


class StaticInputs:
    """Owns the static inputs. The graph's resources get the memory of those that are needed."""

    def __init__(
        self, watch: Watch, input_plan: InputPlan, names: Collection[str], pieces: ArenaAllocator, stream: int
    ) -> None:
        self.snapshot, self.input_plan, self.pieces = watch.snapshot, input_plan, pieces
        analysis, record_of = InputAnalysis(watch), watch.snapshot.record_of
        self.named = set(analysis.named_arrays(names))
        wanted = {*self.named, *map(record_of, input_plan.moving)}
        moving = analysis.feedable([each for each in self.snapshot.arrays if each in wanted], self.named)
        self._held_addresses = analysis.held_addresses if moving else Regions()
        self.replaced = set(map(record_of, input_plan.replaced)) - self.named
        host_arrays = (
            {} if input_plan.in_place_paths is None else analysis.host_arrays(input_plan.in_place_paths)
        )
        if input_plan.in_place_paths is not None and (
            refusal := analysis.refusal_for_large_ones(host_arrays)
        ):
            raise Refused(refusal)
        self.arrays: dict[Record, Any] = dict.fromkeys(moving)
        self.versions: dict[Record, object] = {}
        self._all_groups = [
            self._add_group([moving[index] for index in group], pieces, stream)
            for group in overlapping([each.span() for each in moving])
        ]
        self.host = HostInputs(host_arrays, pieces)
        self.substitution = Substitution(analysis, self.arrays | self.host.twins())
        self.groups: list[Group] = []  # those that are copied
        self.placeholders: list[DeviceMemory] = []  # for what marked functions return
        self._copied_by_graph: list[HostInput] = []
        self._addressed_by_graph: list[HostInput] = []

    def fill(self, stream: int) -> None:
        """Work that escapes the capture really runs, and has to find the arrays' contents."""
        self._copy(
            [(each.static_address, each.first, each.extent.span()) for each in self._all_groups], stream
        )

    def write_back(self, stream: int) -> None:
        """What escaped work has done to them, on whichever stream."""
        calls.call("cuCtxSynchronize")
        self._copy(
            [(each.first, each.static_address, each.extent.span()) for each in self._all_groups], stream
        )

    def _copy(self, copies: list[tuple[int, int, int]], stream: int) -> None:
        for copy in copies:
            copy_on_stream(*copy, stream)
        if copies:
            calls.call("cuStreamSynchronize", stream)

    def _add_group(self, records: list[Record], pieces: ArenaAllocator, stream: int) -> Group:
        spans = [each.span() for each in records]
        first, end = min(spans)[0], max(end for _, end in spans)
        origin = first - first % ALIGNMENT
        memory = pieces.take(end - origin + -(end - origin) % ALIGNMENT)
        bases: dict[object, Any] = {}
        for record in records:
            library, array = record.rule.library, record.value
            assert library is not None and record.array is not None
            if library not in bases:
                bases[library] = library.bytes_over(memory, array, stream)
            twin = library.viewer(array, record.array.address - origin)(bases[library])
            self.arrays[record], self.versions[record] = share_attributes(record, twin), library.version(twin)
        extent = extent_of([each.array for each in records if each.array])
        return Group(records, first, memory.address + first - origin, extent, memory)

    def is_certain(self) -> bool:
        """Whether some device array will be fed, whatever the graph turns out to use."""
        return not self.replaced.issuperset(self.arrays)

    def copied_records(self) -> set[Record]:
        return {record for group in self.groups for record in group.records}

    def uncompared(self) -> list[Record]:
        """The host arrays whose contents have had no bearing on the capture."""
        return [each.record for each in self.host.sealed if not each.was_read]

    def paths_read(self) -> set[str]:
        return {each.record.path for each in self.host.sealed if each.was_read}

    def paths_to_use_in_place(self, has_failed: bool) -> set[str]:
        """The paths of the host arrays that the next capture must use in place."""
        return {
            each.record.path
            for each in self.host.sealed
            if (each.was_read and each.is_large)
            or each in self._addressed_by_graph
            or (has_failed and buffer_id(each.source))
        }

    def settle(self, contents: Contents, resources: GraphResources) -> None:
        """After the capture. Raises Refused if the static inputs have made the graph wrong or too slow."""
        self._settle_host_arrays(contents)
        for group in self._all_groups:
            if not self.replaced.issuperset(group.records) or contents.may_use(*group.memory.span()):
                self.groups.append(group)
        originals = Regions(map(Record.span, self.arrays))
        if self.arrays and any(address in originals for address in contents.addresses):
            detail = "it also reaches an array that moves by its bare address"
            raise Refused(Refusal(Kind.MISPLACED, detail, remedy="Use the array itself"))
        cost = sum(each.extent.size() for each in self.groups if self.replaced.issuperset(each.records))
        if self.input_plan.allowance is not None and cost > self.input_plan.allowance:
            raise Refused(TOO_COSTLY)
        staged = (memory for each in self.host.sealed for _, memory in each.staged)
        for memory in (*(group.memory for group in self.groups), *staged, *self.placeholders):
            self._keep(memory, resources)
        resources.kept += [each.pages for each in self._copied_by_graph]
        resources.temporaries = Regions(
            [*resources.temporaries, *(each.span() for each in self._copied_by_graph)]
        )

    def _settle_host_arrays(self, contents: Contents) -> None:
        for each in self.host.sealed:
            path = each.record.path
            if each.was_read and each.is_large:
                raise Refused(refusal_for_size(path, each.size))
            # Even if it ends as it began, it may have held something else when it was copied.
            if each.was_written and (
                each.staged or _any_within(contents.copied, each.span()) or each.was_changed()
            ):
                detail = f"it changes `{path}`, which a replay would not"
                raise Refused(Refusal(Kind.UNSTORABLE, detail, remedy="Fill it outside the function"))
            # Only pinned memory can be a kernel's argument, and stale words lie about in structs.
            words = contents.possible_addresses if buffer_id(each.source) else contents.addresses
            if _any_within(words - contents.only_copied_from, each.span()):
                self._addressed_by_graph.append(each)
            elif _any_within(contents.only_copied_from, each.span()):
                self._copied_by_graph.append(each)
        if self._addressed_by_graph:
            raise Refused(Refusal(Kind.MISPLACED, "its graph has the address of a host array"))

    def _keep(self, memory: DeviceMemory, resources: GraphResources) -> int:
        resources.kept.append(memory.owner)
        resources.arena_regions.append(memory.span())
        return memory.address

    def take(self, size: int, resources: GraphResources) -> int:
        return self._keep(self.pieces.take(size), resources)

    def take_table(self, resources: GraphResources) -> int:
        """For the copy nodes. It is not worth a block of the usual size."""
        return self._keep(self.pieces.take(TABLE_SIZE, smallest_block=0), resources)

    def plan(self, steps: Steps, operands: Operands, contents: Contents, resources: GraphResources) -> None:
        for group in self.groups:
            members = [
                (operands.position_of(each), each.rule.reader, each.array.address - group.first)
                for each in group.records
                if each.rule.reader and each.array
            ]
            shadow = self.take(group.extent.size(), resources)
            steps.inputs.append(InputStep(members, group.static_address, shadow, group.extent))
        for sealed in self.host.sealed:
            copies = [(offset, memory.address, memory.size) for offset, memory in sealed.staged]
            if sealed in self._copied_by_graph:
                copies.append((-sealed.below, sealed.first, sealed.size))
                steps.waits = True  # so that the graph has read these pages before the next call fills them
            describe = sealed.record.host_contents().describe
            steps.uploads += [
                UploadStep(operands.position_of(sealed.record), describe, *each) for each in copies
            ]
        if self.groups or len(resources.graphs) > 1:
            in_place = [each for each in self.snapshot.arrays if each.words and each not in self.arrays]
            bare = [*((address, address + 1) for address in contents.addresses), *self._held_addresses]
            steps.fixed_memory = Regions([*map(Record.span, in_place), *resources.temporaries, *bare])
