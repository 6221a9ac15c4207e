"""Bounds the time of warm-ups and captures, so that changing calls are never much slower than eager."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from time import perf_counter

from cuda_graphkit.cache.table._table import Table

SHARE_OF_TIME = 0.1
# The share of a traced run's time that each replay is taken to save. Tracing slows a run, so this is low.
SHARE_SAVED = 0.25
# Small functions are traced and captured in milliseconds, and this lets them have several graphs at once.
ALLOWANCE_SECONDS = 0.1
MOST_SAVED_SECONDS = 10.0
SECONDS_BETWEEN_COUNTS = 0.005  # of the replays, since a model can have hundreds of child caches
MOST_KINDS, FREE_ATTEMPTS = 16, 3  # A warm-up, a capture, and another once its arrays are seen to move.


def price_of_a_guess(warm_up_seconds: float) -> float:
    """Return the balance at which to warm up a call that may never recur. A slow one waits until it does."""
    return warm_up_seconds if warm_up_seconds <= ALLOWANCE_SECONDS / 2 else math.inf


class Savings:
    """Estimates the time that one cache's replays have saved."""

    def __init__(self, table: Table) -> None:
        self._table, self._counted_replays = table, 0
        self.traced_seconds = 0.0  # of the function, in the cache's latest capture

    def take(self) -> float:
        """Return the seconds that have been saved since the last time."""
        replays = self._table.checked_replays + self._table.bypassed_replays
        count, self._counted_replays = replays - self._counted_replays, replays
        return SHARE_SAVED * count * self.traced_seconds


class TimeBudget:
    """The seconds that a cache and its children may still spend. One attempt can overdraw it.

    It earns a share of all the time that it does not spend, and what replays save. It is not charged until a
    key goes beyond its first graph, or a submodule is warmed up after any key has a graph.
    """

    def __init__(self) -> None:
        self._balance, self._updated = ALLOWANCE_SECONDS, perf_counter()
        self._counted = -math.inf
        # A WeakSet would raise if another thread added a child cache during a count.
        self._savings: list[weakref.ref[Savings]] = []
        self.is_in_use = self.has_graph = False

    def savings_of(self, table: Table) -> Savings:
        """Credit the replays in `table`, for as long as the caller keeps the result."""
        self._savings.append(weakref.ref(savings := Savings(table)))
        return savings

    def balance(self) -> float:
        now = perf_counter()
        earned, self._updated = SHARE_OF_TIME * (now - self._updated) * self.is_in_use, now
        if now - self._counted >= SECONDS_BETWEEN_COUNTS:
            self._counted = now
            earned += sum(savings.take() for each in self._savings if (savings := each()))
        self._balance = min(self._balance + earned, ALLOWANCE_SECONDS + MOST_SAVED_SECONDS)
        return self._balance

    def charge(self, seconds: float) -> None:
        self._balance, self.is_in_use = self.balance() - (1 + SHARE_OF_TIME) * seconds, True


class Repertoire:
    """Counts one key's misses by their hash, to notice when its calls have settled on a few kinds.

    Their graphs are nearly sure to pay, and their cost is bounded, so they need not wait for the budget.
    """

    def __init__(self) -> None:
        self._misses: Counter[int] = Counter()
        self._free_attempts: Counter[int] = Counter()

    def note_miss(self, kind: int) -> None:
        if len(self._misses) <= MOST_KINDS:
            self._misses[kind] += 1

    def take_free_attempt(self, kind: int) -> bool:
        """Return whether a call of this kind may be warmed up or captured for nothing, and count that."""
        counts = list(self._misses.values())
        # The share of the calls whose kind has come only once estimates how often a new kind will come.
        has_settled = len(counts) <= MOST_KINDS and counts.count(1) * MOST_KINDS <= sum(counts)
        is_free = has_settled and self._misses[kind] > 1 and self._free_attempts[kind] < FREE_ATTEMPTS
        if is_free:
            self._free_attempts[kind] += 1
        return is_free
