"""Serves many shapes from a few, and holds the first padded use of each bucket against the eager call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

from cuda_graphkit._interrupts import without_collector
from cuda_graphkit.cache.bucket_spec import Axes, BucketSpec
from cuda_graphkit.cache.checks._ambient import where
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._tracer import is_inside_a_cached_call
from cuda_graphkit.cache.checks.convention import convention_of
from cuda_graphkit.cache.checks.reach import Reach
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.features.buckets.pad import PaddedCall, resized, with_arguments
from cuda_graphkit.cache.features.buckets.reached import ReachedArrays
from cuda_graphkit.cache.features.buckets.trees import Path, padding_of
from cuda_graphkit.cache.features.buckets.verify import Rehearsal
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.errors import AuditError, CaptureError
from cuda_graphkit.graph._stream import is_being_captured

MOST_REMEMBERED = 4096
MOST_CALLS_FOR_A_BUCKET = 8
# A library that sets itself up can keep the first calls from being taken back.
MOST_OBSTACLES = 3
MOST_STATES = 8
REMEDY = 'Mask the padding, choose another "pad", name that result\'s axes in "results", or set "tolerance"'

Run = Callable[[Call], Any]


class Proof:
    """One kind of padded call: the axes with which it has equalled eager, and the states that it has met."""

    def __init__(self) -> None:
        self.axes: list[frozenset[str]] = []
        self.states: list[ReachedArrays] = []
        self.novelties = 0  # the calls in a row that met a new state

    def parts_aliases(self, padded: PaddedCall, larger: Call) -> bool | None:
        """Whether a padded argument shares memory with the call's state. None if that state is new."""
        spans = padded.padded_spans()
        for state in self.states:
            if (overlaps := state.overlap(larger, spans)) is not None:
                self.novelties = 0
                return overlaps
        self.novelties += 1
        return None

    def is_worth_a_look(self) -> bool:
        """State that never comes again is looked at more and more rarely."""
        return self.novelties <= MOST_STATES or self.novelties.bit_count() == 1


class Buckets:
    """Knows which kinds of padded call have been found equal to eager, and with which axes padded."""

    def __init__(self, spec: BucketSpec, misses: MissHandler) -> None:
        self.spec, self.misses = spec, misses
        self._proven: dict[Hashable, Proof] = {}
        self._obstacles: dict[Hashable, int] = {}

    def run(self, call: Call, run: Run) -> Any:
        if call.key not in self.misses.table.states:
            convention_of(call.function).check_names("buckets", self.spec.parameter_names(), call.key)
        padded = PaddedCall(call, self.spec)
        if not padded.padded_axes or is_inside_a_cached_call() or padded.would_part_aliases():
            return run(call)
        proof = self._proven.get(padded.kind())
        if proof is not None and any(padded.padded_axes <= axes for axes in proof.axes):
            return self._run_proven(padded, proof, run)
        stream = where(call.stream)[1]
        if self._obstacles.get(call.key, 0) >= MOST_OBSTACLES or (stream and is_being_captured(stream)):
            return run(call)
        return without_collector(self._prove, padded, run)

    def _run_proven(self, padded: PaddedCall, proof: Proof, run: Run) -> Any:
        larger = padded.pad()
        parts_aliases = proof.parts_aliases(padded, larger)
        if parts_aliases is None and proof.is_worth_a_look():
            return without_collector(self._meet_new_state, padded.call, larger, proof)
        return self._run_padded(padded, larger, run) if parts_aliases is False else run(padded.call)

    def _meet_new_state(self, call: Call, larger: Call, proof: Proof) -> Any:
        """Only a run can show which arrays the call reaches now, and only an unpadded one is safe."""
        watch = Watch(call, self.misses.ignored, True)
        self.misses.table.eager += 1
        result = eagerly(call, watch.run)
        if watch.is_complete and not watch.tracer.was_displaced:
            self._note_state(proof, larger, watch.walk.finish())
        return result

    def _note_state(self, proof: Proof, larger: Call, reach: Reach) -> None:
        with suppress(Exception):  # state that cannot be read stays new, and its calls unpadded
            proof.states = [ReachedArrays(larger, self.misses.ignored, reach), *proof.states][:MOST_STATES]

    def _run_padded(self, padded: PaddedCall, call: Call, run: Run) -> Any:
        try:
            result = run(call)
        finally:
            padded.copy_back()
        return padded.cut(call, result)

    def _prove(self, padded: PaddedCall, run: Run) -> Any:
        call = padded.call
        if max(len(self._proven), len(self._obstacles)) >= MOST_REMEMBERED:
            self._proven, self._obstacles = {}, {}
        rehearsal = self._rehearsal_of(call)
        if isinstance(rehearsal, Refusal):
            return self._unpadded(call, eagerly(call), rehearsal)
        result = rehearsal.run()
        if rehearsal.obstacle is not None:
            return self._unpadded(call, result, rehearsal.obstacle)
        self._obstacles.pop(call.key, None)
        proof, larger = self._proven.setdefault(padded.kind(), Proof()), padded.pad()
        self._note_state(proof, larger, rehearsal.watch.walk.finish())
        if proof.parts_aliases(padded, larger) is not False:
            return run(call)
        result = self._run_padded(padded, larger, run)
        if difference := rehearsal.difference(result, self.spec.tolerance):
            raise AuditError(
                f"Padding {padded.sizes} to {padded.bucket} changes what {call.key!r} does: "
                f"{difference}. {REMEDY}."
            )
        proof.axes.append(padded.padded_axes)
        return result

    def _rehearsal_of(self, call: Call) -> Rehearsal | Refusal:
        try:
            return Rehearsal(call, self.misses.ignored)
        except Exception as error:
            return Refusal.for_error(error)

    def _unpadded(self, call: Call, result: Any, obstacle: Refusal) -> Any:
        self.misses.table.eager += 1
        count = self._obstacles[call.key] = self._obstacles.get(call.key, 0) + 1
        if count == MOST_OBSTACLES:
            detail = f"it is not padded, since it cannot be run twice for a comparison: {obstacle.detail}"
            refusal = Refusal(Kind.UNPADDABLE, detail, obstacle.place, obstacle.remedy)
            self.misses.state_of(call).history.warn_once(call.key, refusal)
        return result

    def capture_all(self, example: Call, run: Run) -> None:
        """The largest first, so that the others fit in its memory."""
        present = PaddedCall(example, self.spec).sizes
        if not present or 0 in present.values():
            raise ValueError(
                "capture_buckets needs an example call whose arrays have the axes, and are not empty."
            )
        buckets = list(itertools.product(*(self.spec.sizes[axis][::-1] for axis in present)))
        if len(buckets) > (most := self.misses.options.max_entries):
            raise ValueError(f"There are {len(buckets)} buckets, and max_entries is {most}. Raise it.")
        for bucket in buckets:
            # Padded, so that the comparison with eager is made now too.
            sizes = {
                axis: self.spec.most_padded(axis, size) for axis, size in zip(present, bucket, strict=True)
            }
            self._capture_one(example, sizes, run)

    def _capture_one(self, example: Call, sizes: dict[str, int], run: Run) -> None:
        table = self.misses.table
        before = table.captures + table.checked_replays
        for _ in range(MOST_CALLS_FOR_A_BUCKET):
            self.run(with_arguments(example, self.spec, partial(_repeated, sizes)), run)
            if table.captures + table.checked_replays > before:
                return
        reason = self.misses.state_of(example).history.explain()
        raise CaptureError(f"{example.key!r} was not captured for the sizes {sizes}: {reason}.")


def _repeated(sizes: dict[str, int], name: str, axes: Axes, path: Path, leaf: Any) -> Any:
    padding = padding_of(leaf)
    return leaf if padding is None else padding.repeated(leaf, resized(padding.layout(leaf)[0], axes, sizes))
