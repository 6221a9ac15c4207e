"""The progress of one trial, and the rules by which the rewritten graph wins or loses."""

from __future__ import annotations

import math
import statistics
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from cuda_graphkit.cache.features.passes.logged_capture import LoggedCapture, passes_for
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.policy.admission import footprint_of
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.table._table import Entry, KeyState
from cuda_graphkit.cache.table.history import History

MOST_MEMORY = 2  # times the plain graph's temporaries
# The memory that may lie idle so that operators share less of it, as a share of the plain graph's. The
# allocator rounds up, so a capture can exceed MOST_MEMORY. The next capture then tries the next share.
SPARE_SHARES = (0.75, 0.3, 0.1)
MOST_DEPTH = 0.98  # times the number of nodes on the plain graph's longest path
SAMPLES = 7  # of each graph
LEAST_GAIN = 1.03
MOST_COMPILATIONS = 4  # A formula that fails its check changes the kernels that are needed.
MOST_FINDINGS = 1024


class Phase(Enum):
    """How far a trial has got."""

    CAPTURE = auto()
    COMPILING = auto()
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
    plain_bytes: float = math.inf  # the least, since a later capture may find larger blocks in its pool
    growth: weakref.WeakKeyDictionary[Pool, int] = field(default_factory=weakref.WeakKeyDictionary)
    why_lost: str | None = None
    gain: float | None = None
    depths: tuple[int, int] | None = None
    descriptions: Sequence[str] = ()  # one from each pass

    def note_candidate(self, resources: GraphResources) -> None:
        self.growth[resources.pool] = self.growth.get(resources.pool, 0) + resources.added_bytes

    def has_overfilled(self, pool: Pool) -> bool:
        """Return whether rewritten graphs have grown `pool` too much. Dropping them does not shrink it."""
        return self.growth.get(pool, 0) > (MOST_MEMORY - 1) * self.plain_bytes

    def describe(self) -> Iterator[str]:
        if self.depths is None:
            return
        yield "depth {:,} before and {:,} after".format(*self.depths)
        if self.gain is not None:
            yield f"{self.gain:.2f}x as fast"
        yield from self.descriptions


class TrialState:
    """The trial of one plain graph. It owns the rewritten `candidate` until that has won or lost."""

    def __init__(self, plain: Entry, history: History, options: Options) -> None:
        self._options, self._compilations = options, 0
        self._unfinished: list[Future[Any]] = []
        if len(history.trial_findings) >= MOST_FINDINGS:
            history.trial_findings.clear()
        self.findings: Findings = history.trial_findings.setdefault(plain.structure, Findings())
        self.findings.plain_bytes = min(self.findings.plain_bytes, footprint_of(plain).size())
        self.lock = threading.Lock()
        self.restart()
        if plain.guards is None:
            self.lose("with check='graph' no graph is kept for long")
        elif self.findings.why_lost is not None:
            self.phase = Phase.LOST

    def restart(self) -> None:
        self.phase = Phase.CAPTURE
        self.candidate: Entry | None = None
        # The plain graph's samples, and the candidate's.
        self._samples: tuple[list[Stopwatch], list[Stopwatch]] = [], []

    def is_open(self) -> bool:
        return self.phase not in (Phase.WON, Phase.LOST)

    def wait_for(self, unfinished: list[Future[Any]]) -> None:
        self.phase, self._unfinished, self._compilations = Phase.COMPILING, unfinished, self._compilations + 1
        if self._compilations > MOST_COMPILATIONS:
            self.lose("each capture needs other kernels")

    def is_waiting(self) -> bool:
        if self.phase is Phase.COMPILING and all(each.done() for each in self._unfinished):
            self.phase = Phase.CAPTURE
        return self.phase is Phase.COMPILING

    def new_capture(self, earlier: Entry) -> LoggedCapture:
        """Return the feature for another capture of the call that `earlier` replays."""
        spare_bytes = int(self.findings.shares[0] * self.findings.plain_bytes)
        return LoggedCapture(earlier, spare_bytes, self._options)

    def add_candidate(self, candidate: Entry, logged: LoggedCapture, has_room: bool) -> None:
        """Begin timing a new rewritten graph, unless it is too deep or too large to be worth it."""
        findings, (before, after) = self.findings, logged.depths
        findings.depths, findings.descriptions = logged.depths, [each.describe() for each in logged.passes]
        has_room &= not findings.has_overfilled(candidate.resources.pool)
        if after > MOST_DEPTH * before:
            self.lose("too few of its nodes are independent, or can be fused")
        elif has_room and footprint_of(candidate).size() <= MOST_MEMORY * findings.plain_bytes:
            self.candidate, self.phase = candidate, Phase.TIMING
        elif len(findings.shares) > 1:
            del findings.shares[0]
        else:
            self.lose("a rewritten graph would take too much memory")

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
        plain, rewritten = map(seconds_of, self._samples)
        if plain is None or rewritten is None:
            return None
        gain = self.findings.gain = None if math.isinf(plain + rewritten) else plain / rewritten
        if gain is None or gain < LEAST_GAIN:
            self.lose("the rewritten graph was not clearly faster")
            return None
        winner = self.candidate
        self.restart()
        self.phase = Phase.WON
        return winner

    def explain(self) -> str:
        standing = {Phase.WON: "in use", Phase.LOST: f"not used, since {self.findings.why_lost}"}
        names = " and ".join(each.name for each in passes_for(self._options))
        return f"{names}: " + "; ".join([standing.get(self.phase, "being tried"), *self.findings.describe()])


def enter_trial(entry: Entry, history: History, options: Options, replaced: Entry | None) -> None:
    """Put a new entry on trial. An entry from an audit takes over the trial of the `replaced` one."""
    entry.trial = replaced.trial if replaced else TrialState(entry, history, options)
    entry.is_on_trial = entry.trial.is_open()


def describe_trials(state: KeyState) -> list[str]:
    return [each.trial.explain() for each in state.entries() if each.trial is not None]
