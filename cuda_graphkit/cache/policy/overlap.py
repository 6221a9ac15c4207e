"""``overlap=True``: tries a wide graph against the plain one, and keeps the faster.

1. A call is captured as usual. That graph shows which kernels are eager's, and how much memory they need.
2. Its first replay captures it again, with its operators watched, and lays its nodes out in lanes.
3. The following calls take turns on the two, and are timed. Each call runs once.
4. The wide graph takes the plain one's place, or is dropped.
"""

from __future__ import annotations

import math
import statistics
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from cuda_graphkit.cache.capture.widening import Widening
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.policy.admission import footprint_of
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.table._states import KeyState, Variant
from cuda_graphkit.cache.table.history import History

MOST_MEMORY = 2  # times the plain graph's temporaries
# The shares of those that may lie idle. The allocator rounds up, so a capture can overshoot and try the next.
SPARE_SHARES = (0.75, 0.3, 0.1)
MOST_DEPTH = 0.98
LAPS = 7
LEAST_GAIN = 1.03
MOST_NAMED_BARRIERS = 5
MOST_FINDINGS = 1024


class Phase(Enum):
    """How far a trial has got."""

    CAPTURE = auto()
    RACE = auto()
    WON = auto()
    LOST = auto()


def seconds_of(laps: Sequence[Stopwatch]) -> float | None:
    """On the host or the device, whichever is slower. A full queue can only add to the host's."""
    on_device = [seconds for each in laps if (seconds := each.device_seconds()) is not None]
    if len(on_device) < len(laps):
        return None
    return max(min(each.host_seconds for each in laps), statistics.median(on_device))


@dataclass
class Findings:
    """What trials have shown about a key's calls of one structure. It outlasts their graphs."""

    shares: list[float] = field(default_factory=lambda: list(SPARE_SHARES))  # those still to try
    plain_bytes: float = math.inf  # the least, since a later capture may find larger blocks in its pool
    growth: weakref.WeakKeyDictionary[Pool, int] = field(default_factory=weakref.WeakKeyDictionary)
    defeat: str | None = None
    gain: float | None = None
    depths: tuple[int, int] | None = None
    barriers: Counter[str] = field(default_factory=Counter)

    def note_rival(self, resources: GraphResources) -> None:
        self.growth[resources.pool] = self.growth.get(resources.pool, 0) + resources.added_bytes

    def has_overfilled(self, pool: Pool) -> bool:
        """What rivals add to a pool stays in it, even after they have gone."""
        return self.growth.get(pool, 0) > (MOST_MEMORY - 1) * self.plain_bytes

    def describe(self) -> Iterator[str]:
        from cuda_graphkit.document._names import short_kernel_name

        if self.depths is None:
            return
        yield "depth {:,} before and {:,} after".format(*self.depths)
        if self.gain is not None:
            yield f"{self.gain:.2f}x as fast"
        most = self.barriers.most_common(MOST_NAMED_BARRIERS)
        # An operator's name has its namespace, and a kernel's is mangled.
        short = ((name if "::" in name else short_kernel_name(name), count) for name, count in most)
        names = ", ".join(f"{name} ({count})" for name, count in short)
        yield f"barriers: {self.barriers.total()}, such as {names}" if most else "no barriers"


class Trial:
    """One plain variant's, which refers to it. It owns the wide `rival` until that has won or lost."""

    def __init__(self, plain: Variant, history: History) -> None:
        if len(history.overlap_findings) >= MOST_FINDINGS:
            history.overlap_findings.clear()
        self.findings: Findings = history.overlap_findings.setdefault(plain.structure, Findings())
        self.findings.plain_bytes = min(self.findings.plain_bytes, footprint_of(plain).size())
        self.lock = threading.Lock()
        self.restart()
        if plain.guards is None:
            self.lose("with check='graph' no graph is kept for long")
        elif self.findings.defeat is not None:
            self.phase = Phase.LOST

    def restart(self) -> None:
        self.phase = Phase.CAPTURE
        self.rival: Variant | None = None
        self._laps: tuple[list[Stopwatch], list[Stopwatch]] = [], []  # the plain graph's, and the rival's

    def is_open(self) -> bool:
        return self.phase in (Phase.CAPTURE, Phase.RACE)

    def widening(self, earlier: Variant) -> Widening:
        spare_bytes = int(self.findings.shares[0] * self.findings.plain_bytes)
        return Widening(earlier.program.holder.resources, spare_bytes)

    def enter(self, rival: Variant, widening: Widening, has_room: bool) -> None:
        findings, (before, after) = self.findings, widening.depths
        findings.depths, findings.barriers = widening.depths, widening.barriers
        has_room &= not findings.has_overfilled(rival.program.holder.resources.pool)
        if after > MOST_DEPTH * before:
            self.lose("too few of its nodes are independent")
        elif has_room and footprint_of(rival).size() <= MOST_MEMORY * findings.plain_bytes:
            self.rival, self.phase = rival, Phase.RACE
        elif len(findings.shares) > 1:
            del findings.shares[0]
        else:
            self.lose("a wide graph would take too much memory")

    def lose(self, reason: str) -> None:
        self.restart()
        self.phase, self.findings.defeat = Phase.LOST, reason

    def is_rivals_turn(self) -> bool:
        return len(self._laps[1]) < len(self._laps[0])

    def wants_laps(self) -> bool:
        return self.phase is Phase.RACE and len(self._laps[1]) < LAPS

    def add_lap(self, stopwatch: Stopwatch) -> None:
        self._laps[self.is_rivals_turn()].append(stopwatch)

    def take_winner(self) -> Variant | None:
        """The rival, if it has won just now. The verdict waits until the device has got through all laps."""
        if self.phase is not Phase.RACE or self.wants_laps():
            return None
        plain, wide = map(seconds_of, self._laps)
        if plain is None or wide is None:
            return None
        gain = self.findings.gain = None if math.isinf(plain + wide) else plain / wide
        if gain is None or gain < LEAST_GAIN:
            self.lose("the wide graph was not clearly faster")
            return None
        winner = self.rival
        self.restart()
        self.phase = Phase.WON
        return winner

    def explain(self) -> str:
        standing = {Phase.WON: "in use", Phase.LOST: f"not used, since {self.findings.defeat}"}
        return "; ".join([standing.get(self.phase, "being tried"), *self.findings.describe()])


def standings(state: KeyState) -> list[str]:
    return [each.trial.explain() for each in state.variants() if each.trial is not None]
