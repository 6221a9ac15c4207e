"""Plans the call of a marked function, and finds in a warm-up whether a replay could make it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType, MethodType
from typing import Any

from cuda_graphkit.cache.features.breaks.changes import ObjectContents, are_the_same
from cuda_graphkit.cache.features.breaks.path import is_only_returned_above
from cuda_graphkit.cache.features.breaks.returned import Discarded, PassedOn, Returned, form_of
from cuda_graphkit.cache.marked import eager
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.replay.arrays import NewArrays, describe
from cuda_graphkit.cache.replay.results import ResultPlan
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.cache.state.origins import INSTALLED_FOLDERS, Origin, origin_of_namespace
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import WRAPPERS, rule_of
from cuda_graphkit.cache.trace import call_sites
from cuda_graphkit.cache.trace.effects import Change, Effects
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import Region, Uncacheable

# A replay calls whichever function the mark holds at the time, so that function needs no guards.
WRAPPERS[eager] = ()
KEEP_APART = "Keep that state to marked functions, or in a device array, or name it in `ignore=`"


def passed_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arrays among the arguments. A result can be one of them, or a view of one."""
    return [each for each in (*args, *kwargs.values()) if rule_of(each).reader]


def _spans(values: list[Any]) -> list[Region]:
    return [describe(each).span() for each in values if rule_of(each).reader]


class CallPlan:
    """Plans how a replay stores the effects so far, and then builds a marked function's arguments."""

    def __init__(self, tracer: Tracer, changes: list[Change], operands: Operands, arrays: NewArrays) -> None:
        self.tracer = tracer
        self.result_plan = ResultPlan(tracer.snapshot, tracer.ignored_state, operands, arrays)
        arrays.allows_history = self.result_plan.makes_functions = True
        tracer.snapshot.unvisited[id(tracer.call.stream)] = tracer.call.stream
        for change in changes:
            if not change.can_be_stored():
                raise Uncacheable(f"`{change.path()}` as it was just changed", "Move that change after it")
            self.result_plan.stores(change)

    def add_call(self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        result_plan, snapshot = self.result_plan, self.tracer.snapshot
        self.is_marked = snapshot.record_of(marked) is not None or id(marked) in snapshot.unvisited
        self.function = result_plan.slot_of(marked if self.is_marked else marked.__wrapped__)
        self.args = [result_plan.slot_of(each) for each in args]
        self.kwargs = {name: result_plan.slot_of(each) for name, each in kwargs.items()}
        self.passed = [result_plan.slot_of(each) for each in passed_values(args, kwargs)]


def changed_modes(tracer: Tracer) -> list[Callable[[], AbstractContextManager[object]]]:
    """Return the context managers that put the libraries in the modes which the call has entered by now."""
    changed = [(library, setting) for library, setting, before in tracer.settings if setting.read() != before]
    for _, setting in changed:
        if not setting.is_mode:
            raise Uncacheable(f"another value of {setting.name}", "Call it outside the block that sets that")
    return [library.present_modes() for library in {library for library, _ in changed}]


class CallCheck:
    """Checks one call in a warm-up, and is made just before it. Each method may raise Uncacheable."""

    def __init__(
        self,
        tracer: Tracer,
        marked: eager[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        frame: FrameType,
    ) -> None:
        self._tracer, self._marked, self._passed = tracer, marked, passed_values(args, kwargs)
        own = (each for each in tracer.frames(frame) if origin_of_namespace(each.f_globals) is Origin.USER)
        if marked._may_raise and any(
            call_sites.is_inside_try(each)
            for each in own
            if not each.f_code.co_filename.startswith(INSTALLED_FOLDERS)
        ):
            raise Uncacheable("no `except` or `finally` block to raise into", "Move the `try` into it")
        self._earlier, changes = None, []
        if not marked._is_isolated:
            tracer.expose_namespaces()
            self._earlier = Effects(tracer)
            # A filled memo may be set-up. That is judged when the call ends, as it is without breaks.
            changes = [each for each in self._earlier.changes if not each.record.is_memo]
        plan = CallPlan(tracer, changes, Operands(), NewArrays(tracer.snapshot))
        plan.add_call(marked, args, kwargs)
        self._made = ObjectContents(plan.result_plan.mutable)
        self._backward_passes: list[object] = []
        if (with_history := plan.result_plan.with_history) and (library := rule_of(with_history[0]).library):
            library.call_on_backward(with_history, self._backward_passes.append)

    def check_changes(self) -> None:
        """Refuse a function that has changed what the rest of the call can see."""
        if self._earlier is None:
            return
        earlier, later = self._earlier, Effects(self._tracer)
        for probe in later.moved_on:
            if not any(probe is each for each in earlier.moved_on):
                self._tracer.snapshot.consumed[id(probe.value)] = probe._replace(
                    before=probe.read(probe.value)
                )
        if path := _first_difference(earlier.changes, later.changes):
            raise Uncacheable(f"`{path}`, which the rest of the call can read", KEEP_APART)
        if self._made.changes():
            raise Uncacheable("an object that the call has made", "Return the new values")
        if self._backward_passes:
            raise Uncacheable("gradients, by a backward pass through the graph", "Run backward outside it")

    def form_of(self, result: Any, frame: FrameType) -> Returned:
        called, passed = call_sites.callee(frame), self._passed
        if called is eager or (called.__func__ if type(called) is MethodType else called) is self._marked:
            if call_sites.discards_result(frame):
                return Discarded()
            if call_sites.only_returns_result(frame) and is_only_returned_above(frame, self._tracer):
                return PassedOn()
        form, new = form_of(result, passed), list[Any]()
        form.collect(result, passed, new)
        spans = _spans(new)
        reached = Regions([*map(Record.span, self._tracer.snapshot.arrays), *_spans(passed)])
        if Regions(spans).size() < sum(end - first for first, end in spans) or any(
            reached.overlaps(*each) for each in spans
        ):
            raise Uncacheable("an array whose memory the call reaches in another way too", "Return a copy")
        return form


def _first_difference(earlier: list[Change], later: list[Change]) -> str | None:
    for ones, others in ((later, earlier), (earlier, later)):
        known = {id(each.part): each for each in others}
        for change in ones:
            other = known.get(id(change.part))
            if (
                other is None
                or list(other.keys) != list(change.keys)
                or not are_the_same(other.values, change.values)
            ):
                return change.path()
    return None
