"""Runs the calls of a graph while it is on trial against a rewritten one."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from cuda_graphkit.cache.features.breaks.fork import Fork
from cuda_graphkit.cache.features.passes.logged_capture import LoggedCapture
from cuda_graphkit.cache.features.passes.state import Phase, TrialState
from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.miss import CaptureJob, MissHandler, Outcome
from cuda_graphkit.cache.policy.admission import footprint_of
from cuda_graphkit.cache.policy.decider import Miss
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.replay._program import NotLaunched
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table._table import Entry, KeyState
from cuda_graphkit.graph._stream import is_being_captured

NOT_RUN = object()


def _evict_candidate(trial: weakref.ref[TrialState], candidate: weakref.ref[Entry], reason: str) -> None:
    if (alive := trial()) is not None and (evicted := candidate()) is not None and alive.candidate is evicted:
        evicted.program.retire()
        alive.restart()


class Trial:
    """Alternates calls between the plain and the rewritten graph, and keeps the faster.

    A cache has one of these, and each plain graph a TrialState. The methods return the call's result, or
    NOT_RUN if the caller still has to replay the plain graph.
    """

    def __init__(self, misses: MissHandler) -> None:
        self.misses, self.store, self.decider = misses, misses.store, misses.decider

    def run_call(
        self, call: Call, state: KeyState, plain: Entry, operands: tuple[Any, ...], is_bypass: bool
    ) -> Any:
        trial, stream = plain.trial, plain.program.lock.stream
        if (stream and is_being_captured(stream)) or not trial.lock.acquire(blocking=False):
            return NOT_RUN
        try:
            if trial.is_waiting():
                return NOT_RUN
            if trial.phase is Phase.CAPTURE:
                return self._capture_candidate(call, state, plain)
            result = self._run_timed(call, plain, operands, is_bypass)
            if result is not NOT_RUN and (winner := trial.take_winner()) is not None:
                self._promote(winner, state, plain)
            return result
        finally:
            plain.is_on_trial = trial.is_open()
            trial.lock.release()

    def _capture_candidate(self, call: Call, state: KeyState, plain: Entry) -> Any:
        miss, trial, store = Miss(call, state), plain.trial, self.store
        if not plain.resources.has_loaded_code() or not self.decider.identify(miss):
            return NOT_RUN
        logged = trial.new_capture(plain)
        job = CaptureJob.like(plain, miss, features=[logged.join], is_installed=False)
        outcome = self.misses.capture(miss, job)
        if (candidate := outcome.entry) is None:
            return self._conclude_without_candidate(trial, logged, outcome)
        if (pool := candidate.resources.pool) is plain.resources.pool and pool.is_open:
            trial.findings.note_candidate(candidate.resources)
            if trial.findings.has_overfilled(pool):
                pool.close("its graph was evicted, to free a rewritten graph's memory")
        has_room = store.admission.bytes_with(footprint_of(candidate)) <= store.byte_limit()
        trial.add_candidate(candidate, logged, has_room)
        candidate.resources.evict = partial(_evict_candidate, weakref.ref(trial), weakref.ref(candidate))
        return self._launch_candidate(call, trial, candidate, outcome.result, candidate.guards)

    def _conclude_without_candidate(self, trial: TrialState, logged: LoggedCapture, outcome: Outcome) -> Any:
        if (refusal := outcome.refusal) is None:  # the capture was postponed
            return NOT_RUN
        if logged.unfinished:
            trial.wait_for(logged.unfinished)
        else:
            trial.lose(refusal.detail)
        if outcome.has_run:  # The failed capture could not be undone.
            raise outcome.take_error() or AssertionError
        return NOT_RUN

    def _run_timed(self, call: Call, plain: Entry, operands: tuple[Any, ...], is_bypass: bool) -> Any:
        trial, result = plain.trial, NOT_RUN
        if trial.is_candidates_turn() and (candidate := trial.candidate) is not None:
            candidate_operands = candidate.guards.operands_for(call)
            stopwatch = Stopwatch(plain.program.lock.stream)
            result = self._launch_candidate(
                call, trial, candidate, candidate_operands, None if is_bypass else candidate.guards
            )
        else:
            stopwatch = Stopwatch(plain.program.lock.stream)
            with suppress(NotLaunched):  # the caller's replay will fail in the same way, and handle that
                result = plain.launch(operands, call, None if is_bypass else plain.guards)
        if result is not NOT_RUN and type(result) is not Fork and trial.needs_samples():
            stopwatch.stop()
            trial.add_sample(stopwatch)
        return result

    def _launch_candidate(
        self,
        call: Call,
        trial: TrialState,
        candidate: Entry,
        operands: tuple[Any, ...] | None,
        guards: Guards | None,
    ) -> Any:
        if operands is not None:
            with suppress(NotLaunched):
                return candidate.launch(operands, call, guards)
        trial.lose("the rewritten graph did not fit a later call")
        return NOT_RUN

    def _promote(self, winner: Entry, state: KeyState, plain: Entry) -> None:
        winner.trial, winner.replays = plain.trial, plain.replays + 1
        with self.store.lock:
            if plain in self.store.admission.entries:
                self.store.install(plain.key, state, winner, plain.live_owners())
                self.store.drop(plain)
