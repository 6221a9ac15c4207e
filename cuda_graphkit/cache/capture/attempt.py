"""One capture of one call, up to its first launch."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable, Mapping, Set
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.capture import failures, findings
from cuda_graphkit.cache.capture.breaks import listen
from cuda_graphkit.cache.capture.ownership import Ownership
from cuda_graphkit.cache.capture.planning import Plan
from cuda_graphkit.cache.capture.probe import ExtensionCheck, keep_host_arrays
from cuda_graphkit.cache.capture.recording import Recording
from cuda_graphkit.cache.capture.segments import Segmenter
from cuda_graphkit.cache.capture.static_inputs import InputPlan, StaticInputs
from cuda_graphkit.cache.capture.streams import USES_AN_UNCAPTURED_STREAM, Streams
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.effects import Effects, refusal_for_settings, undo_call
from cuda_graphkit.cache.checks.guards import place_of
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.reach import Reach
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.features.autograd.capture import TapeCapture
from cuda_graphkit.cache.features.autograd.saved_activations import SavedActivations
from cuda_graphkit.cache.features.overlap.rewrite import OverlapPass
from cuda_graphkit.cache.memory.arena import ArenaAllocator
from cuda_graphkit.cache.memory.pools import Pool, shared_pool
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources, ResourceOwner
from cuda_graphkit.cache.memory.streams import SideStream
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.cache.replay._copies import add_idle_node
from cuda_graphkit.cache.replay._program import NotLaunched, Program
from cuda_graphkit.cache.replay._stream_lock import lock_for
from cuda_graphkit.cache.replay.itinerary import Itinerary
from cuda_graphkit.cache.replay.steps import Steps
from cuda_graphkit.cache.table._states import Variant
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import CaptureRequest, Uncacheable
from cuda_graphkit.interop.duties import Library

NOTHING_ENQUEUED = Refusal(
    Kind.CAPTURE_FAILED,
    "it enqueued nothing on the captured stream",
    remedy="Pass the stream that it uses as stream=",
)
ALLOCATES_ACROSS_BREAKS = Refusal(
    Kind.BREAK, "it has marked functions and stream-ordered allocations", remedy="Allocate from the device"
)


class Attempt:
    """Owns the capture's snapshot and, until a program takes it over, its resources.

    Throughout, the caller holds the capture lock, defers interrupts, and pauses the collector, since a
    finaliser that frees device memory would invalidate the capture. It holds `lock` from `record` on.
    Until a launch has succeeded, `undo` can put the host back as it was.
    """

    plan: Plan
    resources: GraphResources
    streams: Streams
    static_inputs: StaticInputs | None = None
    tape_capture: TapeCapture | None = None
    overlap_pass: OverlapPass | None = None
    is_pure = is_probe = False  # as in Steps and probe.py
    launchers: Set[str] = frozenset()
    extension_refusal: Refusal | None = None
    segmenter: Segmenter
    cache_backward: Callable[..., Callable[..., Any]]  # of its backward pass, on a stream
    give_up: Callable[[Refusal | None], None]  # after an error in one of its replays

    def __init__(
        self, call: Call, options: Options, ignored: Ignored, reach: Reach, input_plan: InputPlan
    ) -> None:
        self.call, self.options, self.input_plan = call, options, input_plan
        watch = self.watch = Watch(call, ignored, options.check == "graph", reach)
        watch.read_surroundings()
        self.breaks = watch.walk.reach.breaks = reach.breaks
        self._unseen = watch.tracer.unseen
        hindrances = [
            *watch.refusals,
            *watch.surrounding_objections(),
            *self._unseen(list, findings.objections_to_inputs(watch)),
        ]
        if hindrances:
            raise Refused(hindrances[0])
        self.place = place_of(watch)
        self.lock = lock_for(self.place.context, self.place.stream)
        if self.lock.side_stream is None:
            with calls.relaxed_capture_mode():
                self.lock.side_stream = SideStream(self.place.context)
        self.effects: Effects | None = None
        self.has_run = self.has_launched = False
        self.result: Any = None
        self.raised: Exception | None = None

    def pool_of(self, owner: Hashable) -> Pool:
        """The one that `owner`'s graphs on this call's stream share."""
        return shared_pool((self.lock, owner))

    def record(
        self, interrupts: InterruptsDeferred, pool: Pool, reserves: Mapping[Library, int], is_first: bool
    ) -> None:
        """Raises unless the graph can run at least once.

        `is_first`: nothing shows yet which stream the function uses.
        """
        assert self.lock.side_stream is not None
        self.resources, self._pieces = GraphResources(self.lock.side_stream, pool), ArenaAllocator(pool.arena)
        self.holder = ResourceOwner(self.resources)
        resources, watch, launch_stream = self.resources, self.watch, self.place.stream
        streams = self.streams = Streams(
            watch, launch_stream, resources.side_stream.handle, self.options.guard
        )
        stream = streams.captured
        if self.overlap_pass is not None:
            self.overlap_pass.prepare(watch, resources, stream)
        with calls.relaxed_capture_mode():
            pool.save_pending_activations()
            static_inputs = self.static_inputs = self._unseen(
                StaticInputs,
                watch,
                self.input_plan,
                () if self.is_probe else self.options.copy_inputs,
                self._pieces,
                launch_stream,
            )
            self._fills_static_inputs = is_first
            if is_first:
                static_inputs.fill(launch_stream)
            if (taped := watch.walk.reach.taped) is not None and not self.is_probe:
                self._begin_tape(taped, static_inputs, stream)
            generators = [each.value for each in watch.snapshot.probes.values()]
            facts = watch.snapshot.names, watch.walk.reach.has_drawn, generators, self.options.guard is True
            for library in interop.libraries():
                request = CaptureRequest(stream, watch.involves(library), *facts)
                if scope := library.scope(request, pool.latest_scope(library)):
                    resources.scopes[library] = scope
        pool.members.add(resources)
        # A graph that is launched only once is better off updating its predecessor's executable.
        has_copy_nodes = (static_inputs.is_certain() or self.breaks) and self.options.check == "arguments"
        self._copy_kernel = copy_kernel.copy_kernels(self.place.context)[0] if has_copy_nodes else 0
        recording = Recording(streams, resources, partial(self._begin_segment, dict(reserves)))
        self.segmenter = Segmenter(watch, self.breaks, static_inputs, (stream, launch_stream))
        self.segmenter.cut = partial(self._cut, recording)
        self._restore_host = keep_host_arrays(watch) if self.is_probe else None
        run_eagerly = partial(self._go_on_eagerly, recording) if self.is_probe else None
        check = watch.extension_listener = ExtensionCheck(recording, self.launchers, run_eagerly)
        try:
            self.result, self.raised = recording.run(partial(self._run, interrupts, static_inputs, stream))
        finally:
            del self.segmenter.cut
            watch.extension_listener = watch.on_stream = None
            pool.note_growth(resources)
        self.launchers, self.extension_refusal = check.launchers, check.refusal
        if self.has_launched:
            return
        caught = (
            self.segmenter.refusal or check.failure or failures.refusal_for_caught(watch.tracer, self.raised)
        )
        if caught:
            raise Refused(caught)
        if self.is_probe:
            if streams.has_uncaptured():
                self.extension_refusal = USES_AN_UNCAPTURED_STREAM
                self._launch_probe()
            return
        ordering = self._unseen(streams.ordering, self.segmenter.operands)
        self._unseen(self._inspect, static_inputs, Steps(ordering=ordering, is_pure=self.is_pure))

    def _begin_tape(self, library: Library, static_inputs: StaticInputs, stream: int) -> None:
        # A node runs on the stream that it was made on, so that is where the backward pass is captured too.
        cached = partial(self.cache_backward, stream if stream == self.place.stream else None)
        activations = SavedActivations(self.lock, self.holder, library, self.place.context)
        with interop.on_stream(stream):
            self.tape_capture = self._unseen(
                TapeCapture, self.watch, static_inputs, activations, cached, self.give_up
            )

    def _begin_segment(self, reserves: dict[Library, int]) -> None:
        for library in reserves.keys() & self.resources.scopes.keys():
            self.resources.scopes[library].reserve(reserves.pop(library))
        self._add_copy_node(self.streams.captured)

    def _cut(self, recording: Recording) -> None:
        self._add_copy_node(recording.stream)
        recording.cut()

    def _go_on_eagerly(self, recording: Recording) -> None:
        recording.stop()
        self.streams.external.mend_events(self.streams.launch)
        self.streams.leave()
        self._launch_probe()
        self.streams.enter()

    def _launch_probe(self) -> None:
        self.resources.instantiate(auto_free=False)
        scopes = self.resources.scopes.values()
        preparations = [each for scope in scopes for each in scope.preparation().values()]
        Program(self.lock, self.holder, Steps(switches_stream=True, before_launch=preparations)).launch(())
        self.has_launched = True

    def _add_copy_node(self, stream: int) -> None:
        if self._copy_kernel:
            with suppress(CudaError):  # the function has broken the capture, whose end will say so
                add_idle_node(stream, self._copy_kernel)

    def _run(self, interrupts: InterruptsDeferred, static_inputs: StaticInputs, stream: int) -> Any:
        call, substitution = self.call, static_inputs.substitution
        with ExitStack() as stack:
            stack.callback(self._unseen, substitution.take_away)
            self._unseen(substitution.put_in_place)
            args = tuple(map(substitution.instead_of, call.args))
            kwargs = {name: substitution.instead_of(value) for name, value in call.kwargs.items()}
            static_inputs.host.track(stack, self.watch.libraries, self.watch.snapshot.names)
            if self.tape_capture is not None:
                self._unseen(self.tape_capture.record, stack)
            hear = self.segmenter.hear
            if self.overlap_pass is not None:
                hear = self.overlap_pass.record(stack, self.watch, hear)
            listen(self.watch, hear)
            self.has_run = True
            result = interrupts.allow(self.watch.run, call.function, args, call.with_stream(kwargs))
        self._add_copy_node(stream)
        return result

    def _inspect(self, static_inputs: StaticInputs, steps: Steps) -> None:
        resources = self.resources
        self._segments = [Contents(each, copy_kernel.NAME) for each in resources.graphs[:-1]]
        contents = self.contents = Contents(resources.graphs[-1], copy_kernel.NAME, self._segments)
        self._segments.append(
            Contents(resources.graphs[-1], copy_kernel.NAME) if self._segments else contents
        )
        if contents.allocations and self.breaks:
            raise Refused(ALLOCATES_ACROSS_BREAKS)
        pooled = [region for scope in resources.scopes.values() for region in scope.regions()]
        resources.temporaries = Regions([*contents.allocations, *pooled])
        static_inputs.settle(contents, resources)
        resources.temporaries = Regions([*resources.temporaries, *resources.arena_regions])
        ownership = Ownership(self.watch, contents, resources, self.options.keep_alive)
        try:
            ownership.secure(steps)
        except Uncacheable as objection:
            raise Refused(Refusal.of(Kind.CAPTURE_FAILED, objection)) from None
        self.streams.refuse_if_spare_is_kept(self.result, self._effects().changes)
        self.plan = Plan(
            self.watch,
            self._effects(),
            self.options,
            self.place,
            resources,
            ownership,
            static_inputs,
            steps,
            self.segmenter,
        )
        used = (region for region in pooled if region in resources.growth or contents.may_use(*region))
        resources.footprint = Regions([*contents.allocations, *used, *resources.arena_regions])

    def _effects(self) -> Effects:
        if self.effects is None:
            self.effects = self._unseen(Effects, self.watch)
        return self.effects

    def refusal_to_keep(self, most_bytes: int) -> Refusal | None:
        """Why the graph cannot serve later calls. If it can, the plan is complete."""
        if self.raised is not None:
            return Refusal(Kind.RAISED, f"the last capture ended with {type(self.raised).__name__}")
        if not self.contents.params:
            return NOTHING_ENQUEUED
        if self.streams.has_uncaptured():
            return USES_AN_UNCAPTURED_STREAM
        if self.extension_refusal is not None:
            return self.extension_refusal
        if (size := self.resources.footprint.size()) > most_bytes:
            detail = f"its temporaries take {size} bytes, over max_bytes ({most_bytes})"
            return Refusal(Kind.TOO_LARGE, detail, remedy="Raise max_bytes")
        refusals = findings.all_refusals(self.watch, self._effects())
        refusals += filter(None, [refusal_for_settings(self.watch)])
        # What the warm-up took for a read to the host has not failed the capture.
        if stopping := [
            each for each in refusals if self.options.is_stopped_by(each) and each.kind is not Kind.HOST_READ
        ]:
            return stopping[0]
        try:
            if self.breaks:
                self._unseen(self.segmenter.check, self._effects())
            self._unseen(self.plan.complete, self.result, not refusals, self.tape_capture)
        except Refused as refused:
            return refused.refusal
        return None

    def is_better_rerun(self) -> bool:
        """Whether an eager run is surer to be right than one launch of a graph that is not kept."""
        if self.runs_users_code():  # its results lead back to proxies, or its marked functions have not run
            return True
        may_be_the_captures_doing = self.raised is not None and (
            not failures.is_raised_by_user(self.raised) or self.watch.asks_about_capture()
        )
        could_leak_static_inputs = self._has_static_inputs() and not self._has_run_on_static_inputs()
        return (may_be_the_captures_doing or could_leak_static_inputs) and self.can_be_undone()

    def _has_static_inputs(self) -> bool:
        return self.static_inputs is not None and self.static_inputs.substitution.is_needed()

    def _has_run_on_static_inputs(self) -> bool:
        """Work that went to another stream must not be done again."""
        has_escaped = not self.contents.params or self.streams.has_uncaptured()
        return self._has_static_inputs() and self._fills_static_inputs and has_escaped

    def can_be_undone(self) -> bool:
        if not self.has_run:
            return True
        return self._effects().can_be_undone() and all(
            each.kind is not Kind.IRREVERSIBLE for each in self.watch.refusals
        )

    def undo(self) -> None:
        if self.has_run and not self.has_launched:
            undo_call(self.watch, self._effects())
            if self._restore_host is not None:
                self._restore_host()
            self.has_run = False

    def make_executable(self, donor: GraphResources | None) -> bool:
        """Return True if the donor's executable could be updated, and False after instantiating."""
        is_plain = not (self.contents.allocations or self.contents.own_nodes)
        with calls.relaxed_capture_mode():
            if donor is not None and is_plain and self.resources.take_executable_of(donor):
                return True
            self.resources.instantiate(auto_free=bool(self.contents.allocations))
            return False

    def launch_once(self) -> Any:
        """Run a graph that will not be kept. The function's own effects and result stand."""
        self.make_executable(None)
        if self.static_inputs is not None and self._has_run_on_static_inputs():
            self.static_inputs.write_back(self.place.stream)
            with suppress(
                Refused
            ):  # a program puts the arrays themselves wherever the static inputs have got to
                self._unseen(self.plan.complete, self.result, False)
                return self.launch()[1]
        self.plan.prepare_launch()
        self._launch(Program(self.lock, self.holder, self.plan.steps.without_effects()))
        return self.result

    def launch(self) -> tuple[Variant, Any]:
        """The variant and the call's result, which its program makes as it will for later calls."""
        variant = self.variant()
        result = self._launch(variant.program)
        variant.is_bindable = self.plan.is_bindable(variant)
        return variant, result

    def runs_users_code(self) -> bool:
        """Such a program is first launched like any hit, once the capture has let go of its locks."""
        return self.tape_capture is not None or bool(self.breaks)

    def variant(self) -> Variant:
        """Takes back the capture's changes, which the variant's program will make again."""
        self.plan.prepare_launch()
        steps, stops = self.plan.steps, self.segmenter.stops
        segments = self.segmenter.split(steps, self._segments, self.resources) if stops else [steps]
        first, *later = (Program(self.lock, self.holder, each) for each in segments)
        variant = self.plan.variant(first)
        variant.itinerary = Itinerary(stops, later, self.resources.pool, self.give_up) if stops else None
        variant.is_bindable = self.plan.is_surely_bindable()
        self._unseen(self._effects().undo_changes)
        self.result = None
        return variant

    def has_survivors(self) -> bool:
        """Whether something still holds an array that lies where the pool's other graphs write.

        We have to let go of the call's arrays to find out, so nothing else can be asked afterwards.
        """
        pieces, scopes = self._pieces, self.resources.scopes.values()
        tape = self.tape_capture
        activations = tape.activations if tape is not None and tape.runs_user_code else None
        del tape
        self.result = self.raised = self.effects = self.static_inputs = self.tape_capture = None
        del self.plan, self.watch, self.segmenter, self.streams

        def are_any_left() -> bool:
            return any([bool(pieces.regions_in_use()), *(scope.has_survivors() for scope in scopes)])

        if has_survivors := are_any_left():
            gc.collect(0)  # all that the capture made is young, since the collector has been paused
            has_survivors = are_any_left()
        if activations is not None:
            activations.kept_by_user_code = [
                *pieces.regions_in_use(),
                *(each for scope in scopes for each in scope.regions_in_use()),
            ]
        return has_survivors

    def _launch(self, program: Program) -> Any:
        self.has_launched = True
        try:
            return program.launch_first(self.plan.operand_values())
        except NotLaunched:
            self.has_launched = False
            raise
