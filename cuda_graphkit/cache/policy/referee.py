"""Runs the calls of a variant that is on trial. See overlap.py."""

from __future__ import annotations

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.policy.admission import footprint_of
from cuda_graphkit.cache.policy.capturing import Capturer, Ending, Outcome, job_like, watched_by
from cuda_graphkit.cache.policy.deciding import Decider, Miss
from cuda_graphkit.cache.policy.overlap import Phase, Trial
from cuda_graphkit.cache.policy.residents import Residents
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.reasons import Kind
from cuda_graphkit.cache.replay._program import NotLaunched
from cuda_graphkit.cache.table._states import KeyState, Variant
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph._stream import is_being_captured

STILL_DUE = object()


def launch(variant: Variant, operands: tuple[Any, ...], call: Call, guards: Guards | None) -> Any:
    """Raises NotLaunched if nothing ran. `guards` are checked again after each marked function."""
    if variant.itinerary is None:
        return variant.program.launch(operands)
    return variant.itinerary.run(variant.program, operands, call, guards)


def _evict_rival(trial: weakref.ref[Trial], rival: weakref.ref[Variant], reason: str) -> None:
    if (alive := trial()) is not None and (evicted := rival()) is not None and alive.rival is evicted:
        evicted.program.retire()
        alive.restart()


class Referee:
    """One cache's. Its methods return the call's result, or STILL_DUE if it needs a plain replay."""

    def __init__(self, residents: Residents, capturer: Capturer, decider: Decider) -> None:
        self.residents, self.capturer, self.decider = residents, capturer, decider

    def take_turn(
        self, call: Call, state: KeyState, plain: Variant, operands: tuple[Any, ...], is_bypass: bool
    ) -> Any:
        trial, stream = plain.trial, plain.program.lock.stream
        if (stream and is_being_captured(stream)) or not trial.lock.acquire(blocking=False):
            return STILL_DUE
        try:
            if trial.phase is Phase.CAPTURE:
                return self._capture_rival(call, state, plain)
            result = self._run_lap(call, plain, operands, is_bypass)
            if result is not STILL_DUE and (winner := trial.take_winner()) is not None:
                self._promote(winner, state, plain)
            return result
        finally:
            plain.is_on_trial = trial.is_open()
            trial.lock.release()

    def _capture_rival(self, call: Call, state: KeyState, plain: Variant) -> Any:
        miss, trial, residents = Miss(call, state), plain.trial, self.residents
        if not plain.program.holder.resources.has_its_code() or not self.decider.identify(miss):
            return STILL_DUE
        job = job_like(plain, call, state, miss.hashes)
        job.rivals, job.widening = plain, trial.widening(plain)
        outcome = self.capturer.capture(job)
        if (rival := outcome.variant) is None:
            return self._conclude_without_rival(call, trial, outcome)
        has_room = residents.admission.bytes_with(footprint_of(rival)) <= residents.byte_limit()
        trial.enter(rival, job.widening, has_room)
        rival.program.holder.resources.evict = partial(_evict_rival, weakref.ref(trial), weakref.ref(rival))
        if outcome.ending is Ending.KEPT:
            return outcome.result
        return self._launch_rival(call, trial, rival, outcome.result, rival.guards)

    def _conclude_without_rival(self, call: Call, trial: Trial, outcome: Outcome) -> Any:
        if (refusal := outcome.refusal) is None:  # it was postponed
            return STILL_DUE
        trial.lose(refusal.detail)
        if outcome.ending is Ending.STRANDED:
            raise CaptureError(
                f"{call.key!r} was not captured, and its changes on the host cannot be undone: {refusal}."
            ) from outcome.take_error()
        if outcome.ending is not Ending.RAN_ONCE:
            return STILL_DUE
        if refusal.kind is Kind.RAISED:
            raise outcome.take_error() or AssertionError
        return outcome.result

    def _run_lap(self, call: Call, plain: Variant, operands: tuple[Any, ...], is_bypass: bool) -> Any:
        trial, result = plain.trial, STILL_DUE
        if trial.is_rivals_turn() and (rival := trial.rival) is not None:
            its_operands = rival.guards.operands_for(call)
            stopwatch = Stopwatch(plain.program.lock.stream)
            result = self._launch_rival(call, trial, rival, its_operands, None if is_bypass else rival.guards)
        else:
            stopwatch = Stopwatch(plain.program.lock.stream)
            with suppress(NotLaunched):  # the plain replay will meet the same obstacle, and deal with it
                result = launch(plain, operands, call, None if is_bypass else plain.guards)
        if result is not STILL_DUE and trial.wants_laps():
            stopwatch.stop()
            trial.add_lap(stopwatch)
        return result

    def _launch_rival(
        self,
        call: Call,
        trial: Trial,
        rival: Variant,
        operands: tuple[Any, ...] | None,
        guards: Guards | None,
    ) -> Any:
        if operands is not None:
            with suppress(NotLaunched):
                return launch(rival, operands, call, guards)
        trial.lose("the wide graph did not fit a later call")
        return STILL_DUE

    def _promote(self, winner: Variant, state: KeyState, plain: Variant) -> None:
        winner.trial, winner.replays = plain.trial, plain.replays + 1
        with self.residents.lock:
            if plain in self.residents.admission.variants:
                self.residents.install(plain.key, state, winner, watched_by(plain))
                self.residents.drop(plain)
