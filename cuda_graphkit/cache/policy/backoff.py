"""Spaces out the looks at a key that keeps coming to nothing."""

from __future__ import annotations

import random

PATIENCE = 8
FIRST_REST = 4
SHORTEST_LIMIT = 64
GROWTH = 4
SHARE_OF_TIME = 0.02

_jitter = random.Random(0)  # so that no cycle of calls can hide from the looks


class Backoff:
    """After enough strikes, each further one earns a rest. Rests grow until a look costs a small share."""

    def __init__(self) -> None:
        self.failures = 0
        self._length = 0
        self._is_due = False
        self._look_seconds = 0.0
        self._call_seconds = self._resting_pace = float("inf")
        self._rest_began: tuple[float, int] | None = None

    def note_overhead(self, overhead: float, function_seconds: float) -> None:
        self._look_seconds, self._call_seconds = overhead, function_seconds or self._call_seconds

    def note_miss(self, now: float) -> None:
        """A watched function runs slowly, so a rest tells better how often it is called."""
        if self._rest_began is not None:
            (began, calls), self._rest_began = self._rest_began, None
            self._resting_pace = (now - began) / calls

    def note_failure(self) -> None:
        self.failures += 1
        self._is_due = self.failures >= PATIENCE

    def calls_to_skip(self, now: float) -> int:
        """The number of calls to let pass, which is 0 unless a rest is due."""
        if not self._is_due:
            return 0
        pace = max(min(self._call_seconds, self._resting_pace), 1e-7)
        limit = max(SHORTEST_LIMIT, int(self._look_seconds / pace / SHARE_OF_TIME))
        self._is_due, self._length = False, min(max(FIRST_REST, self._length * GROWTH), limit)
        calls = self._length + _jitter.randrange(self._length // 2)
        self._rest_began = now, calls
        return calls
