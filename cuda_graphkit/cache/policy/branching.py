"""Decides how long to put up with a function whose reads keep leading to new paths."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_graphkit.cache.reasons import Refusal
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.cache.trace.trace import Break

# A resumed call costs as much as a warm-up. This many are free, and more are earned as calls go by.
FREE_RESUMPTIONS, CALLS_PER_RESUMPTION = 16, 16
MOST_TENTATIVE_WARM_UPS = 5

Path = Sequence[Break]


class Branching:
    """The record of the forks among the calls of one structure."""

    def __init__(self) -> None:
        self._debt, self._clock = 0.0, 0
        self._latest: tuple[int, int, int] | None = None

    def can_afford_resuming(self, clock: int) -> bool:
        """Count a resumed call, and return whether replays are still worth it."""
        self._debt = max(self._debt - (clock - self._clock) / CALLS_PER_RESUMPTION, 0) + 1
        self._clock = clock
        return self._debt <= FREE_RESUMPTIONS

    def has_won_twice(self, winner: Entry, first: Entry) -> bool:
        """Count a call that began in `first` and ended in `winner`. Return whether the one before did too."""
        earlier, self._latest = self._latest, (winner.info.serial, first.info.serial, first.replays)
        return earlier == self._latest


def is_tentative(path: Path, earlier: Sequence[Path]) -> bool:
    """Return whether `path` depends on a value that may never recur, and no earlier warm-up has taken it."""
    return any(each.may_vary() for each in path) and all(_first_difference(path, each) for each in earlier)


def refusal_for_changes(path: Path, earlier: Sequence[Path]) -> Refusal | None:
    """Refuse a tentative path if it is the last of too many."""
    changed = _first_difference(path, earlier[-1]) if len(earlier) + 1 >= MOST_TENTATIVE_WARM_UPS else None
    return None if changed is None else changed.refusal_for_changes()


def _first_difference(path: Path, other: Path) -> Break | None:
    """Compare the breaks that may vary. The shorter path may have left a loop sooner."""
    pairs = zip(*([each for each in breaks if each.may_vary()] for breaks in (path, other)), strict=False)
    return next((one for one, earlier in pairs if not one.is_like(earlier)), None)
