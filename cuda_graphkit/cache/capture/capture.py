"""One run of a call under stream capture, which can be undone until its graph is launched."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.capture import failures, findings
from cuda_graphkit.cache.capture.constants import Constants
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.recording import Recording
from cuda_graphkit.cache.capture.static_inputs import InputPlan, StaticInputs
from cuda_graphkit.cache.capture.streams import Streams
from cuda_graphkit.cache.guards.compiler import place_of
from cuda_graphkit.cache.memory.arena import ArenaAllocator
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.resources import GraphResources, ResourceOwner
from cuda_graphkit.cache.memory.streams import SideStream
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.cache.replay._copies import add_idle_node
from cuda_graphkit.cache.replay._program import NotLaunched, Program
from cuda_graphkit.cache.replay._stream_lock import StreamLock, lock_for
from cuda_graphkit.cache.replay.steps import Operands, Steps
from cuda_graphkit.cache.state._ambient import library_bit
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.trace.effects import Change, Effects, clear_memos_of_temporaries, undo_call
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.errors import CudaError
from cuda_graphkit.interop.base import ArrayInfo, CaptureRequest, DeviceMemory, Purpose, Region
from cuda_graphkit.interop.library import Library

MakeFeature = Callable[["Capture"], Feature]


def take_snapshot(call: Call, options: Options, ignored: Ignored, trace: Trace) -> tuple[Tracer, StreamLock]:
    """Snapshot the state that the warm-up reached, and find the call's stream lock. Raises Refused."""
    tracer = Tracer(call, ignored, options.check == "graph", trace)
    tracer.record_settings()
    inputs: list[Refusal] = tracer.without_modes(list, findings.refusals_for_inputs(tracer))
    if refusals := [*tracer.refusals, *tracer.refusals_for_context(), *inputs]:
        raise Refused(refusals[0])
    return tracer, lock_of(tracer)


def lock_of(tracer: Tracer) -> StreamLock:
    """Return the lock of the call's stream. The caller holds the capture lock."""
    place = place_of(tracer)
    lock = lock_for(place.context, place.stream)
    if lock.side_stream is None:
        with calls.relaxed_capture_mode():
            lock.side_stream = SideStream(place.context)
    return lock


class Capture:
    """One capture. It owns the snapshot, the static inputs and, until a program exists, the resources.

    Throughout, the caller holds the capture lock and the stream's `lock`, defers interrupts, and pauses the
    collector, since a finaliser that frees device memory would invalidate the capture. `reserves` has the
    size of the first block that each library is to allocate in the pool.
    """

    def __init__(
        self,
        tracer: Tracer,
        lock: StreamLock,
        options: Options,
        pool: Pool,
        input_plan: InputPlan,
        features: Sequence[MakeFeature],
        reserves: Mapping[Library, int],
        purpose: Purpose,
    ) -> None:
        assert lock.side_stream is not None
        self.purpose = purpose
        self.tracer, self.lock, self.options, self.place = tracer, lock, options, place_of(tracer)
        self.resources = GraphResources(lock.side_stream, pool)
        self.holder = ResourceOwner(self.resources)
        self.streams = Streams(tracer, self.place.stream, lock.side_stream.handle, options.guard)
        self.steps = Steps()
        self.result: Any = None
        self.raised: Exception | None = None
        self.has_run = self.has_launched = False
        # `has_survivors` calls these with the memory of the capture's arrays that are still referenced.
        self.survivor_listeners: list[Callable[[list[Region]], object]] = []
        self._arena, self._reserves = ArenaAllocator(pool.arena), dict(reserves)
        self._constants = Constants(tracer, options.keep_alive, self.place.context)
        self._effects: Effects | None = None
        self._failure: Refusal | None = None

        with calls.relaxed_capture_mode():
            pool.save_pending_activations()
            self.static_inputs = tracer.without_modes(
                StaticInputs, tracer, input_plan, self._arena, self.place.stream
            )
            self.operands = Operands(list(self.static_inputs.arrays))
            self.features = [make(self) for make in features]
            self._open_scopes(pool)
        pool.members.add(self.resources)
        # With check="graph", each graph updates its predecessor's executable, which copy nodes would prevent.
        has_copies = self.static_inputs.will_copy() or tracer.trace.has_marked_calls
        copies = has_copies and options.check == "arguments"
        self._copy_kernel = copy_kernel.copy_kernels(self.place.context)[0] if copies else 0
        self.recording = Recording(self.streams, self.resources, self._begin_segment)

    def _open_scopes(self, pool: Pool) -> None:
        tracer = self.tracer
        generators = [each.value for each in tracer.snapshot.consumed.values()]
        common = tracer.snapshot.names, tracer.trace.has_drawn, generators, self.options.guard is True
        has_breaks = bool(tracer.trace.breaks) or self.purpose is Purpose.RESUME
        for library in interop.libraries():
            request = CaptureRequest(
                self.streams.captured, tracer.involves(library), *common, has_breaks, self.purpose
            )
            if scope := library.scope(request, pool.latest_scope(library)):
                self.resources.scopes[library] = scope

    def run(self, interrupts: InterruptsDeferred) -> None:
        """Capture the function, and set `result` or `raised`. Raises Refused if the capture fails."""
        try:
            self.result, self.raised = self.recording.run(lambda: self._call_function(interrupts))
        finally:
            self.resources.pool.note_growth(self.resources)
        if self.has_launched:
            return
        if refusal := self._failure or failures.refusal_for_caught(
            self.tracer.hooks, self.tracer.trace, self.raised
        ):
            raise Refused(refusal)

    def _call_function(self, interrupts: InterruptsDeferred) -> Any:
        tracer, call, substitution = self.tracer, self.tracer.call, self.static_inputs.substitution
        if tracer.trace.writes and not tracer.is_disturbed:
            # The libraries' set-up may have run the user's callbacks, whose changes are not the call's.
            for change in filter(Change.can_be_stored, tracer.without_modes(Effects, tracer).changes):
                tracer.without_modes(change.undo)
        with ExitStack() as stack:
            stack.callback(tracer.without_modes, substitution.remove)
            tracer.without_modes(substitution.install)
            args = tuple(map(substitution.instead_of, call.args))
            kwargs = {name: substitution.instead_of(value) for name, value in call.kwargs.items()}
            self.static_inputs.host.track(stack)
            for feature in self.features:
                feature.during(stack)
            self.has_run = True
            result = interrupts.allow(tracer.run, call.function, args, call.with_stream(kwargs))
        tracer.without_modes(clear_memos_of_temporaries, tracer)
        self._add_copy_node()
        return result

    def fail(self, refusal: Refusal) -> NoReturn:
        """Fail the capture from inside the function, even if the function catches this exception."""
        self._failure = refusal
        raise Refused(refusal)

    def upload(self, source: ArrayInfo) -> DeviceMemory | None:
        """Return device memory that holds the span of a host array at each launch, if there can be any."""
        if (staging_buffer := self.static_inputs.host.stage(source)) is not None:
            return staging_buffer
        if self.purpose is Purpose.ENTRY and not self._constants.can_keep(source):
            return None
        self.static_inputs.keep(memory := self._constants.add(source), self.resources)
        return memory

    def cut(self) -> None:
        """End one segment and begin the next, from inside the function."""
        self._add_copy_node()
        self.recording.cut()

    def _begin_segment(self) -> None:
        for library in self._reserves.keys() & self.resources.scopes.keys():
            self.resources.scopes[library].reserve(self._reserves.pop(library))
        self._add_copy_node()

    def _add_copy_node(self) -> None:
        """Add a graph's first or last node, which a replay points at the arrays to copy in or out."""
        if self._copy_kernel:
            with suppress(CudaError):  # The function has broken the capture, whose end will say so.
                add_idle_node(self.streams.captured, self._copy_kernel)

    def effects(self) -> Effects:
        if self._effects is None:
            self._effects = self.tracer.without_modes(Effects, self.tracer)
        return self._effects

    def needs_replay(self) -> bool:
        return any(feature.needs_replay for feature in self.features)

    def can_be_undone(self) -> bool:
        if not self.has_run:
            return True
        is_irreversible = any(each.kind is Kind.IRREVERSIBLE for each in self.tracer.refusals)
        return not is_irreversible and self.effects().can_be_undone()

    def undo(self) -> None:
        if self.has_run and not self.has_launched:
            undo_call(self.tracer, self.effects())
            self.has_run = False

    def uses_stream_of(self, library: Library) -> None:
        """Record that a replay calls `library`, and so may have to make the launch stream current."""
        is_followed = self.tracer.call.stream is None and self.place.libraries & library_bit(library)
        self.steps.switches_stream |= library.has_current_stream and not is_followed

    def add_preparations(self) -> None:
        """Add the work that libraries need before each segment to `steps`, such as advancing a generator."""
        for library, scope in self.resources.scopes.items():
            for segment, prepare in scope.preparation().items():
                self.steps.before_segment.setdefault(segment, []).append(prepare)
                self.uses_stream_of(library)
        self.steps.before_launch = self.steps.before_segment.get(0, [])

    def operand_values(self) -> tuple[Any, ...]:
        return tuple(record.value for record in self.operands.records())

    def launch(self, program: Program) -> Any:
        self.has_launched = True
        try:
            return program.launch_first(self.operand_values())
        except NotLaunched:
            self.has_launched = False
            raise

    def launch_latest_segment(self) -> None:
        """Launch the segment that has just ended, in a capture that has no static inputs."""
        resources, stream = self.resources, self.streams.launch
        self.streams.leave()
        resources.executables.append(resources.graphs[-1].instantiate())
        with interop.on_stream(stream):
            for scope in resources.scopes.values():
                scope.before_launch()
        resources.executables[-1].launch(stream)

    def has_survivors(self) -> bool:
        """Return whether an array in the pool has outlived the capture. Other graphs would overwrite it.

        This drops our own references to the call's arrays, so the Capture cannot be used afterwards.
        """
        scopes = self.resources.scopes.values()
        self.result = self.raised = self._effects = None
        del self._constants
        del self.tracer, self.static_inputs, self.operands, self.features, self.streams, self.recording

        def are_any_left() -> bool:
            return any([bool(self._arena.regions_in_use()), *(scope.has_survivors() for scope in scopes)])

        if has_survivors := are_any_left():
            gc.collect(0)  # All that the capture made is young, since the collector has been paused.
            has_survivors = are_any_left()
        in_use = [
            *self._arena.regions_in_use(),
            *(each for scope in scopes for each in scope.regions_in_use()),
        ]
        for listener in self.survivor_listeners:
            listener(in_use)
        return has_survivors
