"""``overlap=True``: tries a wide graph against the plain one, and keeps the faster.

1. A call is captured as usual. That graph shows which kernels are eager's, and how much memory they need.
2. Its first replay captures it again, with its operators watched, and drops the edges that are not needed.
3. The following calls take turns on the two, and are timed. Each call runs once.
4. The wide graph takes the plain one's place, or is dropped.
"""

from __future__ import annotations

import statistics
import threading
from collections import Counter
from enum import Enum, auto
from typing import Any, NamedTuple

from cuda_graphkit._demangle import short_name
from cuda_graphkit.cache.capture.widening import Widening
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.policy.admission import footprint_of
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.table._states import Variant
from cuda_graphkit.graph._stream import is_being_captured

MOST_MEMORY = 2  # times the plain graph's temporaries
# The shares of those that may lie idle. The allocator rounds up, so a capture can overshoot and try the next.
SPARE_SHARES = (0.75, 0.3, 0.1)
MOST_DEPTH = 0.98
LAPS = 7
LEAST_GAIN = 1.03
MOST_NAMED_BARRIERS = 5


class Phase(Enum):
    """How far a trial has got."""

    CAPTURE = auto()
    RACE = auto()
    WON = auto()
    LOST = auto()


class Lap(NamedTuple):
    """What one call of a race launches. Its stopwatch is running."""

    variant: Variant
    operands: tuple[Any, ...]
    stopwatch: Stopwatch | None


def seconds_of(stopwatches: list[Stopwatch]) -> float | None:
    """On the host or the device, whichever is slower. A full queue can only add to the host's."""
    on_device = [each.device_seconds() for each in stopwatches]
    if None in on_device:
        return None
    return max(min(each.host_seconds for each in stopwatches), statistics.median(filter(None, on_device) or [0]))


class Trial:
    """One plain variant's, which refers to it. It owns the wide `rival` until that has won or lost."""

    def __init__(self, earlier: Trial | None = None) -> None:
        """After an audit, the `earlier` trial's verdict stands."""
        self.phase, self.lock = Phase.CAPTURE, threading.Lock()
        self.rival: Variant | None = None
        self.reason = ""
        self._shares = list(SPARE_SHARES)
        self._gain: float | None = None
        self._depths: tuple[int, int] | None = None
        self._barriers: Counter[str] = Counter()
        self._laps: tuple[list[Stopwatch], list[Stopwatch]] = [], []  # the plain graph's, and the rival's
        if earlier is not None and earlier.phase in (Phase.WON, Phase.LOST):
            self._shares, self._gain, self.reason = earlier._shares, earlier._gain, earlier.reason
            self._depths, self._barriers = earlier._depths, earlier._barriers
            self.phase = Phase.LOST if earlier.phase is Phase.LOST else Phase.CAPTURE

    def is_open(self) -> bool:
        return self.phase in (Phase.CAPTURE, Phase.RACE)

    def widening(self, plain: Variant) -> Widening:
        return Widening(plain.program.holder.lease, int(self._shares[0] * footprint_of(plain).size()))

    def enter(self, plain: Variant, rival: Variant, widening: Widening, has_room: bool) -> None:
        self._depths, self._barriers = widening.depths, widening.barriers
        before, after = widening.depths
        if after > MOST_DEPTH * before:
            self.lose("too few of its nodes are independent")
        elif has_room and footprint_of(rival).size() <= MOST_MEMORY * footprint_of(plain).size():
            self.rival, self.phase = rival, Phase.RACE if self._gain is None else Phase.WON
        elif len(self._shares) > 1:
            self._shares = self._shares[1:]
        else:
            self.lose("a wide graph would take too much memory")

    def lose(self, reason: str) -> None:
        rival, self.rival, self.phase, self.reason = self.rival, None, Phase.LOST, reason
        self._laps = [], []
        if rival is not None:
            rival.program.retire()

    def lap(self, call: Call, plain: Variant, operands: tuple[Any, ...]) -> Lap:
        stream, (plain_laps, rival_laps), rival = plain.program.lock.stream, self._laps, self.rival
        if rival is None or rival.guards is None or len(rival_laps) >= LAPS or is_being_captured(stream):
            return Lap(plain, operands, None)
        if len(rival_laps) == len(plain_laps):
            return Lap(plain, operands, Stopwatch(stream))
        if (its_operands := rival.guards.operands_for(call)) is None:
            self.lose("the wide graph did not fit a later call")
            return Lap(plain, operands, None)
        return Lap(rival, its_operands, Stopwatch(stream))

    def note(self, lap: Lap) -> None:
        """After a launch. The verdict waits until the device has got through all the laps."""
        if lap.stopwatch is not None:
            lap.stopwatch.stop()
            self._laps[lap.variant is self.rival].append(lap.stopwatch)
        if self.phase is not Phase.RACE or len(self._laps[1]) < LAPS:
            return
        plain, wide = map(seconds_of, self._laps)
        if plain is not None and wide is not None:
            self._gain, self.phase, self._laps = plain / wide, Phase.WON, ([], [])
            if not self._gain >= LEAST_GAIN:
                self.lose("the wide graph was not clearly faster")

    def explain(self) -> str:
        standing = {Phase.WON: "in use", Phase.LOST: f"not used, since {self.reason}"}
        parts = [standing.get(self.phase, "being tried")]
        if self._depths is not None:
            parts.append("depth {:,} before and {:,} after".format(*self._depths))
        if self._gain is not None:
            parts.append(f"{self._gain:.2f}x as fast")
        if self._depths is not None:
            most = self._barriers.most_common(MOST_NAMED_BARRIERS)
            names = ", ".join(f"{short_name(name)} ({count})" for name, count in most)
            parts.append(f"{self._barriers.total()} barriers: {names}" if most else "no barriers")
        return "; ".join(parts)
