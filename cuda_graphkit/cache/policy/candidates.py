"""The calls that have been seen or warmed up, and may be captured when they recur."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda_graphkit.cache.capture.warm_up import WarmUpResult
from cuda_graphkit.cache.policy.branching import Path
from cuda_graphkit.cache.policy.check_cost import CheckCost
from cuda_graphkit.cache.policy.placement import Choice, Placement
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table._table import Entry

MOST_ALIKE = 8
LONGEST_WAIT = 4096
# A failure of these kinds says nothing about the function.
TRANSIENT_KINDS = (Kind.DRIVER, Kind.DISTURBED, Kind.OUT_OF_MEMORY, Kind.RAISED, Kind.FREED)

_serials = itertools.count()


class Hashes(NamedTuple):
    """A key's serial number, and the hashes of a call under it."""

    key: int
    structure: int
    identity: int


class Recurrence:
    """Counts the repeats of one call, which is known only by its hashes."""

    streak = warm_ups = 0  # `streak` counts the repeats that have asked for admission
    refusals = state_changes = 0  # how many warm-ups in a row have ended with one
    failed_warm_up: WarmUpResult | None = None  # the latest, once either count is too high

    def __init__(self, last_seen: int) -> None:
        self.last_seen = last_seen


class Candidate:
    """The result of a warm-up, and the record of the attempts to capture the calls that match it."""

    def __init__(self, hashes: Hashes, warm_up: WarmUpResult, earlier: Candidate | None = None) -> None:
        self.hashes, self.warm_up = hashes, warm_up
        self.refusal = warm_up.refusal
        self.is_reported = False
        self.is_speculative = False  # the call was new or has been captured, so dropping this is no waste
        self.serial, self.placement = next(_serials), Placement(warm_up.arrays, warm_up.fixed_memory)
        self.stopwatch: Stopwatch | None = None
        self.check_cost = CheckCost()
        self._captured: dict[int, tuple[weakref.ref[Entry], frozenset[int]]] = {}  # by address key
        self.failures: int = earlier.failures if earlier else 0
        # The paths of its warm-ups so far, while none has recurred.
        self.paths: list[Path] = []
        if warm_up.is_tentative:
            self.paths = [*(earlier.paths if earlier else ()), warm_up.trace.breaks]
        self.wait = 0
        if self.refusal is not None and (earlier is not None or not self.refusal.kind.may_be_set_up):
            self.failures += 1
            self.postpone(self.refusal)

    def hashes_of(self, choice: Choice) -> Hashes:
        """Return the hashes under which the calls with this choice's addresses are counted."""
        return Hashes(self.hashes.key, self.serial, choice.address_key)

    def note_capture(self, choice: Choice, entry: Entry) -> None:
        self._captured = {
            address_key: each for address_key, each in self._captured.items() if each[0]() is not None
        }
        self._captured[choice.address_key] = weakref.ref(entry), choice.copied

    def entry_at(self, choice: Choice) -> Entry | None:
        entry = self._captured[choice.address_key][0]() if choice.address_key in self._captured else None
        return None if entry is None or entry.program.is_retired else entry

    def should_have_matched(self, choice: Choice) -> bool:
        """Return whether an entry exists for this call. It missed, so it guards more than the warm-up saw."""
        return self.entry_at(choice) is not None and choice.copied <= self._captured[choice.address_key][1]

    def postpone(self, refusal: Refusal) -> None:
        """Record a refusal, and lengthen the number of matching calls to skip before the next attempt."""
        self.refusal = refusal
        self.wait = min(4**self.failures - (refusal.kind in TRANSIENT_KINDS), LONGEST_WAIT)
        self.failures = min(self.failures + 1, 8)

    def is_due_for_a_try(self, is_strict: bool) -> bool:
        """Count this call, and return whether to try it. A strict cache does not repeat a refused warm-up."""
        if self.refusal is None:
            return True
        may_be_temporary = self.refusal.kind.may_be_temporary or self.warm_up.guards is None
        if may_be_temporary and not self.wait and not (is_strict and self.failures and self.warm_up.refusal):
            return True
        self.wait = max(self.wait - 1, 0)
        return False


class Candidates:
    """One cache's candidates and recurrences. Both are bounded, and the oldest go first."""

    def __init__(self, most_candidates: int, most_recurrences: int, on_unused: Callable[[], object]) -> None:
        self.most_candidates, self.most_recurrences = most_candidates, most_recurrences
        self.on_unused = on_unused
        self._all: dict[Candidate, None] = {}
        self._groups: dict[tuple[int, int], list[Candidate]] = {}
        self._recurrences: dict[Hashes, Recurrence] = {}

    def recurrence(self, hashes: Hashes) -> Recurrence | None:
        return self._recurrences.get(hashes)

    def note_first(self, hashes: Hashes, recurrence: Recurrence) -> Recurrence:
        if len(self._recurrences) >= self.most_recurrences:
            items = list(self._recurrences.items())
            self._recurrences = dict(itertools.islice(items, len(items) // 2, None))
        return self._recurrences.setdefault(hashes, recurrence)

    def match(self, hashes: Hashes, call: Call) -> tuple[Candidate | None, tuple[Any, ...]]:
        """Return the candidate whose guards hold, and the call's arrays in the order of its placement."""
        group = self._groups.get(hashes[:2], [])[::-1]
        same = [each for each in group if each.hashes == hashes]
        for candidate in same + [each for each in group if each.hashes != hashes][:MOST_ALIKE]:
            guards = candidate.warm_up.guards
            if guards is None and candidate.hashes == hashes:
                return candidate, ()
            if guards is not None and (arrays := guards.operands_for(call)) is not None:
                return candidate, arrays
        return None, ()

    def add(self, candidate: Candidate) -> None:
        same = [
            each for each in self._groups.get(candidate.hashes[:2], ()) if each.hashes == candidate.hashes
        ]
        if len(same) >= MOST_ALIKE:
            self.remove(same[0])
        if len(self._all) >= self.most_candidates:
            self.remove(oldest := next(iter(self._all)))
            if not oldest.is_speculative:
                self.on_unused()
        self._all[candidate] = None
        self._groups.setdefault(candidate.hashes[:2], []).append(candidate)

    def remove(self, candidate: Candidate) -> None:
        if candidate in self._all:
            del self._all[candidate]
            group = self._groups[candidate.hashes[:2]]
            group.remove(candidate)
            if not group:
                del self._groups[candidate.hashes[:2]]

    def forget(self, keys: set[int]) -> None:
        for candidate in [each for each in self._all if each.hashes.key in keys]:
            self.remove(candidate)
