"""Records a tape while a call whose results need gradients is captured."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.input_analysis import InputAnalysis
from cuda_graphkit.cache.capture.substitution import share_attributes
from cuda_graphkit.cache.features.autograd.saved_activations import SavedActivations
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.arrays import describe, storage_of
from cuda_graphkit.cache.replay.results import ResultPlan
from cuda_graphkit.cache.state.origins import is_definition
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.interop.autograd import ActivationMemory, Source
from cuda_graphkit.interop.base import ArrayInfo, Region, Uncacheable
from cuda_graphkit.interop.library import Library


class TapeCapture(Feature):
    """Substitutes proxies for the arrays that need gradients, and is the tape's TapeContext.

    `cache_backward` takes a stream, the backward pass, and whether that runs no user code. `disable` makes
    calls like this one eager. The tape keeps some of this object's functions and outlives the capture, so
    they must not refer to the capture.
    """

    needs_replay = True  # The captured run's results lead back to proxies.

    def __init__(
        self,
        cache_backward: Callable[..., Callable[..., Any]],
        disable: Callable[[Refusal], object],
        capture: Capture,
    ) -> None:
        tracer, static_inputs, stream = capture.tracer, capture.static_inputs, capture.streams.captured
        library = tracer.trace.taped
        assert library is not None
        self.tracer, self.snapshot, self.static_inputs = tracer, tracer.snapshot, static_inputs
        activations = self.activations = SavedActivations(
            capture.lock, capture.holder, library, capture.place.context
        )
        # A node runs on the stream that it was made on, so that is where the backward pass is captured too.
        self._cache_backward = partial(cache_backward, stream if stream == capture.place.stream else None)
        self._survivor_listeners = capture.survivor_listeners
        capture.steps.preconditions.append(capture.resources.pool.save_pending_activations)
        capture.uses_stream_of(library)
        self.memory: ActivationMemory = activations
        self.disable: Callable[[Uncacheable], Any] = lambda why: disable(Refusal.of(Kind.HISTORY, why))
        self.runs_user_code = False
        self.held: tuple[Any, ...] = ()
        self._positions: dict[Record, int] = {}
        self._counts: dict[Record, int] = {}
        self._referenced: list[Record] = []
        with interop.on_stream(stream):
            self.tape = library.tape(tracer.trace.rng_offsets)
            self._arrays = tracer.without_modes(self._substitute_proxies, library)

    def _substitute_proxies(self, library: Library) -> list[tuple[Region, ArrayInfo, Record]]:
        """Return the storage and the layout of each array, as the captured function will find it."""
        static_inputs, analysis = self.static_inputs, InputAnalysis(self.tracer)
        static_arrays = static_inputs.arrays
        own = [each for each in self.snapshot.arrays if each.words and each.rule.library is library]
        seen = {each: static_arrays.get(each, each.value) for each in own}
        for record in own:
            if library.needs_gradient(record.value) and analysis.can_be_replaced(record):
                proxy = self.tape.proxy(record.value, static_arrays.get(record, record.value))
                static_inputs.substitution.add(record, share_attributes(record, proxy))
        return [(storage_of(array), describe(array), each) for each, array in seen.items()]

    def during(self, stack: ExitStack) -> None:
        self.tracer.without_modes(self.tape.record, stack)
        self._counts = self._reference_counts()
        stack.callback(self._note_references)

    def _reference_counts(self) -> dict[Record, int]:
        return {each: sys.getrefcount(each.value) for each in self.snapshot.records.values()}

    def _note_references(self) -> None:
        """Find the objects that the tape refers to.

        Autograd nodes hold their hooks out of the collector's sight, so only reference counts show them.
        """
        now = self._reference_counts()
        self._referenced = [each for each, count in self._counts.items() if now[each] > count]

    def on_result_plan(self, result_plan: ResultPlan) -> None:
        """Add the step that gives a replay's results their history."""
        results = result_plan.with_history
        self.runs_user_code = self.tape.runs_user_code(results, self.tracer.builtin_names)
        try:
            if self.runs_user_code:
                self._hold_referenced_objects()
                self._survivor_listeners.append(partial(setattr, self.activations, "kept_by_user_code"))
            else:
                self.activations.kept_by_user_code = []
            result_plan.attaches(self.tape.finish(results, self), list(self._positions))
        except Uncacheable as reason:
            raise Refused(Refusal.of(Kind.UNSTORABLE, reason)) from None

    def _hold_referenced_objects(self) -> None:
        """Guard by identity the objects that the tape refers to, since it would go on using the old ones."""
        if self.static_inputs.host.unread():
            detail = "its backward pass has hooks or custom functions, which could read a copied host array"
            raise Refused(Refusal(Kind.MISPLACED, detail))
        held = dict.fromkeys(each for record in self._referenced for each in self._changeable_in(record))
        for record in held:
            record.is_root = True
        self.held = tuple(record.value for record in held)

    def _changeable_in(self, record: Record) -> Iterator[Record]:
        if record.rule.base is tuple:
            for each in filter(None, map(self.snapshot.record_of, record.parts[0].values)):
                yield from self._changeable_in(each)
        elif not (record.words or is_definition(record.value)):
            yield record

    def cache_backward(self, backward: Callable[..., Any], /) -> Callable[..., Any]:
        return self._cache_backward(backward, not self.runs_user_code)

    def position_of(self, proxy: Any) -> int:
        return self._position(self.snapshot.substitutes[id(proxy)])

    def _position(self, record: Record) -> int:
        return self._positions.setdefault(record, len(self._positions))

    def source_of(self, address: int, end: int) -> Source | None:
        around = [
            (info, each) for (first, last), info, each in self._arrays if first <= address and end <= last
        ]
        if not around:
            return None
        info, record = max(around, key=lambda each: each[0].span()[0] <= address and end <= each[0].span()[1])
        return Source(self._position(record), address - info.address)

    def path_of(self, array: Any) -> str | None:
        record = self.snapshot.record_of(array)
        return record.path if record else None
