"""Finishes a call whose replay has forked, at a value that its entry was not captured for.

features/breaks explains the terms. The call goes on in another entry, if one has its path. A path that is met
for the second time is captured. Otherwise the call is resumed in Python, which is slow: a function that needs
that too often stops being replayed whole.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from cuda_graphkit.cache.capture.warm_up import WarmUp, WarmUpResult
from cuda_graphkit.cache.features.autograd.warm_up import GradientCheck
from cuda_graphkit.cache.features.breaks.fork import Fork
from cuda_graphkit.cache.features.breaks.resume import Resumption
from cuda_graphkit.cache.memory.garbage import collecting_afterwards
from cuda_graphkit.cache.miss import CaptureJob, MissHandler
from cuda_graphkit.cache.policy.branching import Branching
from cuda_graphkit.cache.policy.decider import Miss
from cuda_graphkit.cache.replay._program import NotLaunched
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table._keys import addresses_of
from cuda_graphkit.cache.table._table import Entry, KeyState

NOT_CONTINUED = object()
MOST_LEARNED_PATHS = 16  # for each entry
LARGEST_KEPT_POOL = 64 << 20


class ForkHandler:
    """Handles one cache's forks."""

    def __init__(self, misses: MissHandler) -> None:
        self.misses, self.table, self.store = misses, misses.table, misses.store

    def finish(self, call: Call, fork: Fork) -> Any:
        """Return the call's result."""
        miss = Miss(call, self.misses.decider.state_of(call))
        self.misses.decider.identify(miss)
        branching = miss.history.branching.setdefault(miss.hashes.structure, Branching())
        first, tried = fork.entry, [fork.entry] if fork.entry else []
        while True:
            result = self._continue(call, miss.state.groups.get(miss.hashes.structure, ()), fork, tried)
            self.table.checked_replays += result is not NOT_CONTINUED and type(result) is not Fork
            if result is NOT_CONTINUED:
                result = self._continue(call, self._capture_learned_path(miss, fork), fork, tried)
            if result is NOT_CONTINUED:
                return collecting_afterwards(self._resume, miss, fork, branching)
            if type(result) is not Fork:
                self._note_replay(miss.state, branching, first, tried[-1])
                return result
            fork = result

    def _continue(self, call: Call, entries: tuple[Entry, ...], fork: Fork, tried: list[Entry]) -> Any:
        # If a loop ends sooner or later than on the longest path, that path shows when.
        for entry in sorted(entries, key=lambda each: -len(each.info.trace.breaks)):
            if entry in tried or not (
                entry.segmented and entry.guards and fork.is_on_path_of(entry.info.trace)
            ):
                continue
            if (operands := entry.guards.operands_for(call)) is not None:
                tried.append(entry)
                try:
                    return entry.segmented.run(operands, call, entry.guards, fork)
                except NotLaunched:
                    continue
        return NOT_CONTINUED

    def _note_replay(self, state: KeyState, branching: Branching, first: Entry | None, last: Entry) -> None:
        self.table.clock += 1
        self.table.misses_since_progress = 0
        last.last_used, last.replays = self.table.clock, last.replays + 1
        if first is not None:
            first.last_used = self.table.clock
            start = last if branching.has_won_twice(last, first) else first
            with self.store.lock:
                state.recent = start if start in state.groups.get(start.structure, ()) else None

    def _capture_learned_path(self, miss: Miss, fork: Fork) -> tuple[Entry, ...]:
        """Capture the path that a resumed call took from this fork, and return its entry if that works."""
        if (origin := fork.entry) is None:
            return ()
        for path in origin.segmented.learned_paths:
            arrays = path.guards.operands_for(miss.call) if fork.is_on_path_of(path.trace) else None
            if arrays is not None and not self.misses.needs_probe(miss, path.trace):
                origin.segmented.learned_paths = [
                    each for each in origin.segmented.learned_paths if each is not path
                ]
                started = perf_counter()
                outcome = self.misses.capture(miss, _job_for(path, arrays, CaptureJob.like(origin, miss)))
                self.misses.decider.charge(miss, perf_counter() - started)
                if outcome.has_run:  # The failed capture could not be undone.
                    raise outcome.take_error() or AssertionError
                fork.cause = outcome.refusal or fork.cause
                return () if outcome.entry is None else (outcome.entry,)
        return ()

    def _resume(self, miss: Miss, fork: Fork, branching: Branching) -> Any:
        misses, key, structure = self.misses, miss.call.key, miss.hashes.structure
        self.table.eager += 1
        self.table.clock += 1
        warm_up = WarmUp(miss.call, misses.options, misses.ignored, miss.history.compared_paths, fork.trace)
        resumption, cause = Resumption(fork, warm_up), fork.cause
        try:
            result = resumption.run(
                [partial(GradientCheck, self.store.disabler(key, structure, evicts=False))]
            )
            path = warm_up.summarize(result)
            if refusal := path.refusal or path.changes_own_state:
                cause = refusal
            elif fork.entry is not None and path.guards is not None:
                segmented = fork.entry.segmented
                segmented.learned_paths = [path, *segmented.learned_paths][:MOST_LEARNED_PATHS]
            return result
        finally:
            miss.history.note = f"a call went on eagerly from a new branch: {cause.place or cause.detail}"
            owner = resumption.owner
            if fork.entry is not None and owner and owner.resources.pool.size() <= LARGEST_KEPT_POOL:
                fork.entry.segmented.resumed_memory = owner
            if not branching.can_afford_resuming(self.table.clock):
                self.store.disabler(key, structure, evicts=True)(cause)


def _job_for(path: WarmUpResult, arrays: tuple[Any, ...], like_origin: CaptureJob) -> CaptureJob:
    """Copy the arrays that the fork's own entry copies, and any other that has moved since the path ran."""
    plan, addresses = like_origin.input_plan, zip(addresses_of(arrays), path.addresses, strict=True)
    moved = [array for array, (now, before) in zip(arrays, addresses, strict=True) if now != before]
    replaced = [array for array, info in zip(arrays, path.arrays, strict=True) if info.is_replaced]
    plan = replace(plan, moving=[*plan.moving, *moved, *replaced], replaced=replaced)
    return replace(like_origin, trace=path.trace, input_plan=plan)
