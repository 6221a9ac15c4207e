"""Runs a call that is not a hit, exactly once: eagerly, as a warm-up, or by capturing and launching it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver.api import refuse_forked_child
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.convention import convention_of
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.origins import place_of_definition
from cuda_graphkit.cache.features.child_caches import ChildCaches
from cuda_graphkit.cache.features.overlap.trial import OverlapTrial
from cuda_graphkit.cache.features.submodules import SubmoduleFallback
from cuda_graphkit.cache.memory.garbage import collecting_afterwards
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.policy.backoff import Backoff
from cuda_graphkit.cache.policy.capturing import Capturer, Ending, Job, Outcome, job_like, launch_variant
from cuda_graphkit.cache.policy.deciding import Decider, Miss, Next
from cuda_graphkit.cache.policy.residents import Residents
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay._program import FREED, UNAVAILABLE, NotLaunched
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.table._states import KeyState, Table, Variant
from cuda_graphkit.cache.table.history import History
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph._stream import stream_handle

log = logging.getLogger("cuda_graphkit")

# Lazy initialisation and a rotation of buffers also change state, for a few calls.
WARM_UPS_OF_A_DRIFT = 5


class MissHandler:
    """One cache's slow path. It owns the decider and the residents."""

    def __init__(self, table: Table, options: Options, spawn: Callable[..., Any]) -> None:
        self.table, self.options, self.ignored = table, options, Ignored(options.ignore)
        self.residents = Residents(table, options)
        self.tries_submodules = not options.strict
        self.child_caches = ChildCaches(options, spawn)
        self.capturer = Capturer(self.residents, options, self.ignored, self.child_caches)
        self.decider = Decider(self.residents, options, self.ignored)
        self.overlap_trial = OverlapTrial(self.residents, self.capturer, self.decider)

    def handle(self, call: Call, state: KeyState | None) -> Any:
        if call.stream is not None:
            stream_handle(call.stream)
        miss = Miss(call, state or self._new_state(call))
        if self.options.copy_inputs:
            self._check_named_inputs(miss)
        refusal = None
        try:
            step = self.decider.decide(miss)
        except Exception as error:
            step, refusal = Next.REFUSE, Refusal.for_error(error)
        self._complain(miss, miss.complaint)
        if step is Next.WARM_UP:
            # A snapshot's many short-lived records would set off full collections.
            return collecting_afterwards(self._warm_up, miss)
        if step is Next.CAPTURE:
            return self._capture(miss)
        if step is Next.PASS:
            return self._run_eagerly(call)
        if step is Next.TIME:
            return self._time(miss)
        refuse_forked_child()
        miss.backoff.strike()
        self.decider.rest_if_due(miss)
        return self._fall_back(miss, refusal or miss.known_refusal())

    def state_of(self, call: Call) -> KeyState:
        return self.table.states.get(call.key) or self._new_state(call)

    def _new_state(self, call: Call) -> KeyState:
        if not callable(call.function):
            raise TypeError(f"run() takes a key and then a function, not a {type(call.function).__name__}.")
        states = self.table.states
        if len(states) >= self.decider.most_remembered:
            with self.residents.lock:
                idle = [key for key, state in list(states.items()) if not (state.groups or state.submodules)]
                for key in idle[: len(idle) // 2]:
                    self.table.remove(key)
        state = KeyState(History())
        state.backoff = Backoff()
        return states.setdefault(call.key, state)

    def _check_named_inputs(self, miss: Miss) -> None:
        names, convention = self.options.copy_inputs, convention_of(miss.call.function)
        convention.check_names("copy_inputs", names, miss.call.key)
        named = sum(1 << index for index, name in enumerate(convention.positional[:64]) if name in names)
        miss.state.unnamed_positions = ~named % 2**64

    def _time(self, miss: Miss) -> Any:
        assert miss.candidate is not None
        stopwatch = Stopwatch(miss.stream)
        result = self._run_eagerly(miss.call)
        stopwatch.stop()
        miss.candidate.stopwatch = stopwatch
        return result

    def _run_eagerly(self, call: Call) -> Any:
        self.table.eager += 1
        state = self.table.states.get(call.key)
        result = eagerly(call, state and state.submodules)
        if (
            state is not None
            and (history := state.history).is_hopeless
            and not (history.has_captured or history.warned)
        ):
            self._warn_of_no_replay(call, history)
        return result

    def _warn_of_no_replay(self, call: Call, history: History) -> None:
        refusal = history.why_it_never_replays().at(place_of_definition(call.function))
        if refusal.kind is not Kind.RAISED:
            self._warn(call, history, refusal)

    def _warn(self, call: Call, history: History, refusal: Refusal) -> None:
        """From now on, a model falls back to its parts."""
        state = self.table.states.get(call.key)
        if (
            state is not None
            and state.submodules is None
            and refusal.kind.spares_submodules
            and self.tries_submodules
        ):
            owners = (
                each for each in interop.libraries() if each.model_of(call.function, call.args) is not None
            )
            state.submodules = next(
                (SubmoduleFallback(call.key, each, self.child_caches) for each in owners), None
            )
        history.warn_once(call.key, refusal)

    def _note_failure(self, miss: Miss, refusal: Refusal) -> Refusal:
        refusal = miss.history.refusal = refusal.at(place_of_definition(miss.call.function))
        miss.state.unbind()
        candidate = miss.candidate
        self.table.failures += self.options.strict or candidate is None or not candidate.is_reported
        if candidate is not None:
            candidate.is_reported = True
        return refusal

    def _fall_back(self, miss: Miss, refusal: Refusal, cause: BaseException | None = None) -> Any:
        if refusal.kind is Kind.RAISED:
            return self._run_eagerly(miss.call)
        refusal = self._note_failure(miss, refusal)
        if self.options.strict:
            raise CaptureError(f"{miss.call.key!r} cannot run as a graph: {refusal}.") from cause
        # An exception here is the function's own, and then there is nothing to warn about.
        self.table.eager += 1
        result = eagerly(miss.call, miss.state.submodules)
        self._warn(miss.call, miss.history, refusal)
        return result

    def _warm_up(self, miss: Miss) -> Any:
        started = perf_counter()
        warm_up = WarmUp(miss.call, self.options, self.ignored, miss.history.compared_paths)
        self.table.eager += 1
        miss.state.rests_until_a_return = True
        try:
            result = warm_up.run()
        except Exception as error:
            miss.history.refusal = Refusal(Kind.RAISED, f"its warm-up ended with {type(error).__name__}")
            miss.backoff.strike()
            raise
        miss.state.rests_until_a_return = False
        self.decider.learn(miss, lesson := warm_up.lesson(result))
        warm_up.call_on_backward(self.capturer.barring(miss.call.key, miss.hashes, evicts=False))
        miss.backoff.note_look(
            perf_counter() - started - warm_up.function_seconds(), warm_up.function_seconds()
        )
        self._judge(miss)
        self._complain(miss, lesson.complaint)
        return result

    def _complain(self, miss: Miss, complaint: str | None) -> None:
        if complaint:
            miss.history.warn_once(miss.call.key, Refusal(Kind.UNCOPYABLE, f"has in copy_inputs {complaint}"))

    def _judge(self, miss: Miss) -> None:
        """Say so once warm-ups of one call keep ending the same way."""
        assert miss.candidate is not None
        recurrence, lesson = miss.recurrence, miss.candidate.lesson
        recurrence.warm_ups += 1
        if recurrence.warm_ups > 1 or lesson.refusal or lesson.drift:
            miss.backoff.strike()
        recurrence.refusals = recurrence.refusals + 1 if lesson.refusal else 0
        recurrence.drifts = recurrence.drifts + 1 if lesson.drift else 0
        refusal = lesson.refusal or lesson.drift
        if refusal and (recurrence.refusals > 1 or recurrence.drifts >= WARM_UPS_OF_A_DRIFT):
            recurrence.verdict = lesson
            if not self.options.strict:
                self._warn(miss.call, miss.history, self._note_failure(miss, refusal))

    def _capture(self, miss: Miss) -> Any:
        candidate, choice, history = miss.candidate, miss.choice, miss.history
        assert candidate is not None
        started, paths = perf_counter(), (history.compared_paths, history.in_place_paths)
        owners = [
            each for owner in (choice.weight_set.owners if choice else ()) if (each := owner()) is not None
        ]
        job = Job(
            miss.call, miss.state, miss.hashes, candidate.lesson.reach, self.decider.input_plan(miss), owners
        )
        outcome, miss.arrays = self.capturer.capture(job), ()
        del job
        is_outdated = (history.compared_paths, history.in_place_paths) != paths
        if is_outdated:  # its guards take these host arrays' contents to have no bearing
            with self.residents.lock:
                self.decider.candidates.remove(candidate)
        if outcome.variant is not None:
            self.decider.note_capture(miss, candidate, outcome.variant, outcome.function_seconds)
        elif outcome.refusal is not None:
            was_host_arrays = outcome.refusal.kind is Kind.MISPLACED and is_outdated
            can_be_avoided = was_host_arrays or (choice and candidate.placement.learn(outcome.refusal))
            if can_be_avoided and outcome.ending is Ending.UNDONE:
                return self._run_eagerly(miss.call)
            candidate.postpone(outcome.refusal)
            candidate.is_reported = False
            miss.backoff.note_look(perf_counter() - started, 0)
            miss.backoff.strike()
        return self._conclude(miss, outcome)

    def _conclude(self, miss: Miss, outcome: Outcome) -> Any:
        call, refusal = miss.call, outcome.refusal
        if outcome.ending is Ending.READY:
            return self._launch_ready(miss, outcome)
        if refusal is None:
            return outcome.result if outcome.ending is Ending.KEPT else self._run_eagerly(call)
        log.debug("%r was not captured: %s", call.key, refusal)
        if outcome.ending is Ending.UNDONE:
            return self._fall_back(miss, refusal, outcome.take_error())
        if outcome.ending is Ending.IN_DOUBT:
            # Only if an eager run does not raise was it the capture's doing.
            result = self._run_eagerly(call)
            self._warn(call, miss.history, self._note_failure(miss, refusal))
            return result
        if refusal.kind is Kind.RAISED:
            miss.history.refusal = refusal
            raise outcome.take_error() or AssertionError
        refusal = self._note_failure(miss, refusal)
        if outcome.ending is Ending.STRANDED:
            raise CaptureError(
                f"{call.key!r} was not captured, and its changes on the host cannot be undone: {refusal}."
            ) from outcome.take_error()
        if self.options.strict:
            raise CaptureError(f"{call.key!r} ran once, but cannot be replayed: {refusal}.")
        self._warn(call, miss.history, refusal)
        return outcome.result

    def _launch_ready(self, miss: Miss, outcome: Outcome) -> Any:
        variant, operands = outcome.variant, outcome.result
        assert variant is not None
        try:
            return launch_variant(variant, operands, miss.call, variant.guards)
        except NotLaunched as failure:
            refusal = failure.refusal
        self.residents.drop(variant)
        return self._run_eagerly(miss.call) if refusal is UNAVAILABLE else self._fall_back(miss, refusal)

    def not_launched(self, call: Call, state: KeyState, variant: Variant, refusal: Refusal | None) -> Any:
        """A variant matched, and its program could not run."""
        refuse_forked_child()
        if refusal is None or refusal is UNAVAILABLE:
            return self._run_eagerly(call)
        if refusal.kind is Kind.FREED:
            with self.residents.lock:  # the library has to set itself up again, in a warm-up
                self.residents.lose(variant, refusal.detail)
                self.decider.candidates.forget({state.history.serial})
            return self.handle(call, state)
        if refusal.kind is not Kind.INPUT:
            self.residents.drop(variant)
        return self._fall_back(Miss(call, state), refusal)

    def audit(self, call: Call, state: KeyState, variant: Variant, is_bypass: bool) -> Any:
        if not variant.program.holder.resources.has_its_code():
            return self.not_launched(call, state, variant, FREED)
        miss = Miss(call, state)
        if not self.decider.identify(miss):
            return self._run_eagerly(call)
        job = job_like(variant, call, state, miss.hashes)
        job.audited = variant
        if variant.program.holder.resources.as_captured:
            job.overlap_pass = variant.trial.new_pass(variant)
        outcome = self.capturer.capture(job)
        if outcome.variant is not None:
            self.table.audits += 1
            self.table.bypassed_replays += is_bypass
            self.table.checked_replays += not is_bypass
        return self._conclude(miss, outcome)

    def forget(self, keys: list[Hashable]) -> None:
        for cache, subkey in list(self.child_caches.keys_under(set(keys))):
            cache.forget(subkey)
        with self.residents.lock:
            states = [state for key in keys if (state := self.table.states.get(key))]
            self.decider.candidates.forget({state.history.serial for state in states})
            for state in states:
                for variant in state.variants():
                    self.residents.drop(variant)
            for key in keys:
                self.table.remove(key)
            self.residents.admission.wasted = self.decider.novelties = self.table.fruitless = 0
