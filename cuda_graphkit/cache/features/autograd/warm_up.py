"""Finds out in a warm-up whether a call's results need gradients, and whether a replay could give them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType

from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.results import ResultPlan
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.library import Library


class GradientCheck(Feature):
    """Sets `Trace.taped` if the results need gradients, and refuses calls that cannot have a tape.

    `disable` makes calls like this one eager. It is called if the warm-up's backward pass shows a reason.
    """

    def __init__(self, disable: Callable[[Refusal], object], warm_up: WarmUp) -> None:
        assert warm_up.tracer is not None
        self.tracer, self.options, self._disable = warm_up.tracer, warm_up.options, disable

    def during(self, stack: ExitStack) -> None:
        for library in self.tracer.libraries:
            hooks = library.saving_hooks()
            self.tracer.hidden_code.update(id(each.__code__) for each in hooks if type(each) is FunctionType)
            library.note_saved_rng_offsets(stack, self.tracer.trace.rng_offsets)

    def on_result_plan(self, result_plan: ResultPlan) -> None:
        if not result_plan.with_history:
            return
        library, disable = rule_of(result_plan.with_history[0]).library, self._disable
        assert library is not None
        self.tracer.trace.taped = library

        def on_backward(reason: Uncacheable | None) -> None:
            if reason is not None:
                disable(Refusal.of(Kind.HISTORY, reason))

        library.call_on_backward(result_plan.with_history, on_backward)
        if refusal := self._refusal(library):
            raise Refused(refusal)

    def _refusal(self, library: Library) -> Refusal | None:
        tracer, trace = self.tracer, self.tracer.trace
        if reason := library.refusal_for_taping(trace.codes, tracer.snapshot.names):
            return Refusal.of(Kind.UNSTORABLE, reason)
        if self.options.check == "graph":
            return Refusal(Kind.UNSTORABLE, "its result needs autograd", remedy="Use the default `check`")
        if library.saving_hooks() and (trace.breaks or trace.draws):
            detail = "it branches on the host, so a checkpoint's two runs could save other tensors"
            return Refusal(Kind.UNSTORABLE, detail, remedy="Put the checkpoint inside the function")
        if trace.takes_identities:
            name = "id" if "id" in trace.users_names else "hash"
            detail = (
                f"its result needs autograd, and it calls {name}(), which tells a parameter from its proxy"
            )
            return Refusal(Kind.UNSTORABLE, detail, tracer.place_of(name), "Run backward inside the function")
        return None
