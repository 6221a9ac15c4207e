"""The progress of one overlap trial, and the rules by which the overlapped graph wins or loses."""

from __future__ import annotations

import math
import statistics
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from cuda_graphkit.cache.features.overlap.rewrite import OverlapPass
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.policy.admission import footprint_of
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.table._table import Entry, KeyState
from cuda_graphkit.cache.table.history import History

MOST_MEMORY = 2  # times the serial graph's temporaries
# The memory that may lie idle so that operators share less of it, as a share of the serial graph's. The
# allocator rounds up, so a capture can exceed MOST_MEMORY. The next capture then tries the next share.
SPARE_SHARES = (0.75, 0.3, 0.1)
MOST_DEPTH = 0.98  # times the number of nodes on the serial graph's longest path
SAMPLES = 7  # of each graph
LEAST_GAIN = 1.03
MOST_NAMED_BARRIERS = 5
MOST_FINDINGS = 1024


class Phase(Enum):
    """How far a trial has got."""

    CAPTURE = auto()
    TIMING = auto()
    WON = auto()
    LOST = auto()


def seconds_of(samples: Sequence[Stopwatch]) -> float | None:
    """Return a call's time on the host or the device, whichever is longer. None if the device is busy.

    The host's time is the minimum, because a launch that finds the queue full only ever takes longer.
    """
    on_device = [seconds for each in samples if (seconds := each.device_seconds()) is not None]
    if len(on_device) < len(samples):
        return None
    return max(min(each.host_seconds for each in samples), statistics.median(on_device))


@dataclass
class Findings:
    """The results of the trials for calls of one structure. They outlast eviction, to save another trial."""

    shares: list[float] = field(default_factory=lambda: list(SPARE_SHARES))  # those still to try
    serial_bytes: float = math.inf  # the least, since a later capture may find larger blocks in its pool
    growth: weakref.WeakKeyDictionary[Pool, int] = field(default_factory=weakref.WeakKeyDictionary)
    why_lost: str | None = None
    gain: float | None = None
    depths: tuple[int, int] | None = None
    barriers: Counter[str] = field(default_factory=Counter)

    def note_candidate(self, resources: GraphResources) -> None:
        self.growth[resources.pool] = self.growth.get(resources.pool, 0) + resources.added_bytes

    def has_overfilled(self, pool: Pool) -> bool:
        """Return whether overlapped graphs have grown `pool` too much. Dropping them does not shrink it."""
        return self.growth.get(pool, 0) > (MOST_MEMORY - 1) * self.serial_bytes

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


class TrialState:
    """The trial of one serial graph. It owns the overlapped `candidate` until that has won or lost."""

    def __init__(self, serial: Entry, history: History) -> None:
        if len(history.overlap_findings) >= MOST_FINDINGS:
            history.overlap_findings.clear()
        self.findings: Findings = history.overlap_findings.setdefault(serial.structure, Findings())
        self.findings.serial_bytes = min(self.findings.serial_bytes, footprint_of(serial).size())
        self.lock = threading.Lock()
        self.restart()
        if serial.guards is None:
            self.lose("with check='graph' no graph is kept for long")
        elif self.findings.why_lost is not None:
            self.phase = Phase.LOST

    def restart(self) -> None:
        self.phase = Phase.CAPTURE
        self.candidate: Entry | None = None
        # The serial graph's samples, and the candidate's.
        self._samples: tuple[list[Stopwatch], list[Stopwatch]] = [], []

    def is_open(self) -> bool:
        return self.phase in (Phase.CAPTURE, Phase.TIMING)

    def new_pass(self, earlier: Entry) -> OverlapPass:
        """Return the pass for another capture of the call that `earlier` replays."""
        spare_bytes = int(self.findings.shares[0] * self.findings.serial_bytes)
        return OverlapPass(earlier, spare_bytes)

    def add_candidate(self, candidate: Entry, overlap_pass: OverlapPass, has_room: bool) -> None:
        """Begin timing a new overlapped graph, unless it is too deep or too large to be worth it."""
        findings, (before, after) = self.findings, overlap_pass.depths
        findings.depths, findings.barriers = overlap_pass.depths, overlap_pass.barriers
        has_room &= not findings.has_overfilled(candidate.resources.pool)
        if after > MOST_DEPTH * before:
            self.lose("too few of its nodes are independent")
        elif has_room and footprint_of(candidate).size() <= MOST_MEMORY * findings.serial_bytes:
            self.candidate, self.phase = candidate, Phase.TIMING
        elif len(findings.shares) > 1:
            del findings.shares[0]
        else:
            self.lose("an overlapped graph would take too much memory")

    def lose(self, reason: str) -> None:
        self.restart()
        self.phase, self.findings.why_lost = Phase.LOST, reason

    def is_candidates_turn(self) -> bool:
        return len(self._samples[1]) < len(self._samples[0])

    def needs_samples(self) -> bool:
        return self.phase is Phase.TIMING and len(self._samples[1]) < SAMPLES

    def add_sample(self, stopwatch: Stopwatch) -> None:
        self._samples[self.is_candidates_turn()].append(stopwatch)

    def take_winner(self) -> Entry | None:
        """Decide the trial once the device has finished all samples. Return the candidate if it has won."""
        if self.phase is not Phase.TIMING or self.needs_samples():
            return None
        serial, overlapped = map(seconds_of, self._samples)
        if serial is None or overlapped is None:
            return None
        gain = self.findings.gain = None if math.isinf(serial + overlapped) else serial / overlapped
        if gain is None or gain < LEAST_GAIN:
            self.lose("the overlapped graph was not clearly faster")
            return None
        winner = self.candidate
        self.restart()
        self.phase = Phase.WON
        return winner

    def explain(self) -> str:
        standing = {Phase.WON: "in use", Phase.LOST: f"not used, since {self.findings.why_lost}"}
        return "; ".join([standing.get(self.phase, "being tried"), *self.findings.describe()])


def enter_trial(entry: Entry, history: History, replaced: Entry | None) -> None:
    """Put a new entry on trial. An entry from an audit takes over the trial of the `replaced` one."""
    entry.trial = replaced.trial if replaced else TrialState(entry, history)
    entry.is_on_trial = entry.trial.is_open()


def describe_trials(state: KeyState) -> list[str]:
    return [each.trial.explain() for each in state.entries() if each.trial is not None]
