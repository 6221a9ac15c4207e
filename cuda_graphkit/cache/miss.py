"""The life of a call that is not a hit, from top to bottom: warm-up, capture, and the first replay.

Whichever way a call goes, it has its effects exactly once. Later replays never come here: _dispatch.pyx
checks the entry's guards, and runs the same program.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver.api import refuse_forked_child
from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.capture import Capture, MakeFeature, take_snapshot
from cuda_graphkit.cache.capture.plan import Plan
from cuda_graphkit.cache.capture.static_inputs import InputPlan
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.fallback import Fallback
from cuda_graphkit.cache.features.audit import Audit
from cuda_graphkit.cache.features.autograd.capture import TapeCapture
from cuda_graphkit.cache.features.autograd.warm_up import GradientCheck
from cuda_graphkit.cache.features.breaks.capture import Segmenter
from cuda_graphkit.cache.features.breaks.fork import Fork
from cuda_graphkit.cache.features.breaks.warm_up import PathLearner
from cuda_graphkit.cache.features.child_caches import ChildCaches, name_of_graphs
from cuda_graphkit.cache.features.extensions import ExtensionCheck, fork_of, make_probe, run_probe
from cuda_graphkit.cache.features.passes.state import enter_trial
from cuda_graphkit.cache.memory import budget
from cuda_graphkit.cache.memory.garbage import collecting_afterwards
from cuda_graphkit.cache.memory.resources import capture_lock, release_queue
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.policy.decider import Decider, Miss, Next
from cuda_graphkit.cache.policy.pool_choice import choose_pool, review_pool
from cuda_graphkit.cache.policy.stopwatch import Stopwatch
from cuda_graphkit.cache.policy.store import SHORTAGE, EntryStore
from cuda_graphkit.cache.policy.time_budget import TimeBudget
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay._program import FREED, UNAVAILABLE, NotLaunched
from cuda_graphkit.cache.replay._stream_lock import StreamLock
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.convention import convention_of
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.table._keys import hashes
from cuda_graphkit.cache.table._table import Entry, KeyState, Table
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.errors import AuditError, CaptureError
from cuda_graphkit.graph._stream import stream_handle
from cuda_graphkit.interop.base import Purpose

log = logging.getLogger("cuda_graphkit")


@dataclass(frozen=True)
class CaptureJob:
    """The inputs of one capture, and what to do with its entry."""

    trace: Trace
    input_plan: InputPlan
    owners: Sequence[object]  # objects that earlier calls were also given. Their collection evicts the entry
    features: Sequence[MakeFeature] = ()  # besides those that the trace requires
    replaces: Entry | None = None
    is_installed: bool = True

    @classmethod
    def like(cls, entry: Entry, miss: Miss, **fields: Any) -> CaptureJob:
        """Make the job for another capture of a call that `entry` matches."""
        moving = ((entry.guards and entry.guards.operands_for(miss.call)) or ())[: entry.info.moving]
        replaced = [each for position, each in enumerate(moving) if position in entry.info.replaced]
        plan = InputPlan(moving, replaced, None, miss.history.in_place_paths if entry.guards else None)
        return cls(entry.info.trace, plan, entry.live_owners(), **fields)


@dataclass
class Outcome:
    """How a capture ended. With neither an entry nor a refusal, another thread held a lock that it needed."""

    entry: Entry | None = None
    refusal: Refusal | None = None
    has_run: bool = False  # Otherwise the call still has to be run.
    result: Any = None
    error: BaseException | None = None  # to raise if the call has run, and otherwise the refusal's cause
    is_in_doubt: bool = False  # The capture ended with an exception that may be the function's own.
    function_seconds: float = 0.0

    def take_error(self) -> BaseException | None:
        """Remove and return the error, which would otherwise form a cycle with the frame that raises it."""
        error, self.error = self.error, None
        return error


class MissHandler:
    """Handles one cache's misses. `make_cache` makes child caches. For `has_pure_calls`, see Steps."""

    def __init__(
        self,
        table: Table,
        options: Options,
        make_cache: Callable[..., Any],
        parents_budget: TimeBudget | None,
        has_pure_calls: bool,
    ) -> None:
        self.table, self.options, self.has_pure_calls = table, options, has_pure_calls
        self.ignored, self.store = Ignored(options.ignore), EntryStore(table, options)
        time_budget = parents_budget or TimeBudget()
        self.child_caches = ChildCaches(options, partial(make_cache, time_budget))
        self.decider = Decider(self.store, options, self.ignored, time_budget)
        self.fallback = Fallback(table, options.strict, None if parents_budget else self.child_caches)

    def handle(self, call: Call, state: KeyState | None) -> Any:
        if call.stream is not None:
            stream_handle(call.stream)
        miss = Miss(call, state or self.decider.state_of(call))
        if self.options.copy_inputs:
            self._check_copy_inputs(miss)
        refusal = None
        try:
            step = self.decider.decide(miss)
        except Exception as error:
            step, refusal = Next.REFUSE, Refusal.for_error(error)
        miss.history.warn_of_copy_inputs(call, miss.copy_inputs_problem)
        if step is Next.WARM_UP:
            return collecting_afterwards(self._warm_up, miss)
        if step is Next.CAPTURE:
            return self._capture_candidate(miss)
        if step is Next.EAGER:
            return self.fallback.run(miss)
        if step is Next.TIME:
            return self._time(miss)
        refuse_forked_child()
        miss.backoff.note_failure()
        self.decider.skip_if_backing_off(miss)
        return self.fallback.refuse(miss, refusal or miss.known_refusal())

    def _check_copy_inputs(self, miss: Miss) -> None:
        names, convention = self.options.copy_inputs, convention_of(miss.call.function)
        convention.check_names("copy_inputs", names, miss.call.key)
        named = sum(1 << index for index, name in enumerate(convention.positional[:64]) if name in names)
        miss.state.unnamed_positions = ~named % 2**64

    def _time(self, miss: Miss) -> Any:
        assert miss.candidate is not None
        stopwatch = Stopwatch(miss.stream)
        result = self.fallback.run(miss)
        stopwatch.stop()
        miss.candidate.stopwatch = stopwatch
        miss.candidate.check_cost.eager_samples.append(stopwatch.host_seconds)
        return result

    # 1. The warm-up runs the call eagerly under a tracer, and leaves a candidate.

    def _warm_up(self, miss: Miss) -> Any:
        started = perf_counter()
        disable = self.store.disabler(miss.call.key, miss.hashes.structure, evicts=False)
        warm_up = WarmUp(miss.call, self.options, self.ignored, miss.history.compared_paths)
        self.table.eager += 1
        miss.state.skips_until_success = True
        try:
            result = warm_up.run([PathLearner, partial(GradientCheck, disable)])
        except Exception as error:
            miss.history.refusal = Refusal(Kind.RAISED, f"its warm-up ended with {type(error).__name__}")
            miss.backoff.note_failure()
            raise
        miss.state.skips_until_success = False
        summary = warm_up.summarize(result)
        refusal = self.decider.note_warm_up(miss, summary)
        overhead = perf_counter() - started - warm_up.function_seconds()
        miss.backoff.note_overhead(overhead, warm_up.function_seconds())
        self.decider.charge(miss, overhead)
        miss.history.warm_up_overhead, miss.history.reached_models = overhead, summary.reached_models
        if refusal is not None and not self.options.strict:
            self.fallback.report(miss, refusal)
        miss.history.warn_of_copy_inputs(miss.call, summary.copy_inputs_problem)
        return result

    # 2. A call that matches a candidate is captured. If that fails it is undone, and runs eagerly.

    def _capture_candidate(self, miss: Miss) -> Any:
        candidate, history = miss.candidate, miss.history
        assert candidate is not None
        started, paths = perf_counter(), (history.compared_paths, history.in_place_paths)
        outcome = self.capture(
            miss, CaptureJob(candidate.warm_up.trace, self.decider.input_plan(miss), miss.owners())
        )
        miss.arrays = ()
        self.decider.charge(miss, perf_counter() - started)
        if is_outdated := (history.compared_paths, history.in_place_paths) != paths:
            # The candidate's guards omit the contents of a host array that the capture has read.
            self.decider.forget(candidate)
        if outcome.entry is not None:
            self.decider.note_capture(miss, candidate, outcome.entry, outcome.function_seconds)
        elif (refusal := outcome.refusal) is not None:
            was_host_arrays = refusal.kind is Kind.MISPLACED and is_outdated
            can_be_avoided = was_host_arrays or (miss.choice and candidate.placement.note_refusal(refusal))
            if can_be_avoided and not outcome.has_run:
                return self.fallback.run(miss)
            self.decider.note_failed_capture(miss, candidate, refusal, perf_counter() - started)
        return self.conclude(miss, outcome)

    def capture(self, miss: Miss, job: CaptureJob) -> Outcome:
        with InterruptsDeferred() as interrupts:
            # Waiting could deadlock with whatever the other thread's function is waiting for.
            if not capture_lock.acquire(blocking=False):
                return Outcome()
            try:
                attempt = partial(collecting_afterwards, self._attempt, miss, job, interrupts)
                outcome = (self.needs_probe(miss, job.trace) and attempt(True)) or attempt(False)
                assert outcome is not None
            finally:
                capture_lock.release()
            release_queue.sweep()
            self.store.relieve_pressure(outcome.refusal)
        return outcome

    def needs_probe(self, miss: Miss, trace: Trace) -> bool:
        return not (trace.has_marked_calls or trace.extensions <= miss.history.launchers)

    def _attempt(
        self, miss: Miss, job: CaptureJob, interrupts: InterruptsDeferred, is_probe: bool
    ) -> Outcome | None:
        """Capture once. Return None after a probe that passed and was undone: see features/extensions.py."""
        capture = None
        try:
            tracer, lock = take_snapshot(miss.call, self.options, self.ignored, job.trace)
            with lock as is_free, interop.on_stream(lock.stream):
                if not is_free:
                    return Outcome()
                if is_probe:
                    capture = make_probe(tracer, lock, self.options, miss.history)
                    return self._probe(miss, capture, interrupts)
                capture, replaced = self._prepare(miss, job, tracer, lock)
                del tracer
                capture.run(interrupts)
                outcome = self._keep_if_possible(miss, job, Plan(capture), replaced)
                if capture.has_launched or outcome.entry is not None:
                    review_pool(capture, miss.history)
                return outcome
        except BaseException as error:
            if job.replaces is not None:
                self.store.drop(job.replaces)
            if capture is not None and capture.has_launched:
                raise
            can_rerun = capture is None or capture.can_be_undone()
            if capture is not None:
                capture.undo()
                self._note_host_reads(miss, capture, has_failed=True)
            if isinstance(error, AuditError) or not isinstance(error, Exception):
                raise
            outcome = self._failure(miss, error, can_rerun)
            if can_rerun and is_probe and capture is not None and (fork := fork_of(capture, error)):
                return Outcome(None, outcome.refusal, True, fork)
            return outcome

    def _probe(self, miss: Miss, capture: Capture, interrupts: InterruptsDeferred) -> Outcome | None:
        refusal = run_probe(capture, interrupts, miss.history)
        if not capture.has_launched:
            return None
        if refusal is None:
            self.table.eager += 1
            if miss.candidate is not None and self.needs_probe(miss, miss.candidate.warm_up.trace):
                self.decider.forget(miss.candidate)  # Its warm-up took a path with other extensions.
        return Outcome(None, refusal, True, capture.result, capture.raised)

    def _prepare(
        self, miss: Miss, job: CaptureJob, tracer: Tracer, lock: StreamLock
    ) -> tuple[Capture, Entry | None]:
        """Return the capture, and the entry that it replaces."""
        options, history, replaced = self.options, miss.history, job.replaces
        if options.max_bytes is None and (shortage := budget.refusal_to_capture()):
            raise Refused(shortage)
        pool = choose_pool(lock, options, history, job.trace)
        pool.has_budget = options.max_bytes is None
        if options.check == "graph" and replaced is None:
            replaced = next(iter(miss.state.groups.get(miss.hashes.structure, ())), None)
            if replaced is not None:
                self.store.drop(replaced)
                if replaced.program.lock is lock and replaced.resources.pool.is_open:
                    pool = replaced.resources.pool
        if job.trace.taped is not None:
            job.trace.taped.release_idle_memory()
        # Until one capture has succeeded, nothing shows that the function keeps to the captured stream.
        inputs = replace(job.input_plan, named=options.copy_inputs, is_filled=not history.has_captured)
        reserves, history.reserves = history.reserves, {}
        features = self._features(miss, job)
        return Capture(tracer, lock, options, pool, inputs, features, reserves, Purpose.ENTRY), replaced

    def _features(self, miss: Miss, job: CaptureJob) -> list[MakeFeature]:
        features: list[MakeFeature] = [partial(ExtensionCheck, miss.history.launchers), Segmenter]
        if job.trace.taped is not None:
            disable = self.store.disabler(miss.call.key, miss.hashes.structure, evicts=True)
            cache_backward = partial(self.child_caches.cache_backward, miss.call.key)
            features.append(partial(TapeCapture, cache_backward, disable))
        return [*features, *job.features]

    def _note_host_reads(self, miss: Miss, capture: Capture, has_failed: bool) -> bool:
        """Return whether the call has read a host array whose contents were not compared so far."""
        history, host = miss.history, capture.static_inputs.host
        history.in_place_paths |= host.paths_to_use_in_place(has_failed)
        paths = (host.paths_read() | history.in_place_paths) - history.compared_paths
        history.compared_paths |= paths
        return bool(paths)

    def _failure(self, miss: Miss, error: Exception, can_rerun: bool) -> Outcome:
        refusal, cause = Refusal.for_error(error), error.__cause__ or error
        if can_rerun:
            # The cause's traceback holds the capture's temporaries, whose memory the eager run may need.
            return Outcome(refusal=refusal, error=cause if self.options.strict else None)
        text = f"{miss.call.key!r} was not captured, and its changes on the host cannot be undone: {refusal}."
        cannot_undo = CaptureError(text)
        cannot_undo.__cause__ = cause
        return Outcome(refusal=refusal, has_run=True, error=cannot_undo)

    # 3. The graph becomes an entry, whose first launch is a replay like any other.

    def _keep_if_possible(self, miss: Miss, job: CaptureJob, plan: Plan, replaced: Entry | None) -> Outcome:
        capture, resources, store = plan.capture, plan.resources, self.store
        resources.name_graphs(name_of_graphs(miss.call))
        has_new_reads = self._note_host_reads(miss, capture, has_failed=False)
        if (
            resources.pool.has_budget
            and capture.raised is None
            and (refusal := budget.refusal_to_keep(resources))
        ):
            resources.pool.close(SHORTAGE)  # This frees the memory that the capture has added.
        else:
            refusal = plan.refusal_to_keep(store.byte_limit())
        if replaced is not None:
            store.drop(replaced)
        if refusal is not None:
            return self._without_keeping(plan, refusal)

        evicted = store.make_room(resources.footprint) if job.is_installed else []
        donors = (
            each.resources for each in (replaced, *evicted) if each and each.program.lock is capture.lock
        )
        is_update = plan.instantiate(next(donors, None))
        capture.steps.is_pure = self.has_pure_calls
        entry = plan.build()
        # A program that can run the user's code is launched by `conclude`, once the locks have been released.
        has_run = not capture.needs_replay()
        result = plan.launch(entry) if has_run else capture.operand_values()
        self.table.captures += 1
        self.table.updates += is_update
        entry.structure, entry.location = miss.hashes.structure, hashes(miss.call)[2]
        if job.is_installed:
            self._install(miss, job, plan, entry)
        miss.history.has_captured |= not has_new_reads  # The guarded contents may never recur.
        return Outcome(entry, None, has_run, result, function_seconds=plan.tracer.hooks.function_seconds)

    def _install(self, miss: Miss, job: CaptureJob, plan: Plan, entry: Entry) -> None:
        call = miss.call
        entry.replays = job.replaces.replays + 1 if job.replaces else 0
        if self.options.overlap or self.options.fuse:
            enter_trial(entry, miss.history, self.options, job.replaces)
        self.store.install(
            call.key, miss.state, entry, plan.owners_to_outlive(job.owners) if entry.guards else ()
        )
        miss.history.refusal = None
        if call.generation and entry.is_bindable:
            objects = [each.value for each in plan.tracer.snapshot.records.values()], call
            miss.state.bind(call.generation, entry, plan.capture.operand_values(), objects)
        log.debug("%r captured, with %d bytes of temporaries", call.key, entry.resources.footprint.size())

    def _without_keeping(self, plan: Plan, refusal: Refusal) -> Outcome:
        capture, can_launch = plan.capture, plan.can_launch_once()
        raised, capture.raised = capture.raised, None
        if can_launch:  # The work before an exception runs, as it would have eagerly.
            return Outcome(None, refusal, True, plan.launch_once(), raised)
        if not capture.can_be_undone():
            raise Refused(refusal) from raised
        capture.undo()
        return Outcome(
            None, failures.refusal_for_exception(raised) if raised else refusal, is_in_doubt=bool(raised)
        )

    def conclude(self, miss: Miss, outcome: Outcome) -> Any:
        """Return the call's result, after running whatever the capture has left to do."""
        call, entry, refusal = miss.call, outcome.entry, outcome.refusal
        if entry is not None and not outcome.has_run:
            try:
                return entry.launch(outcome.result, call, entry.guards)
            except NotLaunched as failure:
                refusal = None if failure.refusal is UNAVAILABLE else failure.refusal
            self.store.drop(entry)
        if refusal is None:
            return outcome.result if outcome.has_run else self.fallback.run(miss)
        log.debug("%r was not captured: %s", call.key, refusal)
        if not (outcome.has_run or outcome.is_in_doubt):
            return self.fallback.refuse(miss, refusal, outcome.take_error())
        if outcome.is_in_doubt:  # The capture caused the exception only if an eager run does not raise.
            outcome.result = self.fallback.run(miss)
        elif refusal.kind is Kind.RAISED:
            miss.history.refusal = refusal
            raise outcome.take_error() or AssertionError
        elif outcome.error is not None or (self.options.strict and type(outcome.result) is not Fork):
            refusal = self.fallback.count_failure(miss, refusal)
            raise outcome.take_error() or CaptureError(
                f"{call.key!r} ran once, but cannot be replayed: {refusal}."
            )
        self.fallback.report(miss, refusal)
        return outcome.result

    # The hit path comes here when an entry cannot simply be replayed.

    def not_launched(self, call: Call, state: KeyState, entry: Entry, refusal: Refusal | None) -> Any:
        refuse_forked_child()
        if refusal is None or refusal is UNAVAILABLE:
            return self.fallback.run(Miss(call, state))
        if refusal.kind is Kind.FREED:
            with self.store.lock:  # The library has to set itself up again, in a warm-up.
                self.store.lose(entry, refusal.detail)
                self.decider.candidates.forget({state.history.serial})
            return self.handle(call, state)
        if refusal.kind is not Kind.INPUT:
            self.store.drop(entry)
        return self.fallback.refuse(Miss(call, state), refusal)

    def audit(self, call: Call, state: KeyState, entry: Entry, is_bypass: bool) -> Any:
        if not entry.resources.has_loaded_code():
            return self.not_launched(call, state, entry, FREED)
        miss = Miss(call, state)
        if not self.decider.identify(miss):
            return self.fallback.run(miss)
        features: list[MakeFeature] = [Audit(entry, call, miss.history).join]
        if entry.resources.as_captured:
            features.append(entry.trial.new_capture(entry).join)
        outcome = self.capture(miss, CaptureJob.like(entry, miss, features=features, replaces=entry))
        if outcome.entry is not None:
            self.table.audits += 1
            self.table.bypassed_replays += is_bypass
            self.table.checked_replays += not is_bypass
        return self.conclude(miss, outcome)

    def forget(self, keys: list[Hashable]) -> None:
        for cache, child_key in list(self.child_caches.keys_under(set(keys))):
            cache.forget(child_key)
        self.decider.forget_keys(keys)
