"""Decides what to do with a miss. The user's function never runs here."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto
from time import perf_counter
from typing import Any

from cuda_graphkit._driver.api import refuse_forked_child
from cuda_graphkit.cache.capture.static_inputs import InputPlan
from cuda_graphkit.cache.capture.warm_up import WarmUp, WarmUpResult, owners_of
from cuda_graphkit.cache.guards.differences import difference
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.policy import branching
from cuda_graphkit.cache.policy.backoff import Backoff
from cuda_graphkit.cache.policy.candidates import Candidate, Candidates, Hashes, Recurrence
from cuda_graphkit.cache.policy.placement import Choice
from cuda_graphkit.cache.policy.store import EntryStore
from cuda_graphkit.cache.policy.time_budget import Repertoire, TimeBudget, price_of_a_guess
from cuda_graphkit.cache.reasons import Refusal, Refused
from cuda_graphkit.cache.state._ambient import where
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.state.origins import place_of_definition
from cuda_graphkit.cache.table._keys import addresses_of
from cuda_graphkit.cache.table._keys import hashes as hashes_of
from cuda_graphkit.cache.table._table import Entry, KeyState
from cuda_graphkit.cache.table.history import History
from cuda_graphkit.cache.trace.trace import argument_names
from cuda_graphkit.graph._stream import is_being_captured

log = logging.getLogger("cuda_graphkit")

FEWEST_REMEMBERED = 1024
# This many new calls are warmed up at first sight, and each capture allows more. Others have to recur first.
FREE_WARM_UPS = 16
FREE_WARM_UPS_PER_CAPTURE = 2
MISSES_BEFORE_A_WARNING = 128
SKIPS_WHILE_WAITING = 4  # Dozens of submodules can be waiting for time, and their misses would add up.
# Lazy initialisation and a rotation of buffers also change state, for a few calls.
WARM_UPS_THAT_CHANGE_STATE = 5
FIRST_WARM_UPS = WARM_UPS_THAT_CHANGE_STATE  # It can take as many to reach a first graph, or a refusal.


def _subject(change: str | None) -> str:
    """Return a difference's description without its values."""
    return (change or "").partition(" changed")[0]


class Next(Enum):
    """What to do with a miss."""

    EAGER = auto()  # run it eagerly, and learn nothing
    TIME = auto()  # run it eagerly, and time it
    WARM_UP = auto()
    CAPTURE = auto()
    REFUSE = auto()  # run it eagerly for a known reason, or raise if the cache is strict


class Miss:
    """One call on its way through the handler."""

    hashes = Hashes(0, 0, 0)
    candidate: Candidate | None = None
    recurrence = Recurrence(0)
    stream = 0
    is_free = False  # the time budget neither delays it nor counts it
    change: str | None = None  # how its state differs from that of the latest warm-up or replay
    arrays: tuple[Any, ...] = ()  # in the order of the candidate's placement
    choice: Choice | None = None
    copy_inputs_problem: str | None = None

    def __init__(self, call: Call, state: KeyState) -> None:
        self.call, self.state, self.history = call, state, state.history
        self.backoff: Backoff = state.backoff
        # Whether its warm-up or capture would count against the time budget.
        self.is_extra = (
            self.history.has_captured
            or state.submodules is not None
            or self.history.warm_ups >= FIRST_WARM_UPS
        )

    def owners(self) -> list[object]:
        """Return the live objects that the first call with these weights was given."""
        references = self.choice.weight_set.owners if self.choice else ()
        return [each for owner in references if (each := owner()) is not None]

    def known_refusal(self) -> Refusal:
        assert self.candidate is not None and self.candidate.refusal is not None
        return self.candidate.refusal


class Decider:
    """Chooses the next step for each miss of one cache, and owns its candidates."""

    def __init__(
        self, store: EntryStore, options: Options, ignored: Ignored, time_budget: TimeBudget
    ) -> None:
        self.time_budget, self._savings = time_budget, time_budget.savings_of(store.table)
        self.store, self.table, self.options, self.ignored = store, store.table, options, ignored
        self.most_remembered = max(FEWEST_REMEMBERED, 4 * options.max_entries)
        self.candidates = Candidates(
            max(2 * options.max_entries, 2 * FREE_WARM_UPS),
            self.most_remembered,
            self.store.admission.note_unused_warm_up,
        )
        self.free_warm_ups_used = 0

    def state_of(self, call: Call) -> KeyState:
        states = self.table.states
        if (state := states.get(call.key)) is not None:
            return state
        if not callable(call.function):
            raise TypeError(f"run() takes a key and then a function, not a {type(call.function).__name__}.")
        if len(states) >= self.most_remembered:
            with self.store.lock:
                idle = [
                    key for key, state in list(states.items()) if not (state.groups or state.history.searches)
                ]
                for key in idle[: len(idle) // 2]:
                    self.table.remove(key)
        state = KeyState(History())
        state.backoff, state.history.repertoire = Backoff(), Repertoire()
        return states.setdefault(call.key, state)

    def forget(self, candidate: Candidate) -> None:
        with self.store.lock:
            self.candidates.remove(candidate)

    def forget_keys(self, keys: Sequence[Hashable]) -> None:
        with self.store.lock:
            states = [state for key in keys if (state := self.table.states.get(key))]
            self.candidates.forget({state.history.serial for state in states})
            for state in states:
                for entry in state.entries():
                    self.store.drop(entry)
            for key in keys:
                self.table.remove(key)
            self.store.admission.wasted = self.free_warm_ups_used = self.table.misses_since_progress = 0

    def identify(self, miss: Miss) -> bool:
        """Set the miss's stream and hashes. Return False if the caller is capturing that stream."""
        call = miss.call
        context, stream = where(call.stream)
        miss.stream = stream
        if not context:
            refuse_forked_child()
        if self.options.check == "graph":
            miss.hashes = Hashes(miss.history.serial, place := hash((context, stream)) % 2**64, place)
        else:
            miss.hashes = Hashes(miss.history.serial, *hashes_of(call)[:2])
        return not (stream and is_being_captured(stream))

    def decide(self, miss: Miss) -> Next:
        if not self.identify(miss):
            return Next.EAGER
        table, history = self.table, miss.history
        if (refusal := history.disabled.get(miss.hashes.structure)) is not None:
            raise Refused(refusal)
        table.clock += 1
        history.misses += 1
        history.repertoire.note_miss(miss.hashes.identity)
        miss.backoff.note_miss(perf_counter())
        recurrence = self.candidates.recurrence(miss.hashes)
        miss.recurrence = recurrence or self.candidates.note_first(miss.hashes, Recurrence(table.clock))
        with self.store.lock:
            miss.candidate, miss.arrays = self.candidates.match(miss.hashes, miss.call)
        candidate = miss.candidate
        if candidate is not None and not candidate.is_due_for_a_try(self.options.strict):
            return Next.REFUSE
        is_unsure = candidate is not None and bool(
            candidate.warm_up.refusal or candidate.warm_up.is_tentative
        )
        miss.is_extra |= self._is_later_submodule(history) and (candidate is None or is_unsure)
        if candidate is not None and candidate.warm_up.guards is not None and not is_unsure:
            if (step := self._place(miss, candidate)) is not None:
                return step
            candidate = miss.candidate
        if candidate is None:
            self._note_change(miss)
            if self.skip_if_backing_off(miss):
                return Next.EAGER
            if self.options.strict and miss.recurrence.failed_warm_up is not None:
                self._refuse_before_running(miss)
                return Next.REFUSE
        if candidate is None and recurrence is None:
            table.misses_since_progress += 1
            miss.is_extra |= bool(history.warm_ups)  # This call may never come again.
            has_time = not miss.is_extra or self._has_time(miss, price_of_a_guess(history.warm_up_overhead))
            if self.free_warm_ups_used >= FREE_WARM_UPS or not has_time:
                return Next.EAGER
            self.free_warm_ups_used += 1
            return Next.WARM_UP
        if miss.is_extra and not self._can_afford(miss):
            history.note = "runs eagerly for now: earlier calls have used up the time for capturing"
            if candidate is None and miss.recurrence.warm_ups:  # Its warm-up has not matched it.
                miss.backoff.note_failure()
            else:  # It only waits for its turn, which is no sign that the key will never replay.
                history.misses -= 1
            if self._is_later_submodule(history):
                miss.state.skips_left = SKIPS_WHILE_WAITING
            return Next.EAGER
        if not self._is_admitted(miss):
            return Next.EAGER
        table.misses_since_progress = 0
        if candidate is None or is_unsure:
            return Next.WARM_UP
        if (step := self._weigh_check(miss, candidate)) is not None:
            return step
        history.misses, history.never_replays = 0, False  # even if another thread's capture is in the way
        return Next.CAPTURE

    def _is_later_submodule(self, history: History) -> bool:
        """Return whether the key is a submodule's without a graph, in a model that already has one."""
        return history.is_submodule and self.time_budget.has_graph and not history.has_captured

    def _can_afford(self, miss: Miss) -> bool:
        """Return whether there is time to warm up or capture a call that has recurred."""
        history = miss.history
        if miss.state.submodules is not None:  # Its modules come first.
            return self._has_time(miss, history.warm_up_overhead)
        if not self._is_later_submodule(history) and history.repertoire.take_free_attempt(
            miss.hashes.identity
        ):
            miss.is_free = True
            return True
        # A capture may overdraw the budget by its own warm-up, which would otherwise lie unused.
        return self._has_time(miss, -history.warm_up_overhead if miss.candidate else 0)

    def _has_time(self, miss: Miss, seconds: float) -> bool:
        """Return whether the budget has `seconds` left. Options that ask for graphs are exempt from it."""
        options = self.options
        is_exempt = options.strict or options.buckets or options.check == "graph" or miss.call.generation
        return bool(is_exempt) or self.time_budget.balance() >= seconds

    def charge(self, miss: Miss, seconds: float) -> None:
        """Count the time of a warm-up or a capture, unless it goes towards the first graph."""
        if (miss.is_extra or self.time_budget.is_in_use) and not miss.is_free:
            self.time_budget.charge(seconds)

    def _weigh_check(self, miss: Miss, candidate: Candidate) -> Next | None:
        """Return None if a replay would be worth its guards' time. A generation bypasses the guards."""
        cost, guards = candidate.check_cost, candidate.warm_up.guards
        if miss.call.generation or guards is None:
            return None
        cost.measure(guards, miss.call)
        if not cost.is_in_doubt():
            return None
        if cost.needs_eager_sample():
            return Next.TIME
        if refusal := cost.refusal():
            candidate.postpone(refusal)
            return Next.REFUSE
        return None

    def _place(self, miss: Miss, candidate: Candidate) -> Next | None:
        """Choose the arrays to copy. Return None if the others have had these addresses before."""
        history, placement, addresses = miss.history, candidate.placement, addresses_of(miss.arrays)
        if placement.budget is None and candidate.stopwatch is not None:
            placement.budget = candidate.stopwatch.affordable_bytes()
        with self.store.lock:
            weight_set = placement.observe(addresses, owners_of(miss.call))
            history.arguments_move |= placement.has_moving_argument(weight_set)
            choice = placement.choose(weight_set, addresses, self._arguments_move(history))
            # Large arrays that come again are better used in place, unless they only come again by chance.
            is_by_chance = choice.is_over_budget and not weight_set.reallocated <= choice.copied
            if is_by_chance and candidate.stopwatch is None:
                return Next.TIME
            is_new = self.candidates.recurrence(candidate.hashes_of(choice)) is None
            if choice.is_over_budget and (is_new or is_by_chance):
                generous = placement.choose(
                    weight_set, addresses, self._arguments_move(history), placement.allowance()
                )
                choice = choice if generous.is_over_budget else generous
            miss.choice = choice
            if candidate.should_have_matched(choice):
                self.candidates.remove(candidate)
                miss.candidate = None
                return None
        if (recurrence := self.candidates.recurrence(candidate.hashes_of(choice))) is not None:
            self._note_change(miss)
            miss.recurrence = recurrence
            return None
        self.candidates.note_first(candidate.hashes_of(choice), Recurrence(self.table.clock))
        history.change = placement.explain(choice) or "its arrays are aligned or overlap in a new way"
        history.note, miss.copy_inputs_problem = None, placement.copy_inputs_problem(choice)
        history.never_replays |= history.misses >= MISSES_BEFORE_A_WARNING
        self.table.misses_since_progress += 1
        return Next.TIME if choice.is_over_budget and candidate.stopwatch is None else Next.EAGER

    def _arguments_move(self, history: History) -> bool:
        return history.arguments_move or self.options.buckets is not None

    def _is_admitted(self, miss: Miss) -> bool:
        replaces = self.options.check == "graph" and miss.hashes.structure in miss.state.groups
        with self.store.lock:
            delay = None if replaces else self.store.admission.delay(miss.recurrence, self.store.max_bytes)
        miss.recurrence.last_seen = self.table.clock
        miss.history.delay = delay
        if delay:
            self.table.misses_since_progress += 1
            miss.history.note = f"runs eagerly for now: {delay}"
        return not delay

    def _note_change(self, miss: Miss) -> None:
        history, recent = miss.history, miss.state.recent
        guards = (
            recent.guards if recent is not None and recent.last_used > history.latest_at else history.latest
        )
        if guards is not None and (change := difference(guards, miss.call)):
            history.change, history.note, miss.change = change, None, change
            history.has_argument_changed = change.partition(" ")[0] in argument_names(miss.call)

    def skip_if_backing_off(self, miss: Miss) -> bool:
        skips = 0 if self.options.strict else miss.backoff.calls_to_skip(perf_counter())
        if skips:
            miss.state.skips_left = skips
            log.debug("%r runs eagerly for %d calls before the next attempt", miss.call.key, skips)
        miss.history.never_replays |= bool(skips) or miss.history.misses >= MISSES_BEFORE_A_WARNING
        return bool(skips)

    def note_warm_up(self, miss: Miss, summary: WarmUpResult) -> Refusal | None:
        """Make a candidate of a warm-up. Return a refusal once one call's warm-ups keep ending with one."""
        earlier, history = miss.candidate, miss.history
        path, earlier_paths = summary.trace.breaks, earlier.paths if earlier else []
        if not summary.refusal and branching.is_tentative(path, earlier_paths):
            summary.is_tentative, summary.refusal = True, branching.refusal_for_changes(path, earlier_paths)
        # A change to an argument that is new each time, such as a batch, does not reach the next call.
        if (
            summary.own_change
            and history.own_change
            and _subject(miss.change) != _subject(history.own_change)
        ):
            summary.changes_own_state = None
        history.own_change = summary.own_change
        candidate = miss.candidate = Candidate(miss.hashes, summary, earlier)
        candidate.is_speculative = not miss.recurrence.streak
        with self.store.lock:
            if earlier is not None:
                self.candidates.remove(earlier)
            self.candidates.add(candidate)
            weight_set = candidate.placement.observe(summary.addresses, summary.owners)
            choice = candidate.placement.choose(weight_set, summary.addresses, self._arguments_move(history))
            self.candidates.note_first(candidate.hashes_of(choice), miss.recurrence)
        refusal = summary.refusal or summary.changes_own_state
        history.refusal = refusal and refusal.at(place_of_definition(miss.call.function))
        history.latest, history.latest_at = summary.guards, self.table.clock
        log.debug("%r warmed up: %s", miss.call.key, refusal or "it can be captured")

        recurrence = miss.recurrence
        recurrence.warm_ups, history.warm_ups = recurrence.warm_ups + 1, history.warm_ups + 1
        if (recurrence.warm_ups > 1 and not earlier_paths) or refusal:
            miss.backoff.note_failure()
        recurrence.refusals = recurrence.refusals + 1 if summary.refusal else 0
        recurrence.state_changes = recurrence.state_changes + 1 if summary.changes_own_state else 0
        is_lasting = recurrence.refusals > 1 or (summary.is_tentative and summary.refusal)
        if refusal and (is_lasting or recurrence.state_changes >= WARM_UPS_THAT_CHANGE_STATE):
            recurrence.failed_warm_up = summary
            return refusal
        return None

    def _refuse_before_running(self, miss: Miss) -> None:
        """Add a refused candidate for the present state, so that a strict cache raises before the call."""
        summary, miss.recurrence.failed_warm_up = miss.recurrence.failed_warm_up, None
        assert summary is not None
        summary = replace(summary, refusal=summary.refusal or summary.changes_own_state)
        WarmUp(
            miss.call, self.options, self.ignored, miss.history.compared_paths, summary.trace
        ).describe_state(summary)
        miss.candidate = Candidate(miss.hashes, summary)
        miss.candidate.postpone(miss.known_refusal())
        with self.store.lock:
            self.candidates.add(miss.candidate)

    def input_plan(self, miss: Miss) -> InputPlan:
        if miss.candidate is None or miss.choice is None:
            return InputPlan()
        placement, copied = miss.candidate.placement, sorted(miss.choice.copied)
        return InputPlan(
            [miss.arrays[position] for position in copied],
            [miss.arrays[position] for position in copied if placement.arrays[position].is_replaced],
            None if placement.counts_replaced else placement.allowance(),
            miss.history.in_place_paths,
        )

    def note_capture(self, miss: Miss, candidate: Candidate, entry: Entry, seconds: float) -> None:
        """Record a capture. The function took `seconds`, which unlike a warm-up's include no set-up."""
        candidate.check_cost.traced_seconds = self._savings.traced_seconds = seconds
        self.time_budget.has_graph = True
        if candidate.check_cost.is_in_doubt() and candidate.check_cost.needs_eager_sample():
            self.store.drop(entry)  # It is captured again if a timed call shows that it pays.
            return
        miss.state.backoff, miss.recurrence.warm_ups, miss.recurrence.streak = Backoff(), 0, 0
        candidate.refusal, candidate.failures, candidate.is_speculative = None, 0, True
        self.free_warm_ups_used = max(0, self.free_warm_ups_used - FREE_WARM_UPS_PER_CAPTURE)
        if miss.choice is not None:
            if (superseded := candidate.entry_at(miss.choice)) is not None:
                self.store.drop(superseded)
            candidate.note_capture(miss.choice, entry)

    def note_failed_capture(self, miss: Miss, candidate: Candidate, refusal: Refusal, seconds: float) -> None:
        candidate.postpone(refusal)
        candidate.is_reported = False
        miss.backoff.note_overhead(seconds, 0)
        miss.backoff.note_failure()
