"""Runs a call without a graph of its own, and reports why."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.features.child_caches import ChildCaches
from cuda_graphkit.cache.features.submodules import Status, SubmoduleSearches
from cuda_graphkit.cache.policy.decider import Miss
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.state.origins import place_of_definition
from cuda_graphkit.cache.table._table import Table
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.interop import versions
from cuda_graphkit.interop.library import Library


class Fallback:
    """Runs one cache's eager calls. With `child_caches`, a refused call falls back to its modules."""

    def __init__(self, table: Table, is_strict: bool, child_caches: ChildCaches | None) -> None:
        self.table, self.is_strict, self.child_caches = table, is_strict, child_caches

    def run(self, miss: Miss) -> Any:
        """Run a call that was not refused. Warn if its key has stayed eager for a long time."""
        result, history = self._run(miss), miss.history
        if history.never_replays and not (history.has_captured or history.warned):
            refusal = history.why_it_never_replays()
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
        if refusal.kind.spares_submodules and self.child_caches is not None and not self.is_strict:
            found = interop.model_of(miss.call.function, miss.call.args)
            reached = () if found else miss.history.reached_models
            if found := found or next(filter(None, (interop.model_of(each()) for _, each in reached)), None):
                miss.state.submodules = self._searches_of(miss, found[0])
                miss.state.submodules.offer_reached(reached)
        postscript = (
            "" if miss.state.submodules is None else " Meanwhile, the modules that it calls are tried."
        )
        miss.history.warn_once(miss.call, refusal, postscript)

    def _searches_of(self, miss: Miss, library: Library) -> SubmoduleSearches:
        assert self.child_caches is not None
        if miss.history.searches is None:
            miss.history.searches = SubmoduleSearches(miss.call.key, library, self.child_caches)
        searches: SubmoduleSearches = miss.history.searches
        return searches

    def run_method(self, miss: Miss, model: Any, model_call: Callable[..., Any]) -> Any:
        """Run a method of a graphed `model` eagerly. The model's own calls go to `model_call`."""
        method, args, kwargs = miss.call.function, miss.call.args, miss.call.kwargs
        name, found = getattr(method, "__name__", ""), interop.model_of(model)
        if name == "generate" and (adapter := versions.transformers_adapter()) is not None:
            kwargs = adapter.without_compiling(model, kwargs)
        if found is None or (search := self._searches_of(miss, found[0]).search_for(model, name)) is None:
            return method(*args, **kwargs)
        result = search.run(method, args, kwargs, model_call)
        tried = [] if miss.history.has_captured or miss.history.warned else search.tried()
        if tried and all(each.status in (Status.REFUSED, Status.NO_FASTER) for each in tried):
            detail = f"`{name}()` calls no module that gains from a graph: {search.explain()[0]}"
            remedy = "Mend a cause that explain() lists, or call the original module"
            miss.history.warn_once(miss.call, Refusal(Kind.NEVER_REPEATS, detail, remedy=remedy))
        return result
