"""Decides when a capture is worth its cost, and which entry is evicted to make room for it."""

from __future__ import annotations

import heapq
import itertools
import weakref
from collections import Counter
from collections.abc import Callable

from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.policy.candidates import Recurrence
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.interop.base import Region

# A capture, its executable and its memory pool cost as much as several eager runs.
REPLAYS_TO_REPAY = 16
TOLERATED_WASTE = 8
LONGEST_DELAY = 256


def footprint_of(entry: Entry) -> Regions:
    return entry.resources.footprint


class Admission:
    """Tracks one cache's entries by age and size, and counts the captures and warm-ups that were wasted."""

    def __init__(self, max_entries: int) -> None:
        self.max_entries = max_entries
        self.entries: set[Entry] = set()
        self.bytes = self.wasted = self.latest_growth = 0
        self._users: Counter[Region] = Counter()
        self.latest: Callable[[], Entry | None] = lambda: None
        self._by_age: list[tuple[int, int, weakref.ref[Entry]]] = []
        self._order = itertools.count()

    def add(self, entry: Entry) -> None:
        self.entries.add(entry)
        before, self.bytes = self.bytes, self.bytes_with(footprint_of(entry))
        self._users.update(footprint_of(entry))
        self.latest, self.latest_growth = weakref.ref(entry), self.bytes - before
        if len(self._by_age) > 2 * len(self.entries) + 64:
            self._by_age = sorted(item for item in self._by_age if item[2]() in self.entries)
        heapq.heappush(self._by_age, (entry.last_used, next(self._order), weakref.ref(entry)))

    def remove(self, entry: Entry) -> None:
        self.entries.remove(entry)
        self._users -= Counter(footprint_of(entry))
        self.bytes = Regions(self._users).size()

    def bytes_with(self, footprint: Regions) -> int:
        """Return the bytes that the entries would hold with `footprint`. Shared bytes count once."""
        is_known = all(region in self._users for region in footprint)
        return self.bytes if is_known else Regions([*self._users, *footprint]).size()

    def note_loss(self, entry: Entry) -> None:
        self.wasted = self.wasted + 1 if entry.replays < REPLAYS_TO_REPAY else self.wasted // 2

    def note_unused_warm_up(self) -> None:
        self.wasted += 1

    def oldest(self) -> Entry | None:
        """Return the least recently used entry. A hit only sets `last_used`, so the heap is updated here."""
        while self._by_age:
            stamp, order, reference = self._by_age[0]
            entry = reference()
            if entry is None or entry not in self.entries:
                heapq.heappop(self._by_age)
            elif entry.last_used == stamp:
                return entry
            else:
                heapq.heapreplace(self._by_age, (entry.last_used, order, reference))
        return None

    def delay(self, recurrence: Recurrence, max_bytes: int | None) -> str | None:
        """Return why this call should not be warmed up or captured yet, or None if it should."""
        is_full = len(self.entries) >= self.max_entries or (
            max_bytes is not None and self.bytes + self.latest_growth > max_bytes
        )
        victim = self.oldest() if is_full else None
        # Plain LRU would evict each member of a long cycle just before its next use.
        if victim is not None and victim.last_used > recurrence.last_seen:
            recurrence.streak = 0
            return "the cache is full of entries that are used more often. Raise its bounds, or use buckets"
        latest = self.latest()
        if latest is not None and latest.replays >= REPLAYS_TO_REPAY:
            self.wasted, self.latest = 0, lambda: None
        recurrence.streak += 1
        if (
            recurrence.streak < LONGEST_DELAY
            and recurrence.streak.bit_length() <= self.wasted - TOLERATED_WASTE
        ):
            return "recent captures were dropped before they had repaid their cost"
        return None
