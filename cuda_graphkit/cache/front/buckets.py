"""Serves many shapes from a few, and holds the first padded use of each bucket against the eager call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from cuda_graphkit._interrupts import without_collector
from cuda_graphkit.cache.bucket_spec import Axes, BucketSpec
from cuda_graphkit.cache.checks._ambient import where
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._tracer import is_inside_a_cached_call
from cuda_graphkit.cache.checks.convention import convention_of
from cuda_graphkit.cache.front.padding import PaddedCall, resized, with_arguments
from cuda_graphkit.cache.front.rehearsal import Rehearsal
from cuda_graphkit.cache.front.trees import Path, padding_of
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.errors import AuditError, CaptureError
from cuda_graphkit.graph._stream import is_being_captured

MOST_REMEMBERED = 4096
MOST_CALLS_FOR_A_BUCKET = 8
# A library that sets itself up can keep the first calls from being taken back.
MOST_OBSTACLES = 3
REMEDY = 'Mask the padding, choose another "pad", name that result\'s axes in "results", or set "tolerance"'

Run = Callable[[Call], Any]


class Buckets:
    """Knows which kinds of padded call have been found equal to eager, and with which axes padded."""

    def __init__(self, spec: BucketSpec, misses: MissHandler) -> None:
        self.spec, self.misses = spec, misses
        self._proven: dict[Hashable, list[frozenset[str]]] = {}
        self._obstacles: dict[Hashable, int] = {}

    def run(self, call: Call, run: Run) -> Any:
        if call.key not in self.misses.table.states:
            convention_of(call.function).check_names("buckets", self.spec.parameter_names(), call.key)
        padded = PaddedCall(call, self.spec)
        if not padded.padded_axes or is_inside_a_cached_call() or padded.would_part_aliases():
            return run(call)
        kind = padded.kind()
        if any(padded.padded_axes <= axes for axes in self._proven.get(kind, ())):
            return self._run_padded(padded, run)
        stream = where(call.stream)[1]
        if self._obstacles.get(call.key, 0) >= MOST_OBSTACLES or (stream and is_being_captured(stream)):
            return run(call)
        return without_collector(self._prove, padded, run)

    def _run_padded(self, padded: PaddedCall, run: Run) -> Any:
        call = padded.pad()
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
        result = self._run_padded(padded, run)
        if difference := rehearsal.difference(result, self.spec.tolerance):
            raise AuditError(
                f"Padding {padded.sizes} to {padded.bucket} changes what {call.key!r} does: "
                f"{difference}. {REMEDY}."
            )
        self._proven.setdefault(padded.kind(), []).append(padded.padded_axes)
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
