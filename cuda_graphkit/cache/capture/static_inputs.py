"""Gives a capture fixed buffers, its *static inputs*, in place of the arrays that move between calls.

A graph has its addresses built in. So the function is captured on static inputs, and each replay copies the
caller's arrays into them, and copies back what the graph has changed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.capture.host_inputs import HostInputs
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis, extent_of, overlapping
from cuda_graphkit.cache.capture.substitution import Substitution, share_attributes
from cuda_graphkit.cache.memory.arena import ArenaAllocator
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.copy_kernel import TABLE_SIZE
from cuda_graphkit.cache.replay.steps import ALIGNMENT, Extent, InputStep, Operands, Steps
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import DeviceMemory

TOO_COSTLY = Refusal(Kind.TOO_COSTLY, "the state that it replaces is too large to be copied on every call")
USES_BARE_ADDRESS = Refusal(
    Kind.MISPLACED, "it also reaches an array that moves by its bare address", remedy="Use the array itself"
)


@dataclass(frozen=True)
class InputPlan:
    """The arrays to copy into static inputs. The capture skips any that are unsafe to copy."""

    moving: Sequence[Any] = ()
    # The moving arrays that the call drops from its state. They are copied only if the graph uses them.
    replaced: Sequence[Any] = ()
    allowance: int | None = None  # the most bytes to copy for the replaced arrays
    in_place_paths: Collection[str] | None = None  # the host arrays to use in place. None means all
    named: Collection[str] = ()  # the parameters in ``copy_inputs``
    is_filled: bool = False  # fill the static inputs first, since work that escapes the capture really runs


class Group(NamedTuple):
    """Arrays that overlap, and the buffer in which their static inputs overlap in the same way."""

    records: list[Record]
    address: int  # of the arrays' first byte
    static_address: int  # of that byte in `memory`, with the same alignment
    extent: Extent
    memory: DeviceMemory


def _copy_and_wait(copies: Iterable[tuple[int, int, int]], stream: int) -> None:
    for destination, source, size in copies:
        copy_on_stream(destination, source, size, stream)
    calls.call("cuStreamSynchronize", stream)


class StaticInputs:
    """One capture's static inputs, on the device and on the host.

    Call `settle` after the capture, and then `plan` for the steps of a replay.
    """

    def __init__(self, tracer: Tracer, input_plan: InputPlan, pieces: ArenaAllocator, stream: int) -> None:
        self.snapshot, self.pieces, self._allowance = tracer.snapshot, pieces, input_plan.allowance
        analysis, record_of = InputAnalysis(tracer), tracer.snapshot.record_of
        named = set(analysis.named_arrays(input_plan.named))
        wanted = {*named, *map(record_of, input_plan.moving)}
        moving = analysis.copyable([each for each in self.snapshot.arrays if each in wanted], named)
        self._held_addresses = analysis.held_addresses if moving else Regions()
        self.replaced = set(map(record_of, input_plan.replaced)) - named

        host_arrays = {}
        if input_plan.in_place_paths is not None:
            host_arrays = analysis.host_arrays(input_plan.in_place_paths)
            if refusal := analysis.refusal_for_large_host_arrays(host_arrays):
                raise Refused(refusal)
        self.host = HostInputs(host_arrays, pieces)

        self.arrays: dict[Record, Any] = dict.fromkeys(moving)  # the static input of each device array
        self.versions: dict[Record, object] = {}  # of the static inputs, before the capture
        self._groups = [
            self._make_group([moving[index] for index in group], stream)
            for group in overlapping([each.span() for each in moving])
        ]
        self._copied_groups: list[Group] = []
        self.placeholders: list[DeviceMemory] = []  # the buffers for what marked functions return
        on_host = {each.record: each.array for each in self.host.inputs}
        self.substitution = Substitution(analysis, self.arrays | on_host)
        self.is_filled = input_plan.is_filled
        if self.is_filled and self._groups:
            _copy_and_wait(
                ((each.static_address, each.address, each.extent.span()) for each in self._groups), stream
            )

    def _make_group(self, records: list[Record], stream: int) -> Group:
        spans = [each.span() for each in records]
        first, end = min(spans)[0], max(end for _, end in spans)
        origin = first - first % ALIGNMENT
        memory = self.pieces.take(end - origin + -(end - origin) % ALIGNMENT)
        bases: dict[object, Any] = {}
        for record in records:
            library, array = record.rule.library, record.value
            assert library is not None and record.array is not None
            if library not in bases:
                bases[library] = library.bytes_over(memory, array, stream)
            static = library.viewer(array, record.array.address - origin)(bases[library])
            self.arrays[record] = share_attributes(record, static)
            self.versions[record] = library.version(static)
        extent = extent_of([each.array for each in records if each.array])
        return Group(records, first, memory.address + first - origin, extent, memory)

    def write_back(self, stream: int) -> None:
        """Copy the static inputs to the arrays, once work that escaped to any stream has finished."""
        calls.call("cuCtxSynchronize")
        copies = ((each.address, each.static_address, each.extent.span()) for each in self._groups)
        _copy_and_wait(copies, stream)

    def will_copy(self) -> bool:
        """Return whether a replay will copy some device array, whatever the graph turns out to use."""
        return not self.replaced.issuperset(self.arrays)

    def copied_records(self) -> set[Record]:
        """Return the device arrays that a replay copies, as `settle` has decided."""
        return {record for group in self._copied_groups for record in group.records}

    def settle(self, contents: Contents, resources: GraphResources) -> None:
        """Give `resources` the buffers that the captured graph needs.

        Raises Refused if the static inputs have made the graph wrong or too slow.
        """
        self.host.validate(contents)
        originals = Regions(map(Record.span, self.arrays))
        if self.arrays and any(address in originals for address in contents.addresses):
            raise Refused(USES_BARE_ADDRESS)
        cost = 0
        for group in self._groups:
            is_replaced = self.replaced.issuperset(group.records)
            if not is_replaced or contents.may_use(*group.memory.span()):
                self._copied_groups.append(group)
                cost += group.extent.size() if is_replaced else 0
        if self._allowance is not None and cost > self._allowance:
            raise Refused(TOO_COSTLY)
        buffers = [group.memory for group in self._copied_groups]
        for memory in (*buffers, *self.host.staging_buffers(), *self.placeholders):
            self.keep(memory, resources)
        self.host.keep_sources(resources)

    def keep(self, memory: DeviceMemory, resources: GraphResources) -> int:
        """Make `memory` part of the graph's own, and return its address."""
        resources.kept.append(memory.owner)
        resources.arena_regions.append(memory.span())
        return memory.address

    def take(self, size: int, resources: GraphResources) -> int:
        """Return the address of `size` more bytes, which last as long as `resources`."""
        return self.keep(self.pieces.take(size), resources)

    def take_table(self, resources: GraphResources) -> int:
        """Return the address of a table for the copy nodes. It is too small to justify a 1 MiB block."""
        return self.keep(self.pieces.take(TABLE_SIZE, smallest_block=0), resources)

    def plan(self, steps: Steps, operands: Operands, contents: Contents, resources: GraphResources) -> None:
        """Add the copies that a replay makes, and the memory that the copied arrays must not overlap."""
        for group in self._copied_groups:
            members = [
                (operands.position_of(each), each.rule.reader, each.array.address - group.address)
                for each in group.records
                if each.rule.reader and each.array
            ]
            shadow = self.take(group.extent.size(), resources)
            steps.inputs.append(InputStep(members, group.static_address, shadow, group.extent))
        self.host.add_steps(steps, operands)
        if self._copied_groups or len(resources.graphs) > 1:
            in_place = [each for each in self.snapshot.arrays if each.words and each not in self.arrays]
            bare = [*((address, address + 1) for address in contents.addresses), *self._held_addresses]
            steps.fixed_memory = Regions([*map(Record.span, in_place), *resources.temporaries, *bare])
