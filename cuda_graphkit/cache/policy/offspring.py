"""The caches that work for another: those of its backward passes, and of its parts."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any

from cuda_graphkit.cache.options import Options

# A tape can have many stages, and its graphs go when it does.
MOST_BACKWARD_ENTRIES = 4096


class Subkey:
    """A key in one of those caches. It equals only itself."""

    def __init__(self, parent: Hashable, name: str, is_backward: bool = False) -> None:
        self.parent, self.name, self.is_backward = parent, name, is_backward

    def __repr__(self) -> str:
        return f"{self.name} of {self.parent!r}"


class Offspring:
    """Makes them with `spawn`, which takes a cache's options."""

    def __init__(self, options: Options, spawn: Callable[..., Any]) -> None:
        self.options, self._spawn = options, spawn
        self.caches: list[Any] = []
        self._backward: dict[bool, Any] = {}
        self._ended: list[tuple[bool, Subkey]] = []  # whose tapes have gone

    def new_cache(self, **changes: Any) -> Any:
        """What is said of the function's parameters and results does not hold for its parts'."""
        own = {"copy_inputs": (), "buckets": None, "outputs": "copy"}
        self.caches.append(cache := self._spawn(**{**self.options.keywords({}), **own, **changes}))
        cache._misses.has_parts = False
        return cache

    def backward(
        self, key: Hashable, stream: int | None, stage: Callable[..., Any], is_plain: bool
    ) -> Callable[..., Any]:
        """The library's own code needs no guard, and its other threads are better left alone."""
        if is_plain not in self._backward:
            self._backward[is_plain] = self.new_cache(
                max_entries=MOST_BACKWARD_ENTRIES,
                copy_inputs="gradients",
                guard=False if is_plain else self.options.guard,
            )
            self._backward[is_plain]._misses.capturer.has_pure_calls = is_plain
        while self._ended:
            which, ended = self._ended.pop()
            self._backward[which]._misses.forget([ended])
        subkey = Subkey(key, "the backward pass", is_backward=True)
        weakref.finalize(stage, self._ended.append, (is_plain, subkey)).atexit = False
        return partial(self._backward[is_plain].run, subkey, stage, stream=stream)

    def keys_under(self, keys: Collection[Hashable]) -> Iterator[tuple[Any, Subkey]]:
        for cache in self.caches:
            yield from ((cache, each) for each in list(cache._table.states) if each.parent in keys)
