"""Takes one capture from the locks to the table, or back to where it started."""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.attempt import Attempt
from cuda_graphkit.cache.capture.audit import compare_captures
from cuda_graphkit.cache.capture.static_inputs import InputPlan
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._guards import Guards
from cuda_graphkit.cache.checks._keys import hashes as hashes_of
from cuda_graphkit.cache.checks.differences import difference
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.reach import Reach
from cuda_graphkit.cache.features.child_caches import ChildCaches, ChildKey
from cuda_graphkit.cache.features.overlap.rewrite import OverlapPass
from cuda_graphkit.cache.features.overlap.state import TrialState
from cuda_graphkit.cache.memory import budget
from cuda_graphkit.cache.memory.garbage import collecting_afterwards
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.memory.resources import GraphResources, capture_lock, release_queue
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.policy.candidates import Hashes
from cuda_graphkit.cache.policy.residents import SHORTAGE, Residents
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.table._states import KeyState, Variant
from cuda_graphkit.errors import AuditError

log = logging.getLogger("cuda_graphkit")

# Once may be a library that sets itself up.
SURVIVALS_OF_A_HABIT = 2
IRREVERSIBLE_PROBE = Refusal(Kind.IRREVERSIBLE, "under capture it did something that its warm-up did not")


def _bar(
    owner: Callable[[], Residents | None],
    key: Hashable,
    structure: int,
    evicts: bool,
    refusal: Refusal | None,
) -> None:
    """Without a `refusal`, such calls may be captured again."""
    if (residents := owner()) is not None and (state := residents.table.states.get(key)) is not None:
        if refusal is not None:
            state.history.barred = {**state.history.barred, structure: refusal}
        for variant in state.groups.get(structure, ()) if evicts else ():
            residents.lose(variant, "its graph was evicted after an error", is_waste=False)


def _name_of(call: Call) -> str:
    """What reports call the graphs of this call."""
    if isinstance(call.key, ChildKey):
        return repr(call.key)
    function = call.function.func if isinstance(call.function, partial) else call.function
    return str(getattr(function, "__qualname__", type(function).__name__)).rpartition("<locals>.")[2]


class Ending(Enum):
    """How a capture ended, and so what is left to do for the call."""

    KEPT = auto()  # it has run, and has a variant
    READY = auto()  # it has a variant, which is still to be launched on the operands in `result`
    RAN_ONCE = auto()  # it has run, and its graph is gone
    POSTPONED = auto()  # another thread was in the way, and nothing has happened
    UNDONE = auto()  # it failed, and the call is still to run
    IN_DOUBT = auto()  # the same, after an exception that may be the function's own
    STRANDED = auto()  # it failed after a change that cannot be undone


@dataclass
class Outcome:
    """An ending, with the call's result or the reason why no graph was kept."""

    ending: Ending
    result: Any = None
    refusal: Refusal | None = None
    error: BaseException | None = None
    variant: Variant | None = None
    function_seconds: float = 0.0

    def take_error(self) -> BaseException | None:
        """Left here, it would form a cycle with the frame that raises it."""
        error, self.error = self.error, None
        return error


@dataclass
class Job:
    """A call that is to be captured, and where its variant will go."""

    call: Call
    state: KeyState
    hashes: Hashes
    reach: Reach
    input_plan: InputPlan
    owners: Sequence[object]  # the objects that it was given before, too
    audited: Variant | None = None
    change: str | None = None  # from what the audited variant's guards expect
    overlap_pass: OverlapPass | None = None
    serial: Variant | None = None  # the variant that it is to be tried against, outside the table


def job_like(variant: Variant, call: Call, state: KeyState, hashes: Hashes) -> Job:
    """For another capture of a call that `variant` matches."""
    origin = variant.origin
    moving = ((variant.guards and variant.guards.operands_for(call)) or ())[: origin.moving]
    replaced = [each for position, each in enumerate(moving) if position in origin.replaced]
    input_plan = InputPlan(moving, replaced, None, state.history.in_place_paths if variant.guards else None)
    return Job(call, state, hashes, origin.reach, input_plan, watched_by(variant))


def launch_variant(variant: Variant, operands: tuple[Any, ...], call: Call, guards: Guards | None) -> Any:
    """Raises NotLaunched if nothing ran. `guards` are checked again after each marked function."""
    if variant.itinerary is None:
        return variant.program.launch(operands)
    return variant.itinerary.run(variant.program, operands, call, guards)


def watched_by(variant: Variant) -> list[object]:
    return [each for watcher in variant.watchers if (each := watcher()) is not None]


class Capturer:
    """Captures for one cache."""

    has_pure_calls = False  # they only compute their results, so one can be run twice

    def __init__(
        self, residents: Residents, options: Options, ignored: Ignored, child_caches: ChildCaches
    ) -> None:
        self.residents, self.options, self.ignored, self.child_caches = (
            residents,
            options,
            ignored,
            child_caches,
        )

    def barring(self, key: Hashable, hashes: Hashes, evicts: bool) -> Callable[[Refusal | None], None]:
        """What keeps calls like this one eager from then on."""
        return partial(_bar, weakref.ref(self.residents), key, hashes.structure, evicts)

    def capture(self, job: Job) -> Outcome:
        if job.audited is not None and job.audited.guards is not None:
            job.change = difference(job.audited.guards, job.call)
        with InterruptsDeferred() as interrupts:
            # Waiting could deadlock with whatever the other thread's function is waiting for.
            if not capture_lock.acquire(blocking=False):
                return Outcome(Ending.POSTPONED)
            try:
                is_probe_due = not (job.reach.breaks or job.reach.extensions <= job.state.history.launchers)
                probed = collecting_afterwards(self._attempt, job, interrupts, True) if is_probe_due else None
                outcome = probed or collecting_afterwards(self._attempt, job, interrupts, False)
                assert outcome is not None
            finally:
                capture_lock.release()
            release_queue.sweep()
            try:
                self.residents.relieve_pressure(
                    outcome.refusal is not None and outcome.refusal.kind is Kind.OUT_OF_MEMORY
                )
            except Exception:  # the call has had its effect, or will have it eagerly
                log.warning("could not make room on the device", exc_info=True)
        return outcome

    def _attempt(self, job: Job, interrupts: InterruptsDeferred, is_probe: bool) -> Outcome | None:
        attempt = None
        try:
            attempt = Attempt(
                job.call, self.options, self.ignored, job.reach, InputPlan() if is_probe else job.input_plan
            )
            attempt.is_probe, attempt.launchers = is_probe, job.state.history.launchers
            with attempt.lock as is_free, interop.on_stream(attempt.lock.stream):
                if not is_free:
                    return Outcome(Ending.POSTPONED)
                if is_probe:
                    return self._probe(job, attempt, interrupts)
                outcome = self._capture_and_launch(job, attempt, interrupts)
                if attempt.has_launched or outcome.ending is Ending.READY:
                    self._protect_survivors(job, attempt)
                    self._compact(job, attempt.resources)
                return outcome
        except BaseException as error:
            if job.audited is not None:
                self.residents.drop(job.audited)
            if attempt is not None and attempt.has_launched:
                raise
            can_rerun = attempt is None or attempt.can_be_undone()
            if attempt is not None:
                attempt.undo()
                self._note_host_reads(job, attempt, has_failed=True)
            if isinstance(error, AuditError) or not isinstance(error, Exception):
                raise
            # Its traceback holds the capture's temporaries, which an eager run may need the room of.
            cause = (error.__cause__ or error) if self.options.strict or not can_rerun else None
            return Outcome(
                Ending.UNDONE if can_rerun else Ending.STRANDED, None, Refusal.for_error(error), cause
            )

    def _probe(self, job: Job, attempt: Attempt, interrupts: InterruptsDeferred) -> Outcome | None:
        """None if all its extensions launch kernels. The call is then still to be captured."""
        attempt.record(interrupts, Pool(), {}, is_first=False)
        if attempt.has_launched:
            refusal = (
                attempt.extension_refusal if attempt.raised is None else Refusal(Kind.RAISED, "it raised")
            )
            return Outcome(Ending.RAN_ONCE, attempt.result, refusal, attempt.raised)
        if not attempt.can_be_undone():
            raise Refused(IRREVERSIBLE_PROBE)
        attempt.undo()
        job.state.history.launchers = frozenset(attempt.launchers)
        return None

    def _capture_and_launch(self, job: Job, attempt: Attempt, interrupts: InterruptsDeferred) -> Outcome:
        residents, history, audited = self.residents, job.state.history, job.audited
        has_budget = self.options.max_bytes is None
        if has_budget and (shortage := budget.refusal_to_capture()):
            raise Refused(shortage)
        replaced, pool = audited, self._pool_for(job, attempt)
        pool.has_budget = has_budget
        if self.options.check == "graph" and audited is None:
            replaced = next(iter(job.state.groups.get(job.hashes.structure, ())), None)
            if replaced is not None:
                residents.drop(replaced)
                if replaced.program.lock is attempt.lock and replaced.program.holder.resources.pool.is_open:
                    pool = replaced.program.holder.resources.pool
        attempt.overlap_pass, attempt.is_pure = job.overlap_pass, self.has_pure_calls
        attempt.give_up = self.barring(job.call.key, job.hashes, evicts=True)
        if job.reach.taped is not None:
            attempt.cache_backward = partial(self.child_caches.cache_backward, job.call.key)
            job.reach.taped.release_idle_memory()
        reserves, history.reserves = history.reserves, {}
        attempt.record(interrupts, pool, reserves, is_first=not history.has_captured)
        attempt.resources.name_graphs(_name_of(job.call))
        has_new_reads = self._note_host_reads(job, attempt, has_failed=False)
        if audited is not None and attempt.raised is None:
            history.note = compare_captures(
                job.call.key, audited.program.holder.resources, attempt.resources, job.change
            )
        if has_budget and attempt.raised is None and (refusal := budget.refusal_to_keep(attempt.resources)):
            pool.close(SHORTAGE)  # which gives back what this capture has added to it
        else:
            refusal = attempt.refusal_to_keep(residents.byte_limit())
        if replaced is not None:
            residents.drop(replaced)
        if refusal is not None:
            return self._without_keeping(attempt, refusal)

        if job.overlap_pass is not None:
            job.overlap_pass.apply(attempt.resources)
        evicted = [] if job.serial else residents.make_room(attempt.resources.footprint)
        donor = next(
            (each for each in (replaced, *evicted) if each and each.program.lock is attempt.lock), None
        )
        is_update = attempt.make_executable(donor.program.holder.resources if donor else None)
        if attempt.runs_users_code():
            ending, variant, result = Ending.READY, attempt.variant(), attempt.plan.operand_values()
        else:
            ending, (variant, result) = Ending.KEPT, attempt.launch()
        residents.table.captures += 1
        residents.table.updates += is_update
        self._install(job, attempt, variant)
        history.has_captured |= not has_new_reads  # whose contents may never come again
        return Outcome(
            ending, result, variant=variant, function_seconds=attempt.watch.tracer.function_seconds
        )

    def _pool_for(self, job: Job, attempt: Attempt) -> Pool:
        if self.options.outputs == "borrow" or job.state.history.survivals >= SURVIVALS_OF_A_HABIT:
            return Pool()
        if job.reach.taped is not None:  # other functions run between its forward and its backward pass
            return attempt.pool_of(("autograd", job.state.history.serial))
        # A cache with a bound of its own must not be charged for another's large blocks.
        owner = None if self.options.max_bytes is None else id(self)
        if not job.reach.breaks:
            return attempt.pool_of(owner)
        # Other graphs may run during a stop, and those with stops of their own need yet another pool.
        pools = (attempt.pool_of((owner, "breaks", depth)) for depth in itertools.count())
        return next(pool for pool in pools if not pool.replay_lock.locked())

    def _protect_survivors(self, job: Job, attempt: Attempt) -> None:
        """A temporary may live on, in ignored state or as the result of a graph that ran once."""
        resources = attempt.resources
        try:
            if not attempt.has_survivors():
                return
        except Exception:  # the call has had its effect
            log.warning("could not tell whether a capture's arrays live on", exc_info=True)
        job.state.history.survivals += 1
        resources.pool.close(
            "its graph was evicted, because an array outlived a capture in the same pool", resources
        )

    def _compact(self, job: Job, resources: GraphResources) -> None:
        if reserves := resources.pool.wanted_reserves(resources):
            job.state.history.reserves = reserves
            resources.pool.close(
                "its graph was evicted, so that its pool could start again with one large block"
            )
        elif job.serial is not None and resources.pool is job.serial.program.holder.resources.pool:
            job.serial.trial.findings.note_candidate(resources)
            if job.serial.trial.findings.has_overfilled(resources.pool):
                resources.pool.close("its graph was evicted, to free an overlapped graph's memory")

    def _note_host_reads(self, job: Job, attempt: Attempt, has_failed: bool) -> bool:
        history, static_inputs = job.state.history, attempt.static_inputs
        if static_inputs is None:
            return False
        history.in_place_paths |= static_inputs.host.paths_to_use_in_place(has_failed)
        paths = (static_inputs.host.paths_read() | history.in_place_paths) - history.compared_paths
        if paths:
            history.compared_paths |= paths
        return bool(paths)

    def _without_keeping(self, attempt: Attempt, refusal: Refusal) -> Outcome:
        raised, is_rerun = attempt.raised, attempt.is_better_rerun()
        attempt.raised = None
        if not is_rerun:
            # The work before an exception runs, as it would have eagerly.
            return Outcome(Ending.RAN_ONCE, attempt.launch_once(), refusal, raised)
        if not attempt.can_be_undone():
            raise Refused(refusal) from raised
        attempt.undo()
        if raised is None:
            return Outcome(Ending.UNDONE, None, refusal)
        return Outcome(Ending.IN_DOUBT, None, failures.refusal_for_exception(raised))

    def _install(self, job: Job, attempt: Attempt, variant: Variant) -> None:
        call, state, records = job.call, job.state, attempt.watch.snapshot.records.values()
        variant.structure, variant.location = job.hashes.structure, hashes_of(call)[2]
        if job.serial is not None:
            return
        variant.replays = job.audited.replays + 1 if job.audited else 0
        if self.options.overlap:
            variant.trial = job.audited.trial if job.audited else TrialState(variant, state.history)
            variant.is_on_trial = variant.trial.is_open()
        unique = [each.value for each in records if each.rule.by_identity and not each.is_root]
        mortals = [each for each in job.owners if not attempt.plan.only_holds_moving_arrays(each)]
        self.residents.install(call.key, state, variant, [*mortals, *unique] if variant.guards else ())
        state.history.refusal = None
        if call.generation and variant.is_bindable:
            objects = [each.value for each in records], call
            state.bind(call.generation, variant, attempt.plan.operand_values(), objects)
        log.debug("%r captured, with %d bytes of temporaries", call.key, attempt.resources.footprint.size())
