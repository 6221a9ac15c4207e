"""Limits the time that is spent on a key whose warm-ups and captures keep failing."""

from __future__ import annotations

import random

TOLERATED_FAILURES = 8
FIRST_SKIP = 4
SHORTEST_LIMIT = 64
GROWTH = 4
SHARE_OF_TIME = 0.02

_jitter = random.Random(0)  # so that the attempts do not always fall on one call of a cycle


class Backoff:
    """After repeated failures, skips calls between attempts, until those take a small share of the time."""

    def __init__(self) -> None:
        self.failures = 0
        self._length = 0
        self._is_due = False
        self._attempt_seconds = 0.0
        self._call_seconds = self._seconds_per_skip = float("inf")
        self._skip_began: tuple[float, int] | None = None

    def note_overhead(self, overhead: float, function_seconds: float) -> None:
        self._attempt_seconds, self._call_seconds = overhead, function_seconds or self._call_seconds

    def note_miss(self, now: float) -> None:
        """Measure the time between calls over the skipped ones, since tracing slows the others down."""
        if self._skip_began is not None:
            (began, calls), self._skip_began = self._skip_began, None
            self._seconds_per_skip = (now - began) / calls

    def note_failure(self) -> None:
        self.failures += 1
        self._is_due = self.failures >= TOLERATED_FAILURES

    def calls_to_skip(self, now: float) -> int:
        """Return how many calls should run eagerly before the next attempt, which is usually 0."""
        if not self._is_due:
            return 0
        pace = max(min(self._call_seconds, self._seconds_per_skip), 1e-7)
        limit = max(SHORTEST_LIMIT, int(self._attempt_seconds / pace / SHARE_OF_TIME))
        self._is_due, self._length = False, min(max(FIRST_SKIP, self._length * GROWTH), limit)
        calls = self._length + _jitter.randrange(self._length // 2)
        self._skip_began = now, calls
        return calls
