"""Graphs the largest parts of a model that can replay, where the whole cannot.

The search starts at the model's children. A part that cannot replay gives way to its own children, and one
that can is kept if it is measured to pay. Calls reach a part's cache only while the whole runs, and only from
the thread that runs it.
"""

from __future__ import annotations

import functools
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.facets import member_label
from cuda_graphkit.cache.checks.rules import WRAPPERS
from cuda_graphkit.cache.policy.offspring import Offspring, Subkey
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.reasons import Kind
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.duties import Library

# The whole has run several times by now, so this is no lazy set-up.
REFUSALS_OF_A_HABIT = 2
MOST_IDLE_RUNS = 2
SAMPLES = 3
MOST_TIME_TO_PAY = 0.85
MOST_MODELS = 64
OUR_KEYWORDS = frozenset({"stream", "generation"})


class Standing(Enum):
    """How far the search has got with one part."""

    TRYING = "is being tried"
    TIMING = "replays, and is being timed"
    KEPT = "replays"
    UNPAID = "runs eagerly, since a replay of it is no faster"
    SPLIT = "runs eagerly"


class Part:
    """One submodule, and what the library calls in its place."""

    def __init__(self, search: Search, path: str, module: Any) -> None:
        self.search, self.path, self.module = weakref.ref(search), path, weakref.ref(module)
        self.library, self.threads = search.library, search.threads
        self.key, self.standing = Subkey(search.key, f"`{path}`"), Standing.TRYING
        self.cache: Any = None
        self.reason: object = None
        self.idle_runs = self.refusals = self._misses = 0
        self._stopwatches: dict[bool, list[Stopwatch]] = {False: [], True: []}  # by whether it replayed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.library.unrouted(self.module())
        if threading.get_ident() not in self.threads or not OUR_KEYWORDS.isdisjoint(kwargs):
            return function(*args, **kwargs)
        if self.standing is Standing.KEPT:
            result = self.cache.run(self.key, function, *args, **kwargs)
            if self.cache._table.eager != self._misses:
                self._review()
            return result
        self.idle_runs = 0
        if self.standing in (Standing.TRYING, Standing.TIMING) and (search := self.search()) is not None:
            return self._try(search, function, args, kwargs)
        return function(*args, **kwargs)

    def _try(self, search: Search, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.cache is None:
            self.cache = search.offspring.new_cache()
            # The whole has warned, and its explain() has the rest.
            self.cache._misses.state_of(Call.of(self.key, function, (), {}, None)).history.warned = frozenset(
                Kind
            )
        table, eager, replayed = self.cache._table, *self._stopwatches.values()
        replays, is_timed_eagerly = table.checked_replays, len(eager) < len(replayed)
        stopwatch = Stopwatch(stream_handle(self.library.current_stream() or 0))
        result = (
            function(*args, **kwargs)
            if is_timed_eagerly
            else self.cache.run(self.key, function, *args, **kwargs)
        )
        stopwatch.stop()
        if is_timed_eagerly or table.checked_replays > replays:
            self.standing, self.refusals = Standing.TIMING, 0
            if len(eager) < SAMPLES:
                self._stopwatches[not is_timed_eagerly].append(stopwatch)
            self._weigh()
        else:
            self._review()
        return result

    def _weigh(self) -> None:
        eager, replayed = ([each.seconds() for each in samples] for samples in self._stopwatches.values())
        if len(eager) == SAMPLES and None not in (*eager, *replayed):
            pays = min(filter(None, replayed)) <= MOST_TIME_TO_PAY * min(filter(None, eager))
            self.standing, self._stopwatches = (
                Standing.KEPT if pays else Standing.UNPAID,
                {False: [], True: []},
            )

    def _review(self) -> None:
        """After a call that was no replay."""
        table = self.cache._table
        self._misses, state = table.eager, table.states.get(self.key)
        if state is None or (state.groups and self.standing is Standing.KEPT):
            return
        history = state.history
        self.refusals = self.refusals + 1 if history.refusal else 0
        if self.refusals >= REFUSALS_OF_A_HABIT or history.is_hopeless:
            self.standing, self.reason = Standing.SPLIT, history.why_it_never_replays()


# Another part may come across it, and then only that it is there counts.
WRAPPERS[Part] = ()


class Search:
    """The parts of one model. It holds no module."""

    def __init__(self, key: Hashable, library: Library, model: Any, offspring: Offspring) -> None:
        self.key, self.library, self.offspring = key, library, offspring
        self.threads: Counter[int] = Counter()
        self.active: list[Part] = []
        self.settled: list[Part] = []
        self._lock = threading.RLock()
        self._routed: list[tuple[Any, Part]] = []
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._add_children(model, "")

    def _add_children(self, module: Any, prefix: str) -> None:
        for name, child in self.library.parts_of(module):
            if child not in self._known:
                self._known.add(child)
                self.active.append(Part(self, functools.reduce(member_label, name.split("."), prefix), child))

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.active:
            return function(*args, **kwargs)
        thread = threading.get_ident()
        try:
            self._enter(thread)
            return function(*args, **kwargs)
        finally:
            self._leave(thread)

    def _enter(self, thread: int) -> None:
        with self._lock:
            self.threads[thread] += 1
            if not self._routed:
                self._routed = [
                    (module, each) for each in self.active if (module := each.module()) is not None
                ]
                self.library.route(self._routed)

    def _leave(self, thread: int) -> None:
        with self._lock:
            self.threads[thread] -= 1
            if self.threads[thread] <= 0:
                del self.threads[thread]
            if not self.threads:
                routed, self._routed = self._routed, []
                self.library.unroute(routed)
                self._advance()

    def _advance(self) -> None:
        for part in [
            each for each in self.active if each.standing is not Standing.KEPT or each.module() is None
        ]:
            part.idle_runs += 1
            module = part.module()
            # Its children may be called without it.
            is_passed_over = part.cache is None and part.idle_runs >= MOST_IDLE_RUNS
            if module is None or is_passed_over or part.standing in (Standing.SPLIT, Standing.UNPAID):
                self.active.remove(part)
                if part.cache is not None:
                    self.settled.append(part)
                    part.cache._misses.forget([part.key])
                if module is not None and part.standing is not Standing.UNPAID:
                    self._add_children(module, part.path)

    def explain(self) -> list[str]:
        """Numbered parts that stand alike share a line."""
        lines: dict[tuple[str, str], list[str]] = {}
        for part in (*self.settled, *self.active):
            text = part.standing.value + (f": {part.reason}" if part.reason else "")
            lines.setdefault((re.sub(r"\[\d+\]", "[*]", part.path), re.sub(r"\d+", "", text)), [text]).append(
                part.path
            )
        return [
            f"`{paths[0]}` {text}" if len(paths) == 1 else f"`{pattern}`, {len(paths)} times, {text}"
            for (pattern, _), (text, *paths) in lines.items()
        ]


class Parts:
    """One key's runner for its eager calls. A method's key serves every instance."""

    def __init__(self, key: Hashable, library: Library, offspring: Offspring) -> None:
        self.key, self.library, self.offspring = key, library, offspring
        self.searches: weakref.WeakKeyDictionary[Any, Search] = weakref.WeakKeyDictionary()
        self._started = 0

    def __call__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.library.model_of(function, args)
        search = None if model is None else self.searches.get(model)
        if search is None and model is not None and self._started < MOST_MODELS:
            self._started += 1
            search = self.searches[model] = Search(self.key, self.library, model, self.offspring)
        return function(*args, **kwargs) if search is None else search.run(function, args, kwargs)

    def explain(self) -> list[str]:
        return [line for search in list(self.searches.values()) for line in search.explain()]
