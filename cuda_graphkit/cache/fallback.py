"""Runs a call without a graph, and reports why."""

from __future__ import annotations

from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.features.child_caches import ChildCaches
from cuda_graphkit.cache.features.submodules import SubmoduleFallback
from cuda_graphkit.cache.policy.decider import Miss
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.origins import place_of_definition
from cuda_graphkit.cache.table._table import Table
from cuda_graphkit.errors import CaptureError


class Fallback:
    """Runs one cache's eager calls. With `child_caches`, a refused model falls back to its submodules."""

    def __init__(self, table: Table, is_strict: bool, child_caches: ChildCaches | None) -> None:
        self.table, self.is_strict, self.child_caches = table, is_strict, child_caches

    def run(self, miss: Miss) -> Any:
        """Run a call that was not refused. Warn if its key has stayed eager for a long time."""
        result, history = self._run(miss), miss.history
        if history.never_replays and not (history.has_captured or history.warned):
            refusal = history.why_it_never_replays().at(place_of_definition(miss.call.function))
            if refusal.kind is not Kind.RAISED:
                self._warn(miss, refusal)
        return result

    def refuse(self, miss: Miss, refusal: Refusal, cause: BaseException | None = None) -> Any:
        """Run the call and warn, or in a strict cache raise before it runs."""
        if refusal.kind is Kind.RAISED:
            return self.run(miss)
        refusal = self.count_failure(miss, refusal)
        if self.is_strict:
            raise CaptureError(f"{miss.call.key!r} cannot run as a graph: {refusal}.") from cause
        result = self._run(miss)  # An exception here is the function's own, and needs no warning.
        self._warn(miss, refusal)
        return result

    def report(self, miss: Miss, refusal: Refusal) -> None:
        """Count and warn for a call that has run already."""
        self._warn(miss, self.count_failure(miss, refusal))

    def count_failure(self, miss: Miss, refusal: Refusal) -> Refusal:
        """Record the refusal, and return it. If it names no line, it gets the function's definition."""
        refusal = miss.history.refusal = refusal.at(place_of_definition(miss.call.function))
        miss.state.unbind()
        candidate = miss.candidate
        self.table.failures += self.is_strict or candidate is None or not candidate.is_reported
        if candidate is not None:
            candidate.is_reported = True
        return refusal

    def _run(self, miss: Miss) -> Any:
        self.table.eager += 1
        return eagerly(miss.call, miss.state.submodules)

    def _warn(self, miss: Miss, refusal: Refusal) -> None:
        if miss.state.submodules is None and refusal.kind.spares_submodules:
            miss.state.submodules = self._submodules_of(miss.call)
        miss.history.warn_once(miss.call.key, refusal)

    def _submodules_of(self, call: Call) -> SubmoduleFallback | None:
        for library in interop.libraries():
            if self.child_caches is not None and library.model_of(call.function, call.args) is not None:
                return SubmoduleFallback(call.key, library, self.child_caches)
        return None
