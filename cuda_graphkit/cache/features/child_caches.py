"""The caches that a cache makes for its functions' backward passes, decoding steps and submodules."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any, Protocol

from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table._table import KeyState

# A backward graph is dropped along with its forward graph, so the parent's limit is the one that counts.
MOST_BACKWARD_ENTRIES = 4096


class ChildKey:
    """A key in a child cache, which equals only itself. `parent` is its key in the parent cache."""

    def __init__(self, parent: Hashable, name: str) -> None:
        self.parent, self.name = parent, name

    def __repr__(self) -> str:
        return f"{self.name} of {self.parent!r}"


def name_of_graphs(call: Call) -> str:
    """Return the name under which reports list this call's graphs."""
    if isinstance(call.key, ChildKey):
        return repr(call.key)
    function = call.function.func if isinstance(call.function, partial) else call.function
    return str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]


class ChildCache(Protocol):
    """The operations that a parent needs of a child cache. A child never falls back to submodules."""

    @property
    def stats(self) -> Any: ...

    def run(self, key: Hashable, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...

    def graphs(self, key: Hashable) -> list[Any]: ...

    def eager_calls(self) -> int:
        """Return how many calls have run without a graph. This is cheaper than `stats`."""

    def replays(self) -> int:
        """Return how many calls have been replayed. This is cheaper than `stats`."""

    def decoding_replays(self) -> int:
        """Return how many of those were decoding steps, which have a cache of their own."""

    def known_keys(self) -> list[Any]:
        """Return the keys that the cache has seen and not forgotten."""

    def state_of(self, key: Hashable) -> KeyState | None:
        """Return the key's entries and the history of its misses."""

    def add_submodule(self, key: Hashable, function: Callable[..., Any]) -> None:
        """Mark this key as a submodule's. It gives no warnings, because its model's explain() covers it."""

    def forget(self, key: Hashable) -> None:
        """Drop the key's graphs, without waiting for their launches."""


class ChildCaches:
    """Owns the caches for one cache's backward passes and submodules.

    `make_cache` takes `has_pure_calls` and GraphCache's options.
    """

    def __init__(self, options: Options, make_cache: Callable[..., ChildCache]) -> None:
        self._options, self._make_cache = options, make_cache
        self.caches: list[ChildCache] = []
        self._backward: dict[bool, ChildCache] = {}  # by whether the passes are pure
        # A finaliser can run inside a capture, so it only queues the keys whose tapes have gone.
        self._ended: list[tuple[bool, ChildKey]] = []

    def new_cache(self, has_pure_calls: bool = False, **changes: Any) -> ChildCache:
        """Make a cache with the parent's options, except those that describe parameters and results."""
        defaults = {"copy_inputs": (), "buckets": None, "outputs": "copy"}
        cache = self._make_cache(has_pure_calls, **{**self._options.keywords({}), **defaults, **changes})
        self.caches.append(cache)
        return cache

    def cache_backward(
        self, key: Hashable, stream: int | None, backward: Callable[..., Any], is_pure: bool
    ) -> Callable[..., Any]:
        """Return `backward` behind a cache that copies in its `gradients` argument.

        A pure pass runs only the array library's own code, which never leaves the captured stream.
        The caller holds the capture lock.
        """
        if is_pure not in self._backward:
            self._backward[is_pure] = self.new_cache(
                is_pure,
                max_entries=MOST_BACKWARD_ENTRIES,
                copy_inputs="gradients",
                guard=False if is_pure else self._options.guard,
            )
        while self._ended:
            was_pure, ended = self._ended.pop()
            self._backward[was_pure].forget(ended)
        cache, child_key = self._backward[is_pure], ChildKey(key, "the backward pass")
        weakref.finalize(backward, self._ended.append, (is_pure, child_key)).atexit = False
        return partial(cache.run, child_key, backward, stream=stream)

    def keys_under(self, keys: Collection[Hashable]) -> Iterator[tuple[ChildCache, ChildKey]]:
        """Yield each child key that belongs to one of the parent's `keys`, after its cache."""
        for cache in self.caches:
            yield from ((cache, each) for each in cache.known_keys() if each.parent in keys)
