"""Replays the largest submodules that can be replayed, when a model cannot be as a whole.

The search starts at the model's children. A child that cannot replay is replaced by its own children. One
that can is timed against eager, and is kept if it is faster. Each submodule has a cache of its own. Calls are
routed to it only while the graphed model is running, and only from a thread that is running it.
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
MOST_RUNS_WITHOUT_A_CALL = 2
TIMED_CALLS = 3
MOST_SHARE_OF_EAGER_TIME = 0.85
MOST_MODELS = 64
CACHE_KEYWORDS = frozenset({"stream", "generation"})


class Status(Enum):
    """How far the search has got with one submodule. The values are phrases for `explain()`."""

    TRYING = "is being tried"
    TIMING = "replays, and is being timed"
    KEPT = "replays"
    NO_FASTER = "runs eagerly, since a replay of it is no faster"
    REFUSED = "runs eagerly"


class ThreadState(threading.local):
    """`is_routed` is True while the thread runs a search's model, outside its cached submodules."""

    is_routed = False


class Submodule:
    """The callable that takes one submodule's calls. It decides whether to replay them."""

    def __init__(self, search: SubmoduleSearch, path: str, module: Any) -> None:
        self.path, self.module = path, weakref.ref(module)
        self.key, self.status = ChildKey(search.key, f"`{path}`"), Status.TRYING
        self.cache: ChildCache | None = None  # made by the first call
        self.reason: object = None
        self.runs_without_a_call = 0
        self._library, self._thread, self._child_caches = search.library, search.thread, search.child_caches
        self._refusals = self._eager_calls = 0
        self._eager_times: list[Stopwatch] = []
        self._replay_times: list[Stopwatch] = []
        self._trial_lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._library.unrouted(self.module())
        if not self._thread.is_routed or not CACHE_KEYWORDS.isdisjoint(kwargs):
            return function(*args, **kwargs)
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
            cache.mute(self.key, function)  # the model has already warned, and its explain() has the details
        replays, times_eager = cache.replays(), len(self._eager_times) < len(self._replay_times)
        stopwatch = Stopwatch(stream_handle(self._library.current_stream() or 0))
        result = function(*args, **kwargs) if times_eager else cache.run(self.key, function, *args, **kwargs)
        stopwatch.stop()
        if times_eager or cache.replays() > replays:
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
        self._eager_calls, state = cache.eager_calls(), cache.state_of(self.key)
        if state is None or (state.groups and self.status is Status.KEPT):
            return
        history = state.history
        self._refusals = self._refusals + 1 if history.refusal else 0
        if self._refusals >= MOST_REFUSALS or history.never_replays:
            self.status, self.reason = Status.REFUSED, history.why_it_never_replays()


# A routed Submodule is an attribute of the user's module, and another thread's snapshot must not enter it.
OPAQUE_TYPES.add(Submodule)


class SubmoduleSearch:
    """Routes and tries the submodules of one model. Between calls it holds no module alive."""

    def __init__(self, key: Hashable, library: Library, model: Any, child_caches: ChildCaches) -> None:
        self.key, self.library, self.child_caches = key, library, child_caches
        self.thread = ThreadState()
        self._active: list[Submodule] = []
        self._given_up: list[Submodule] = []
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._runs: set[object] = set()  # one token for each call of the model that is under way
        self._routed: dict[Submodule, Any] = {}
        self._add_children(model, "")

    def _add_children(self, module: Any, prefix: str) -> None:
        for name, child in self.library.submodules_of(module):
            if child not in self._seen:
                self._seen.add(child)
                path = functools.reduce(member_label, name.split("."), prefix)
                self._active.append(Submodule(self, path, child))

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model eagerly, with the calls of its submodules routed to their caches."""
        if not self._active:
            return function(*args, **kwargs)
        token, was_routed, offered = object(), self.thread.is_routed, list(self._active)
        try:
            with self._lock:
                self._runs.add(token)
                self._update_routes()
            self.thread.is_routed = True
            return function(*args, **kwargs)
        finally:
            self.thread.is_routed = was_routed
            with self._lock:
                self._runs.discard(token)
                self._advance(offered)
                self._update_routes()

    def _update_routes(self) -> None:
        active = self._active if self._runs else ()
        wanted = {each: module for each in active if (module := each.module()) is not None}
        self.library.unroute([(module, each) for each, module in self._routed.items() if each not in wanted])
        self.library.route([(module, each) for each, module in wanted.items() if each not in self._routed])
        self._routed = wanted

    def _advance(self, offered: Iterable[Submodule]) -> None:
        """After a run, drop the submodules that will not replay, and go on to their children."""
        for submodule in offered:
            module, status = submodule.module(), submodule.status
            if (status is Status.KEPT and module is not None) or submodule not in self._active:
                continue
            submodule.runs_without_a_call += submodule.cache is None
            # The model may call the children of a submodule that it never calls itself.
            is_unused = submodule.runs_without_a_call >= MOST_RUNS_WITHOUT_A_CALL
            if module is None or is_unused or status in (Status.REFUSED, Status.NO_FASTER):
                self._active.remove(submodule)
                if submodule.cache is not None:
                    self._given_up.append(submodule)
                    submodule.cache.forget(submodule.key)
                if module is not None and status is not Status.NO_FASTER:
                    self._add_children(module, submodule.path)

    def explain(self) -> list[str]:
        """Describe each submodule's status. Numbered ones with the same status share a line."""
        lines: dict[tuple[str, str], list[str]] = {}
        for each in (*self._given_up, *self._active):
            text = each.status.value + (f": {each.reason}" if each.reason else "")
            group = re.sub(r"\[\d+\]", "[*]", each.path), re.sub(r"\d+", "", text)
            lines.setdefault(group, [text]).append(each.path)
        return [
            f"`{paths[0]}` {text}" if len(paths) == 1 else f"`{pattern}`, {len(paths)} times, {text}"
            for (pattern, _), (text, *paths) in lines.items()
        ]


class SubmoduleFallback:
    """Runs the eager calls of one key, with a search for each model. A method's key serves many models."""

    def __init__(self, key: Hashable, library: Library, child_caches: ChildCaches) -> None:
        self._key, self._library, self._child_caches = key, library, child_caches
        self._searches: weakref.WeakKeyDictionary[Any, SubmoduleSearch] = weakref.WeakKeyDictionary()
        self._started = 0

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self._library.model_of(function, args)
        search = None if model is None else self._searches.get(model)
        if search is None and model is not None and self._started < MOST_MODELS:
            self._started += 1
            new = SubmoduleSearch(self._key, self._library, model, self._child_caches)
            search = self._searches.setdefault(model, new)  # another thread may have been first
        return function(*args, **kwargs) if search is None else search.run(function, args, kwargs)

    def explain(self) -> list[str]:
        return [line for search in list(self._searches.values()) for line in search.explain()]
