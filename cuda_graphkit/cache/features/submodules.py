"""Replays the largest modules that can be replayed, in a call that cannot be as a whole.

That call can be a model's, one of its methods or a plain function. Every module under the model is offered at
first, and the outermost ones that get called are tried. One that cannot replay is replaced by those below it.
One that can is timed against eager, and is kept if it is faster. Each has a cache of its own. Calls are
routed to it only while the graphed call is running, and only from a thread that is running it.
"""

from __future__ import annotations

import functools
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from enum import Enum
from typing import Any

from cuda_graphkit.cache.features.child_caches import ChildCache, ChildCaches, ChildKey
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.state.accessors import member_label
from cuda_graphkit.cache.state.rules import OPAQUE_TYPES
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.library import Library

# The model has already run several times, so a second refusal in a row is not lazy initialisation.
MOST_REFUSALS = 2
MOST_RUNS_WITHOUT_A_CALL = 8  # A run in which the model is traced again reaches no submodule.
TIMED_CALLS = 3
MOST_SHARE_OF_EAGER_TIME = 0.85
MOST_MODELS = 64
FALLBACK = "__call__"  # the caller of a search, when the model itself cannot replay
# The cache would take these keywords for itself, so a call that has one goes straight to its module.
RESERVED_KEYWORDS = frozenset({"stream", "generation"})


class Status(Enum):
    """How far the search has got with one submodule. The values are phrases for `explain()`."""

    TRYING = "is being tried"
    TIMING = "replays, and is being timed"
    KEPT = "replays"
    NO_FASTER = "runs eagerly, since a replay of it is no faster"
    REFUSED = "runs eagerly"


class ThreadState(threading.local):
    """`is_routed` is True while the thread runs a search's call, outside its cached modules."""

    is_routed = False
    model_call: Callable[..., Any] | None = None  # in a method: where the calls of the model itself go


class Submodule:
    """The callable that takes one submodule's calls. It decides whether to replay them."""

    def __init__(self, search: SubmoduleSearch, path: str, module: Any, is_model: bool) -> None:
        self.is_model = is_model  # It is no part of another module.
        self.path, self.module = path, weakref.ref(module)
        self.key, self.status = ChildKey(search.key, f"`{path}`"), Status.TRYING
        self.cache: ChildCache | None = None  # made by the first call
        self.reason: object = None
        self.runs_without_a_call, self._search = 0, weakref.ref(search)
        self._library, self._thread, self._child_caches = search.library, search.thread, search.child_caches
        self._refusals = self._eager_calls = 0
        self._eager_times: list[Stopwatch] = []
        self._replay_times: list[Stopwatch] = []
        self._trial_lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, search = self._library.unrouted(self.module()), self._search()
        if not self._thread.is_routed or not RESERVED_KEYWORDS.isdisjoint(kwargs) or search is None:
            return function(*args, **kwargs)
        search.withdraw_offers_under(self.module())
        try:
            # A submodule that this one calls is part of its graph.
            self._thread.is_routed = False
            if self.status is Status.KEPT:
                return self._replay(function, args, kwargs)
            # The trial reads the cache's counters around each call, so only one thread takes part at a time.
            if self.status in (Status.TRYING, Status.TIMING) and self._trial_lock.acquire(blocking=False):
                try:
                    return self._try(function, args, kwargs)
                finally:
                    self._trial_lock.release()
            return function(*args, **kwargs)
        finally:
            self._thread.is_routed = True
            if self.status is Status.REFUSED:
                search.replace(self)

    def _replay(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.cache is not None
        result = self.cache.run(self.key, function, *args, **kwargs)
        if self.cache.eager_calls() != self._eager_calls:
            self._review_miss(self.cache)
        return result

    def _try(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run one call of the trial. Once the cache replays, calls alternate between it and eager."""
        if (cache := self.cache) is None:
            cache = self.cache = self._child_caches.new_cache()
            cache.add_submodule(self.key, function)
        replays, times_eager = cache.replays(), len(self._eager_times) < len(self._replay_times)
        stopwatch = Stopwatch(stream_handle(self._library.current_stream() or 0))
        result = function(*args, **kwargs) if times_eager else cache.run(self.key, function, *args, **kwargs)
        stopwatch.stop()
        if self.is_model and cache.replays() > replays:  # as it would if it were graphed itself
            self.status = Status.KEPT
        elif times_eager or cache.replays() > replays:
            self._note_time(stopwatch, self._eager_times if times_eager else self._replay_times)
        else:
            self._review_miss(cache)
        return result

    def _note_time(self, stopwatch: Stopwatch, times: list[Stopwatch]) -> None:
        self.status, self._refusals = Status.TIMING, 0
        if len(self._eager_times) < TIMED_CALLS:
            times.append(stopwatch)
        eager = [each.seconds() for each in self._eager_times]
        replayed = [each.seconds() for each in self._replay_times]
        if len(eager) == TIMED_CALLS and None not in (*eager, *replayed):  # else the device is still busy
            is_faster = min(filter(None, replayed)) <= MOST_SHARE_OF_EAGER_TIME * min(filter(None, eager))
            self.status = Status.KEPT if is_faster else Status.NO_FASTER
            self._eager_times, self._replay_times = [], []

    def _review_miss(self, cache: ChildCache) -> None:
        """Give up on the submodule if its cache keeps refusing it, and has no graph that is worth keeping."""
        before, self._eager_calls, state = self._eager_calls, cache.eager_calls(), cache.state_of(self.key)
        has_graphs = state is not None and (state.groups or cache.decoding_replays())
        if state is None or before == self._eager_calls or (has_graphs and self.status is Status.KEPT):
            return
        history = state.history
        self._refusals = self._refusals + 1 if history.refusal else 0
        if self._refusals >= MOST_REFUSALS or history.never_replays:
            self.status, self.reason = Status.REFUSED, history.why_it_never_replays()


class ModelRoute:
    """The callable that takes a model's calls of itself, while one of its methods runs."""

    def __init__(self, search: SubmoduleSearch, model: Any) -> None:
        self.module, self._search = weakref.ref(model), weakref.ref(search)
        self._library, self._thread = search.library, search.thread

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        thread, search = self._thread, self._search()
        model_call, was_routed = thread.model_call, thread.is_routed
        if model_call is None or not RESERVED_KEYWORDS.isdisjoint(kwargs) or search is None:
            return self._library.unrouted(self.module())(*args, **kwargs)
        if FALLBACK not in search.callers:  # Otherwise the offers are for the model's own calls.
            search.withdraw_offers_under(self.module())
        try:
            thread.model_call, thread.is_routed = None, False
            return model_call(*args, **kwargs)
        finally:
            thread.model_call, thread.is_routed = model_call, was_routed


# A route is an attribute of the user's module, and a snapshot must not enter it.
OPAQUE_TYPES.update((Submodule, ModelRoute))


class SubmoduleSearch:
    """Routes and tries the modules of one model, or of one function. Between calls it holds none alive."""

    def __init__(self, key: Hashable, library: Library, child_caches: ChildCaches, model: Any = None) -> None:
        self.key, self.library, self.child_caches = key, library, child_caches
        self.thread = ThreadState()
        self._model_routes = [] if model is None else [ModelRoute(self, model)]
        self._active: weakref.WeakKeyDictionary[Any, Submodule] = weakref.WeakKeyDictionary()
        self._given_up: weakref.WeakKeyDictionary[Any, Submodule] = weakref.WeakKeyDictionary()
        self.callers: set[str] = set()  # the methods that have had their offers, and perhaps FALLBACK
        self._narrowed: set[int] = set()  # the IDs of the modules that have no unused offer under them
        self._lock = threading.RLock()
        self._runs: dict[object, bool] = {}  # for each call that is under way, whether it is a method's
        self._routed: dict[Submodule | ModelRoute, Any] = {}

    def offer(self, module: Any, path: str) -> None:
        """Offer every module under `module`. With a `path`, it is offered too."""
        with self._lock:
            for name, each in self.library.submodules_of(module):
                if (name or path) and each not in self._active and each not in self._given_up:
                    label = functools.reduce(member_label, filter(None, name.split(".")), path)
                    self._active[each] = Submodule(self, label, each, is_model=not name)
            self._narrowed = set()
            self._update_routes()

    def withdraw_offers_under(self, module: Any) -> None:
        """Call this before `module` is traced. Its guards would notice routes that come and go below it."""
        if id(module) not in self._narrowed:
            with self._lock:
                self._narrowed.add(id(module))
                for name, each in self.library.submodules_of(module):
                    if name and each in self._active and self._active[each].cache is None:
                        del self._active[each]
                self._update_routes()

    def replace(self, submodule: Submodule) -> None:
        """Give up on a submodule. Unless it was too slow, go on to the modules under it."""
        with self._lock:
            module = submodule.module()
            if self._active.pop(module, None) is submodule and submodule.cache is not None:
                self._given_up[module] = submodule
                submodule.cache.forget(submodule.key)
                if submodule.status is Status.REFUSED:
                    self.offer(module, submodule.path)

    def run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        model_call: Callable[..., Any] | None = None,
    ) -> Any:
        """Call `function` eagerly, with the calls of modules routed to their caches.

        If it is a method, the model's own calls go to `model_call`.
        """
        if not (self._active or model_call):
            return function(*args, **kwargs)
        token, thread = object(), self.thread
        before, offered = (thread.is_routed, thread.model_call), list(self._active.values())
        try:
            with self._lock:
                self._runs[token] = model_call is not None
                self._update_routes()
            thread.is_routed, thread.model_call = True, model_call
            return function(*args, **kwargs)
        finally:
            thread.is_routed, thread.model_call = before
            with self._lock:
                self._runs.pop(token, None)
                self._advance(offered)
                self._update_routes()

    def _update_routes(self) -> None:
        active: list[Submodule | ModelRoute] = [*self._active.values()] if self._runs else []
        active += self._model_routes if any(self._runs.values()) else []
        wanted = {each: module for each in active if (module := each.module()) is not None}
        self.library.unroute([(module, each) for each, module in self._routed.items() if each not in wanted])
        self.library.route([(module, each) for each, module in wanted.items() if each not in self._routed])
        self._routed = wanted

    def _advance(self, offered: Iterable[Submodule]) -> None:
        """After a run, drop the submodules that are not called, or that replay no faster."""
        for each in offered:
            each.runs_without_a_call += each.cache is None
            is_done = each.status is Status.NO_FASTER or each.runs_without_a_call >= MOST_RUNS_WITHOUT_A_CALL
            if is_done and self._active.get(each.module() or self) is each:
                self.replace(each)

    def tried(self) -> list[Submodule]:
        with self._lock:
            return [each for each in (*self._given_up.values(), *self._active.values()) if each.cache]

    def explain(self) -> list[str]:
        """Describe each submodule's status. Numbered ones with the same status share a line."""
        lines: dict[tuple[str, str], list[str]] = {}
        for each in self.tried():
            text = each.status.value + (f": {each.reason}" if each.reason else "")
            group = re.sub(r"\[\d+\]", "[*]", each.path), re.sub(r"\d+", "", text)
            lines.setdefault(group, [text]).append(each.path)
        return [
            f"`{paths[0]}` {text}" if len(paths) == 1 else f"`{pattern}`, {len(paths)} times, {text}"
            for (pattern, _), (text, *paths) in lines.items()
        ]


class SubmoduleSearches:
    """One key's searches: one for each model whose calls or methods it serves, and one for functions."""

    def __init__(self, key: Hashable, library: Library, child_caches: ChildCaches) -> None:
        self._key, self._library, self._child_caches = key, library, child_caches
        self._of_models: weakref.WeakKeyDictionary[Any, SubmoduleSearch] = weakref.WeakKeyDictionary()
        self._of_functions = SubmoduleSearch(key, library, child_caches)
        self._reached: weakref.WeakSet[Any] = weakref.WeakSet()
        self._started = 0

    def offer_reached(self, models: Iterable[tuple[str, weakref.ref[Any]]]) -> None:
        """Offer the models that a plain function's warm-up has reached, each with its path."""
        for path, reference in models:
            if (model := reference()) is not None and model not in self._reached and self._can_start():
                self._reached.add(model)
                self._of_functions.offer(model, path)

    def _can_start(self) -> bool:
        self._started += 1
        return self._started <= MOST_MODELS

    def search_for(self, model: Any, caller: str) -> SubmoduleSearch | None:
        search = self._of_models.get(model)
        if search is None and self._can_start():
            new = SubmoduleSearch(self._key, self._library, self._child_caches, model)
            search = self._of_models.setdefault(model, new)  # another thread may have been first
        if search is not None and caller not in search.callers:
            search.callers.add(caller)
            search.offer(model, "")
        return search

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a call that cannot replay whole."""
        model = self._library.model_of(function, args)
        search = self._of_functions if model is None else self.search_for(model, FALLBACK)
        return function(*args, **kwargs) if search is None else search.run(function, args, kwargs)

    def explain(self) -> list[str]:
        return [line for each in (*self._of_models.values(), self._of_functions) for line in each.explain()]
