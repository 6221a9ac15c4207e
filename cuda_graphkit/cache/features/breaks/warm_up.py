"""What a warm-up learns at each marked function, which really runs there, out of the watch's sight."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from types import FrameType, MethodType
from typing import Any

from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.features.breaks.replay import are_the_same, contents_of
from cuda_graphkit.cache.features.breaks.returned import Discarded, Frozen, PassedOn, Returned, form_of
from cuda_graphkit.cache.marked import eager, marked_calls, name_of
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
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

# A replay calls whatever function the mark has then, so nothing of it is compared.
WRAPPERS[eager] = ()
KEEP_APART = "Keep that state to marked functions, or in a device array, or name it in `ignore=`"


@dataclass
class Break:
    """One call of a marked function."""

    name: str
    returned: Returned

    def is_relied_on(self) -> bool:
        return self.returned not in (Discarded(), PassedOn(), Frozen(None))

    def refusal_if_unlike(self, earlier: Break) -> Refusal | None:
        """Compare with the same call in an earlier warm-up."""
        detail = f"the marked function `{self.name}` returns a host value or a shape that changes"
        remedy = "Return a device array of one shape, or only pass the value on"
        return None if self == earlier else Refusal(Kind.BREAK, detail, remedy=remedy)


def passed_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a result can be, or be a view of."""
    return [each for each in (*args, *kwargs.values()) if rule_of(each).reader]


def _spans(values: list[Any]) -> list[Region]:
    return [describe(each).span() for each in values if rule_of(each).reader]


class EagerStepPlan:
    """The recipe of a marked function's call: the effects so far, and then the function and its arguments."""

    def __init__(self, tracer: Tracer, changes: list[Change], operands: Operands, arrays: NewArrays) -> None:
        self.tracer, self.result_plan = (
            tracer,
            ResultPlan(tracer.snapshot, tracer.ignored_state, operands, arrays),
        )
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
    """What puts the libraries in the modes that the call has entered by now."""
    changed = [(library, setting) for library, setting, before in tracer.settings if setting.read() != before]
    for _, setting in changed:
        if not setting.is_mode:
            raise Uncacheable(f"another value of {setting.name}", "Call it outside the block that sets that")
    return [library.present_modes() for library in {library for library, _ in changed}]


class BreakLearner(Feature):
    """Fills the reach's `breaks`, and the watch's refusals."""

    def __init__(self, warm_up: WarmUp) -> None:
        assert warm_up.tracer is not None
        self.tracer, self.options, self.without_modes = (
            warm_up.tracer,
            warm_up.options,
            warm_up.tracer.without_modes,
        )

    def during(self, stack: ExitStack) -> None:
        self.tracer.on_marked_call = self.on_marked_call

    def on_result_plan(self, result_plan: ResultPlan) -> None:
        breaks = self.tracer.trace.breaks
        if breaks and (result_plan.with_history or self.options.check == "graph"):
            other = (
                "its result needs autograd"
                if result_plan.with_history
                else "check='graph' cannot see what that changes"
            )
            detail = f"it calls the marked function `{breaks[0].name}`, and {other}"
            raise Refused(Refusal(Kind.BREAK, detail, remedy="Graph the code on either side of it"))

    def on_marked_call(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        listener, marked_calls.listener = marked_calls.listener, None
        try:
            name = name_of(marked)
            self._carefully(name, frame, "would be given", changed_modes, self.tracer)
            before = self._carefully(
                name, frame, "would be given", self.without_modes, self._before, marked, args, kwargs, frame
            )
            result = marked.__wrapped__(*args, **kwargs)
            if before is not None:
                self._carefully(name, frame, "changes", self.without_modes, before)
                passed = passed_values(args, kwargs)
                form = self._carefully(
                    name, frame, "returns", self.without_modes, self._form, marked, result, passed, frame
                )
                self.tracer.trace.breaks.append(Break(name, form or Discarded()))
            return result
        finally:
            marked_calls.listener = listener

    def _carefully(
        self, name: str, frame: FrameType, verb: str, method: Callable[..., Any], *args: Any
    ) -> Any:
        """The user's function is running, and must not hear of our troubles."""
        try:
            return method(*args) if self.tracer.is_complete else None
        except Uncacheable as reason:
            detail = f"the marked function `{name}` {verb} {reason.detail}"
            refusal = Refusal(Kind.BREAK, detail, self.tracer.users_line(frame), reason.remedy)
        except Exception as error:
            refusal = Refusal.for_error(error)
        self.tracer.refusals.append(refusal)
        return None

    def _before(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Callable[[], None]:
        """Returns what finds out, afterwards, whether the function has changed what the rest can see."""
        tracer, snapshot = self.tracer, self.tracer.snapshot
        own = (each for each in tracer.frames(frame) if origin_of_namespace(each.f_globals) is Origin.USER)
        if any(
            call_sites.is_inside_try(each)
            for each in own
            if not each.f_code.co_filename.startswith(INSTALLED_FOLDERS)
        ):
            raise Uncacheable("no `except` or `finally` block to raise into", "Move the `try` into it")
        tracer.expose_namespaces()
        earlier = Effects(tracer)
        # A filled memo may be set-up. That is judged when the call ends, as it is without breaks.
        changes = [each for each in earlier.changes if not each.record.is_memo]
        plan = EagerStepPlan(tracer, changes, Operands(), NewArrays(snapshot))
        plan.add_call(marked, args, kwargs)
        made, contents = plan.result_plan.mutable, contents_of(plan.result_plan.mutable)
        differentiated: list[object] = []
        if plan.result_plan.with_history and (library := rule_of(plan.result_plan.with_history[0]).library):
            library.call_on_backward(plan.result_plan.with_history, differentiated.append)

        def compare() -> None:
            later = Effects(tracer)
            for probe in later.moved_on:
                if not any(probe is each for each in earlier.moved_on):
                    snapshot.consumed[id(probe.value)] = probe._replace(before=probe.read(probe.value))
            if path := _first_difference(earlier.changes, later.changes):
                raise Uncacheable(f"`{path}`, which the rest of the call can read", KEEP_APART)
            if not are_the_same(contents, contents_of(made)):
                raise Uncacheable("an object that the call has made", "Return the new values")
            if differentiated:
                raise Uncacheable(
                    "gradients, by a backward pass through the graph", "Run backward outside it"
                )

        return compare

    def _form(self, marked: eager[..., Any], result: Any, passed: list[Any], frame: FrameType) -> Returned:
        called = call_sites.callee(frame)
        if called is eager or (called.__func__ if type(called) is MethodType else called) is marked:
            if call_sites.discards_result(frame):
                return Discarded()
            outer = list(self.tracer.frames(frame))
            if all(map(call_sites.only_returns_result, outer)) and all(
                origin_of_namespace(each.f_globals) is Origin.LIBRARY for each in outer[1:]
            ):
                return PassedOn()
        form, new = form_of(result, passed), list[Any]()
        form.collect(result, passed, new)
        spans = _spans(new)
        reached = Regions([*map(Record.span, self.tracer.snapshot.arrays), *_spans(passed)])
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
