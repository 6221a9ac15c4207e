"""One capture of one call, from staging its inputs to the entry that can replay it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._containers import substitute
from cuda_graphkit.cache._contents import Contents
from cuda_graphkit.cache._effects import READS_REPLACED_ARRAY, moved_arrays
from cuda_graphkit.cache._entry import Entry, Lane, Slot
from cuda_graphkit.cache._holdings import Holdings, Remains
from cuda_graphkit.cache._invoke import invoke
from cuda_graphkit.cache._lanes import side_stream
from cuda_graphkit.cache._located import Located, arrays_in, locate, look_inside
from cuda_graphkit.cache._recording import record
from cuda_graphkit.cache._results import ResultRecipe, check_result
from cuda_graphkit.cache._words import Role, Signature
from cuda_graphkit.errors import CaptureError, CudaError
from cuda_graphkit.graph import Graph
from cuda_graphkit.graph._kernel_bytes import aligned_words
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.base import HOST, Uncacheable


class Capture:
    """The caller holds the capture lock and the lane from construction to the first launch."""

    graph: Graph
    contents: Contents

    def __init__(
        self, call: Call, slot: Slot, signature: Signature, lane: Lane, kept: Sequence[object]
    ) -> None:
        self.call, self.slot, self.lane = call, slot, lane
        self.before = self.after = signature
        self.inputs = arrays_in(signature)
        self.hidden, resources = look_inside(signature)
        self.staged = arrays_in(signature, Role.ARRAY_STAGED)
        self.stand_ins: list[Located] = []
        self.result: Any = None
        self.raised: Exception | None = None
        self.entry = Entry()
        self.entry.lane, self.entry.holdings = lane, Holdings(lane)
        self.remains: Remains = self.entry.holdings.remains
        self.remains.kept += [*kept, *resources, *(each.array for each in self.hidden)]

    def run(self, guard: bool, previous: Remains | None) -> None:
        launch_stream = self.lane.stream
        named = {stream_handle(stream) for _, _, stream in self.before.find(Role.NAMED_STREAM)}
        with calls.relaxed_capture_mode():
            side = side_stream(self.lane, self.before.context)
            is_named = self.call.stream is not None or launch_stream in named
            stream = launch_stream if launch_stream and is_named else side
            args, kwargs = self._stage()
            arrays = [each.array for each in self.inputs + self.hidden + self.stand_ins]
            for library in interop.libraries():
                if scope := library.scope(stream, arrays, previous.scopes.get(library) if previous else None):
                    self.remains.scopes[library] = scope

        # A library may set up device state as the capture begins, and earlier replays may still read it.
        if stream != launch_stream:
            calls.order_streams(launch_stream, stream)
        scopes = list(self.remains.scopes.values())
        guarded = named | {launch_stream} if guard else None
        self.graph, self.result, self.raised = record(
            lambda: invoke(self.call, args, kwargs, switch_stream=False), stream, scopes, guarded
        )
        self.remains.graph = self.graph
        if stream != launch_stream:
            calls.order_streams(stream, launch_stream)

        self.contents = Contents(self.graph)
        self.remains.regions = [region for scope in scopes for region in scope.regions()]
        self.remains.regions += self.contents.allocations + [
            (each.first, each.end) for each in self.stand_ins
        ]
        self.entry.size = sum(end - first for first, end in self.remains.regions)

    def _stage(self) -> tuple[Any, Any]:
        call = self.call
        if not self.staged:
            return call.args, call.kwargs
        for located in self.staged:
            assert located.library is not None  # only adapters' arrays are staged
            self.stand_ins.append(locate(located.library.copier(located.array, self.lane.stream)()))
        self.remains.kept += self.stand_ins
        pairs = list(zip(self.staged, self.stand_ins, strict=True))
        self.entry.staged = tuple(
            (outer.position, inner.first, inner.end - inner.first) for outer, inner in pairs
        )
        self.entry.staged_key = call.read(self.slot, staged_only=True).key()
        self.entry.other_arrays = tuple((each.first, each.end) for each in self.inputs + self.hidden)
        swaps = {id(outer.array): inner.array for outer, inner in pairs}
        positions, names = self.slot.staged_positions, self.slot.staged_names or ()
        return (
            [
                substitute(arg, swaps) if positions >> index & 1 else arg
                for index, arg in enumerate(call.args)
            ],
            {name: substitute(arg, swaps) if name in names else arg for name, arg in call.kwargs.items()},
        )

    def undo(self) -> None:
        for scope in self.remains.scopes.values():
            scope.undo()

    def check_runnable(self, declared: Sequence[object]) -> None:
        """Raise if even one launch would differ from an eager run."""
        names = [kernel.name for kernel in self.contents.kernels]
        for scope in self.remains.scopes.values():
            if objection := scope.objection(names):
                raise CaptureError(objection)
        for address in self.contents.host_addresses():
            owners = [each.array for each in self.inputs + self.hidden if each.first <= address < each.end]
            if not owners and not declared and address not in aligned_words(self.before.key()):
                raise CaptureError(
                    "it copies to or from host memory that may not outlive the call. "
                    "Pass the host buffer as an argument, or name it in keep_alive"
                )
            self.remains.kept += owners

    def check_repeatable(self, parameters: Sequence[str]) -> None:
        """Raise Uncacheable if a second launch would differ from a second eager run."""
        self.after = self.call.read(self.slot)
        moved = moved_arrays(self.before, self.after, parameters)
        remaining = {(each.first, each.end) for each in look_inside(self.after)[0]}
        dropped = moved + [each for each in self.hidden if (each.first, each.end) not in remaining]
        vouched = {id(array) for scope in self.remains.scopes.values() for array in scope.replaced()}
        on_device = [each for each in dropped if each.device != HOST]
        if self.contents.mentions(on_device, in_opaque_arguments=False) or self.contents.mentions(
            [each for each in on_device if id(each.array) not in vouched], in_opaque_arguments=True
        ):
            raise Uncacheable(READS_REPLACED_ARRAY)
        if moved and all(id(each.array) in vouched for each in moved):
            self.entry.rebound_offsets = tuple(each.offset for each in moved)

    def plan_result(self, borrow: bool) -> None:
        values = self.after.values()
        positions = {id(value): position for position, value in enumerate(values)}
        positions |= {
            id(inner.array): outer.position for outer, inner in zip(self.staged, self.stand_ins, strict=True)
        }
        # An input that the function has just replaced is a temporary, which the next replay refills.
        for located in arrays_in(self.after):
            if located.overlaps(self.remains.regions):
                positions.pop(id(located.array), None)
        check_result(self.result, [*values, *(each.array for each in self.stand_ins)])
        recipe = ResultRecipe(
            self.result, positions, self.remains.regions, self.inputs + self.hidden, self.lane.stream, borrow
        )
        self.entry.build_result, self.entry.result_uses_inputs = recipe.build, recipe.uses_inputs
        self.remains.signature, self.remains.results = self.after.key(), recipe.arrays
        self.remains.parameters = self.slot.history.convention.positional
        self.remains.staged_addresses = [each.first for each in self.stand_ins]
        self.entry.constant_result = None if recipe.build else self.result
        self.entry.switches_stream = self._needs_switch(recipe.libraries)
        for scope in self.remains.scopes.values():
            if writes := scope.writes():
                self.entry.on_written = writes[0]
                self.entry.written = tuple(positions[id(each)] for each in writes[1] if id(each) in positions)

    def _needs_switch(self, libraries: set[interop.Library]) -> bool:
        """Whether a replay's copies must be told the stream, because it may not be their library's own."""
        followed = (
            set() if self.call.stream is not None else {each.library for each in self.inputs + self.staged}
        )
        return any(library.has_current_stream for library in libraries - followed)

    def make_executable(self, donor: Remains | None) -> bool:
        """Return True if the donor's executable could be updated, and False after instantiating."""
        with calls.relaxed_capture_mode():
            if donor is not None and donor.executable is not None and not self.contents.allocations:
                with suppress(CudaError):
                    donor.set_fence()
                    donor.executable.update(self.graph)
                    self.remains.executable, donor.executable = donor.executable, None
                    return True
            self.remains.executable = self.graph.instantiate(auto_free=bool(self.contents.allocations))
            return False

    def launch_once(self) -> Any:
        """Run a graph that will not be kept, and hand its own arrays to the caller."""
        self.after, entry = self.before, self.entry
        entry.build_result, entry.written, entry.constant_result = None, None, self.result
        return self.launch()

    def launch(self) -> Any:
        entry = self.entry
        entry.executable, entry.libraries, entry.device = (
            self.remains.executable,
            self.before.libraries,
            self.before.device,
        )
        hooks = {library: scope.prepare_first_launch() for library, scope in self.remains.scopes.items()}
        # Positions refer to the later signature, which has the earlier one's staged arrays.
        result = entry.launch_first(self.after)
        for library, hook in hooks.items():
            if hook is not None:
                entry.before_launch = hook
                entry.switches_stream |= self._needs_switch({library})
        return result
