"""Replays the decoding steps of a transformers model, whose key-value cache grows with each token.

interop/transformers.py turns such a step into a call that is the same for every length. Not every model
allows that, so the first step of each kind is a trial, which is undone if it fails.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.features.child_caches import ChildCache, ChildCaches, ChildKey
from cuda_graphkit.cache.features.passes.trial import NOT_RUN
from cuda_graphkit.cache.reasons import first_line
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.trace.effects import Effects, undo_call
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop import versions


class Decoding:
    """Runs one cache's decoding steps, through a child cache."""

    def __init__(self, child_caches: ChildCaches, ignored: Ignored) -> None:
        self._child_caches, self._ignored = child_caches, ignored
        self._cache: ChildCache | None = None
        self._keys: dict[Hashable, ChildKey] = {}
        # By model and kind of step: why its trial failed, or "" if it passed.
        self._problems: weakref.WeakKeyDictionary[Any, dict[Hashable, str]] = weakref.WeakKeyDictionary()

    def run(self, call: Call) -> Any:
        """Return the result of a call that has a key-value cache, or NOT_RUN if it is no step of ours."""
        adapter = versions.transformers_adapter()
        if adapter is None or call.stream is not None or (found := interop.model_of(call.function)) is None:
            return NOT_RUN
        if not adapter.is_decoding(model := found[1], call.kwargs):
            return NOT_RUN
        step, problems = adapter.DecodingStep(call.function, model, call.args, call.kwargs), self._problems
        if (problem := problems.setdefault(model, {}).get(step.kind)) is None:
            return self._try(step, problems[model])
        if problem:
            return NOT_RUN
        if self._cache is None:
            self._cache = self._child_caches.new_cache(copy_inputs=adapter.NEW_FOR_EACH_PROMPT)
        key = self._keys.get(call.key) or self._keys.setdefault(
            call.key, ChildKey(call.key, "the decoding step")
        )
        return step.run(partial(self._cache.run, key))

    def _try(self, step: Any, problems: dict[Hashable, str]) -> Any:
        restore_cache = step.prepare_for_trial()
        try:
            result = step.run(self._run_or_undo)
        except Exception as error:  # If it is the model's own, the plain call will raise it again.
            restore_cache()
            problems[step.kind] = first_line(error)
            return NOT_RUN
        problems[step.kind] = ""
        return result

    def _run_or_undo(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tracer = Tracer(Call.of(None, function, args, kwargs, None), self._ignored, is_lenient=True)
        try:
            return tracer.run(function, args, kwargs)
        except Exception:
            undo_call(tracer, tracer.without_modes(Effects, tracer))
            raise

    def replays(self) -> int:
        return 0 if self._cache is None else self._cache.replays()

    def explain(self) -> list[str]:
        problems = (each for by_kind in list(self._problems.values()) for each in by_kind.values() if each)
        lines = [f"the cache's growth changes every decoding step, since {each}" for each in problems]
        return lines + (
            [f"the decoding step has replayed {count} times"] if (count := self.replays()) else []
        )
