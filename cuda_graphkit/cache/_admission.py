"""Decides when a capture is worth its cost, and which entry makes room for it."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections.abc import Callable

from cuda_graphkit.cache._entry import Entry

# A capture, its executable and its memory pool cost as much as several eager runs.
REPLAYS_TO_REPAY = 16
TOLERATED_WASTE = 8
MOST_PATIENCE = 256


def watch(value: object, on_death: Callable[[object], None] | None = None) -> Callable[[], object]:
    """Hold an object so that another cannot take its address unnoticed: weakly, if it allows that."""
    try:
        return weakref.ref(value, on_death)
    except TypeError:
        return lambda: value


class Sighting:
    """Properties that have been seen, and not captured."""

    streak = attempts = wait = 0
    refusal: str | None = None
    watchers: list[Callable[[], object]] | None = None

    def __init__(self, last_seen: int) -> None:
        self.last_seen = last_seen

    def is_warm(self) -> bool:
        """Whether an eager run with these very objects has been examined."""
        return self.watchers is not None and all(watcher() is not None for watcher in self.watchers)

    def postpone(self) -> None:
        self.wait = min(2**self.attempts - 1, MOST_PATIENCE)
        self.attempts = min(self.attempts + 1, 16)


class Admission:
    def __init__(self, max_entries: int) -> None:
        self.max_entries = max_entries
        self.entries: set[Entry] = set()
        self.bytes = self.wasted = self.latest_size = 0
        self._latest: Callable[[], Entry | None] = lambda: None
        self._by_age: list[tuple[int, int, weakref.ref[Entry]]] = []
        self._order = itertools.count()

    def add(self, entry: Entry) -> None:
        self.entries.add(entry)
        self.bytes += entry.size
        self._latest, self.latest_size = weakref.ref(entry), entry.size
        if len(self._by_age) > 2 * len(self.entries) + 64:
            self._by_age = sorted(item for item in self._by_age if item[2]() in self.entries)
        heapq.heappush(self._by_age, (entry.last_used, next(self._order), weakref.ref(entry)))

    def remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self.bytes -= entry.size

    def note_loss(self, entry: Entry) -> None:
        self.wasted = self.wasted + 1 if entry.replays < REPLAYS_TO_REPAY else self.wasted // 2

    def oldest(self) -> Entry | None:
        """The least recently used entry. Hits only stamp their entry, so the heap catches up here."""
        while self._by_age:
            stamp, order, reference = self._by_age[0]
            entry = reference()
            if entry is None or not entry.alive:
                heapq.heappop(self._by_age)
            elif entry.last_used == stamp:
                return entry
            else:
                heapq.heapreplace(self._by_age, (entry.last_used, order, reference))
        return None

    def refusal(self, sighting: Sighting, max_bytes: int | None) -> str | None:
        """Why not to capture these properties yet."""
        is_full = len(self.entries) >= self.max_entries or (
            max_bytes is not None and self.bytes + self.latest_size > max_bytes
        )
        victim = self.oldest() if is_full else None
        # Plain LRU would evict each member of a long cycle just before its next use.
        if victim is not None and victim.last_used > sighting.last_seen:
            sighting.streak = 0
            return (
                "the cache is full of entries that are used more often. Raise its bounds, or use copy_inputs"
            )
        latest = self._latest()
        if latest is not None and latest.replays >= REPLAYS_TO_REPAY:
            self.wasted = 0
        sighting.streak += 1
        if sighting.streak < MOST_PATIENCE and sighting.streak.bit_length() <= self.wasted - TOLERATED_WASTE:
            return "recent captures were dropped before they had repaid their cost. See copy_inputs"
        return None
