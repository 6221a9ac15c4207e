"""Finds out in a warm-up whether a call's results need gradients, and whether a replay could give them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType

from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.recipes import Recipe
from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.duties import Library


class GradientCheck(Feature):
    """Sets the trace's `taped`. `bar` keeps calls like this one eager, if its backward pass needs it."""

    def __init__(self, bar: Callable[[Refusal], object], warm_up: WarmUp) -> None:
        assert warm_up.watch is not None
        self.watch, self.options, self._bar = warm_up.watch, warm_up.options, bar

    def during(self, stack: ExitStack) -> None:
        for library in self.watch.libraries:
            hooks = library.saving_hooks()
            self.watch.hidden_code.update(id(each.__code__) for each in hooks if type(each) is FunctionType)
            library.note_saved_rng_offsets(stack, self.watch.walk.reach.rng_offsets)

    def on_recipe(self, recipe: Recipe) -> None:
        if not recipe.with_history:
            return
        library, bar = rule_of(recipe.with_history[0]).library, self._bar
        assert library is not None
        self.watch.walk.reach.taped = library

        def on_backward(objection: Uncacheable | None) -> None:
            if objection is not None:
                bar(Refusal.of(Kind.HISTORY, objection))

        library.call_on_backward(recipe.with_history, on_backward)
        if refusal := self._refusal(library):
            raise Refused(refusal)

    def _refusal(self, library: Library) -> Refusal | None:
        watch, reach = self.watch, self.watch.walk.reach
        if objection := library.objection_to_taping(watch.snapshot.names):
            return Refusal.of(Kind.UNSTORABLE, objection)
        if self.options.check == "graph":
            return Refusal(Kind.UNSTORABLE, "its result needs autograd", remedy="Use the default `check`")
        if library.saving_hooks() and watch.asks_about_capture():
            detail = (
                "it takes another path under capture, so a checkpoint's two runs could save other tensors"
            )
            return Refusal(Kind.UNSTORABLE, detail, remedy="Put the checkpoint inside the function")
        if reach.takes_identities:
            name = "id" if "id" in reach.users_names else "hash"
            detail = (
                f"its result needs autograd, and it calls {name}(), which tells a parameter from its proxy"
            )
            return Refusal(Kind.UNSTORABLE, detail, watch.place_of(name), "Run backward inside the function")
        return None
