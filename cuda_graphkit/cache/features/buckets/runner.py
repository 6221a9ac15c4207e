"""Decides for each call whether to pad it, to compare it with the unpadded call first, or not to pad it."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from functools import partial
from typing import Any

from cuda_graphkit._interrupts import without_collector
from cuda_graphkit.cache.bucket_spec import Axes, BucketSpec
from cuda_graphkit.cache.features.buckets.pad import PaddedCall, resized, with_arguments
from cuda_graphkit.cache.features.buckets.verify import MOST_CHECKED_SIZES, KnownStates, Verification
from cuda_graphkit.cache.features.rehearsal import MOST_OBSTACLES, Rehearsal, Run, can_rehearse
from cuda_graphkit.cache.features.trees import Path, padding_of
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.convention import convention_of
from cuda_graphkit.cache.trace._hooks import is_inside_a_cached_call
from cuda_graphkit.errors import AuditError, CaptureError

MOST_REMEMBERED = 4096
MOST_CALLS_FOR_A_BUCKET = 8
REMEDY = 'Mask the padding, choose another "pad", name that result\'s axes in "results", or set "tolerance"'


class Buckets:
    """Pads one cache's calls, once a comparison has shown that padding leaves their results the same."""

    def __init__(self, spec: BucketSpec, misses: MissHandler) -> None:
        self.spec, self.misses = spec, misses
        self._states: dict[Hashable, KnownStates] = {}  # by the kind of padded call
        self._obstacles: dict[Hashable, int] = {}  # by key: the calls in a row that could not be compared
        self._extensions: dict[Hashable, frozenset[str]] = {}  # by key: the extensions that it calls

    def run(self, call: Call, run: Run) -> Any:
        """Make the call through `run`, padded to its bucket if that gives the same result."""
        if call.key not in self.misses.table.states:
            convention_of(call.function).check_names("buckets", self.spec.parameter_names(), call.key)
        padded = PaddedCall(call, self.spec)
        if not padded.padded_axes or is_inside_a_cached_call() or padded.has_aliased_arguments():
            return run(call)
        known = self._states.get(padded.kind())
        verification, is_aliased = known.find(padded) if known else (None, False)
        if is_aliased:
            return run(call)
        if verification is None or not verification.covers(padded, can_read=partial(can_rehearse, call)):
            is_futile = (
                self._obstacles.get(call.key, 0) >= MOST_OBSTACLES
                or self._awaits_a_probe(call)
                or (known is not None and not known.is_worth_a_comparison())
                or (verification is not None and verification.would_be_inconclusive(padded))
            )
            if is_futile or not can_rehearse(call):
                return run(call)
            return without_collector(self._compare_and_run, call, verification, run)
        if not verification.has_checked_shapes(padded):
            return self._check_shapes(padded, verification)
        return padded.run(run)

    def _awaits_a_probe(self, call: Call) -> bool:
        """Return whether the call uses an extension that has not passed a probe (see extensions.py)."""
        return (
            not self._extensions.get(call.key, frozenset())
            <= self.misses.decider.state_of(call).history.launchers
        )

    def _check_shapes(self, padded: PaddedCall, verification: Verification) -> Any:
        """Run the first call of a new size unpadded, to see that cutting would give its results' shapes."""
        self.misses.table.eager += 1
        result = eagerly(padded.call)
        if difference := verification.check_shapes(padded, result):
            detail = f"when it is padded from {padded.sizes}, {difference}"
            self._warn(padded.call, Refusal(Kind.UNPADDABLE, detail))
        return result

    def _compare_and_run(self, call: Call, verification: Verification | None, run: Run) -> Any:
        if max(len(self._states), len(self._obstacles), len(self._extensions)) >= MOST_REMEMBERED:
            self._states, self._obstacles, self._extensions = {}, {}, {}
        trial = PaddedCall(call, self.spec)
        plain = Rehearsal(call, self.misses)
        if plain.obstacle or plain.error:
            self.misses.table.eager += 1
            self._extensions[call.key] = plain.extensions()
            if plain.obstacle and not (plain.error or self._awaits_a_probe(call)):
                self._note_obstacle(call, plain.obstacle)
            return plain.outcome()
        plain.undo()
        if verification is None:
            try:
                verification = Verification(
                    trial.padded_call, self.misses.ignored, plain.tracer.builder.finish()
                )
            except Exception as error:
                self._note_obstacle(call, Refusal.for_error(error))
                return run(call)
            self._states.setdefault(trial.kind(), KnownStates()).add(verification)
        self._obstacles.pop(call.key, None)
        if verification.is_aliased(trial) is not False:
            return run(call)

        trivial_arguments = trial.trivial_arguments()
        larger = Rehearsal(call, self.misses, partial(trial.run, note_shapes=verification.note_shapes))
        larger.undo()
        if larger.contested:
            return run(call)
        if difference := plain.difference(larger, self.spec.tolerance):
            verification.revoke()
            sizes = f"{trial.sizes} to {trial.bucket}"
            message = f"Padding {sizes} changes what {call.key!r} does: {difference}. {REMEDY}."
            raise AuditError(message) from larger.error
        # A little padding that leaks changes little, and could pass for rounding under the whole tolerance.
        share = trial.padding_share()
        if is_conclusive := share == 1 or not plain.difference(larger, self.spec.tolerance, share):
            verification.add(trial, trivial_arguments)
        else:
            verification.add_inconclusive(trial)
        del plain, larger, trial  # their copies of the results take device memory
        return PaddedCall(call, self.spec).run(run) if is_conclusive else run(call)

    def _note_obstacle(self, call: Call, obstacle: Refusal) -> None:
        count = self._obstacles[call.key] = self._obstacles.get(call.key, 0) + 1
        if count == MOST_OBSTACLES:
            detail = f"it cannot be run twice for a comparison: {obstacle.detail}"
            self._warn(call, Refusal(Kind.UNPADDABLE, detail, obstacle.place, obstacle.remedy))

    def _warn(self, call: Call, refusal: Refusal) -> None:
        self.misses.decider.state_of(call).history.warn_once(call, refusal)

    def capture_all(self, example: Call, make_call: Run) -> None:
        """Capture every bucket, the largest first, so that the others fit in its memory."""
        present = PaddedCall(example, self.spec).sizes
        if not present or 0 in present.values():
            raise ValueError(
                "capture_buckets needs an example call whose arrays have the axes, and are not empty."
            )
        buckets = list(itertools.product(*(self.spec.sizes[axis][::-1] for axis in present)))
        if len(buckets) > (most := self.misses.options.max_entries):
            raise ValueError(f"There are {len(buckets)} buckets, and max_entries is {most}. Raise it.")
        for bucket in buckets:
            # The most padded sizes come first, so that one comparison covers the bucket.
            ranges = [self.spec.sizes_in(*each) for each in zip(present, bucket, strict=True)]
            for step in range(min(max(map(len, ranges)), MOST_CHECKED_SIZES)):
                sizes = {
                    axis: each[min(step, len(each) - 1)] for axis, each in zip(present, ranges, strict=True)
                }
                if step:
                    make_call(self._resized(example, sizes))
                else:
                    self._capture_one(example, sizes, make_call)

    def _resized(self, example: Call, sizes: dict[str, int]) -> Call:
        def repeated(name: str, axes: Axes, path: Path, leaf: Any) -> Any:
            padding = padding_of(leaf)
            return padding.repeated(leaf, resized(padding.layout(leaf)[0], axes, sizes)) if padding else leaf

        return with_arguments(example, self.spec, repeated)

    def _capture_one(self, example: Call, sizes: dict[str, int], make_call: Run) -> None:
        table = self.misses.table
        for _ in range(MOST_CALLS_FOR_A_BUCKET):
            before, is_unpadded = table.captures + table.checked_replays, self._awaits_a_probe(example)
            make_call(self._resized(example, sizes))
            if table.captures + table.checked_replays > before and not is_unpadded:
                return
        reason = self.misses.decider.state_of(example).history.explain()
        raise CaptureError(f"{example.key!r} was not captured for the sizes {sizes}: {reason}.")
