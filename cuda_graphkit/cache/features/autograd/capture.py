"""Records a tape while a call whose results need gradients is captured."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit.cache.capture.input_analysis import InputAnalysis
from cuda_graphkit.cache.capture.static_inputs import StaticInputs
from cuda_graphkit.cache.capture.substitution import share_attributes
from cuda_graphkit.cache.checks.origins import is_definition
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.features.autograd.saved_activations import SavedActivations
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.arrays import describe, storage_of
from cuda_graphkit.interop.autograd import ActivationMemory, AttachHistory, Source
from cuda_graphkit.interop.base import Uncacheable


class TapeCapture:
    """Substitutes proxies for the arrays that need gradients, and is the tape's TapeContext.

    `cache_backward` takes the backward pass and whether it is pure. `bar` makes calls like this one eager.
    """

    def __init__(
        self,
        watch: Watch,
        static_inputs: StaticInputs,
        activations: SavedActivations,
        cache_backward: Callable[[Callable[..., Any], bool], Callable[..., Any]],
        bar: Callable[[Refusal], None],
    ) -> None:
        self.watch, self.snapshot, self.static_inputs = watch, watch.snapshot, static_inputs
        self.activations, self._cache_backward, library = activations, cache_backward, activations.library
        self.memory: ActivationMemory = activations
        # The tape keeps this function, so it must not refer to the capture.
        self.give_up: Callable[[Uncacheable], None] = lambda why: bar(Refusal.of(Kind.HISTORY, why))
        self.tape, self.runs_user_code = library.tape(watch.walk.reach.rng_offsets), False
        self.held: tuple[Any, ...] = ()
        self._positions: dict[Record, int] = {}
        self._counts: dict[Record, int] = {}
        self._referenced: list[Record] = []
        analysis, static_arrays = InputAnalysis(watch), static_inputs.arrays
        own = [each for each in self.snapshot.arrays if each.words and each.rule.library is library]
        seen = {each: static_arrays.get(each, each.value) for each in own}
        self._arrays = [(storage_of(array), describe(array), each) for each, array in seen.items()]
        for record in own:
            if library.needs_gradient(record.value) and analysis.can_be_replaced(record):
                proxy = self.tape.proxy(record.value, static_arrays.get(record, record.value))
                static_inputs.substitution.add(record, share_attributes(record, proxy))

    def record(self, stack: ExitStack) -> None:
        """Record the tape until `stack` closes."""
        self.tape.record(stack)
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

    def finish(self, results: Sequence[Any]) -> tuple[AttachHistory, list[Record]]:
        """Return the function that gives a replay's results their history, and the arrays that it takes."""
        self.runs_user_code = self.tape.runs_user_code(results, self.watch.builtin_names)
        try:
            if self.runs_user_code:
                self._hold_referenced_objects()
            else:
                self.activations.kept_by_user_code = []
            return self.tape.finish(results, self), list(self._positions)
        except Uncacheable as objection:
            raise Refused(Refusal.of(Kind.UNSTORABLE, objection)) from None

    def _hold_referenced_objects(self) -> None:
        """Guard by identity the objects that the tape refers to, since it would not see equal ones."""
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
