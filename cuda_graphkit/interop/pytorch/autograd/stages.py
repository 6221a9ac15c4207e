"""The backward pass through one part of a tape, as a function of its gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from cuda_graphkit.interop.pytorch.autograd.partition import Part
from cuda_graphkit.interop.pytorch.autograd.rewinds import Rewinds
from cuda_graphkit.interop.pytorch.autograd.saved import SavedTensors

ENGINE = torch.autograd.Variable._execution_engine


def _nothing(gradients: Sequence[Any]) -> tuple[None, ...]:
    return (None,) * len(gradients)


class Stage:
    """It leaves the tape as it found it, so that it can run for every replay.

    A reentrant checkpoint only works where gradients are accumulated. For that it has the proxies' `leaves`.
    """

    unseen: Collection[int] = ()  # the targets whose gradients nobody wants

    def __init__(
        self,
        part: Part,
        saved: SavedTensors,
        positions: Sequence[int],
        rewinds: Rewinds,
        is_overwritten: Callable[[int], bool],
        leaves: Sequence[Any] | None,
        owners: object,
    ) -> None:
        self.roots = [GradientEdge(*edge) for edge in part.roots]
        self.targets = tuple(GradientEdge(*edge) for edge in part.targets)
        self.cuts = list({node for node, _ in part.targets}.intersection(part.crossed))
        self.contexts = [
            (node, dict(vars(node))) for node in part.nodes if isinstance(node, BackwardCFunction)
        ]
        self.saved, self.positions, self.rewinds = saved, positions, rewinds
        self.is_overwritten, self.leaves, self.owners = is_overwritten, leaves, owners

    def __call__(
        self, gradients: Sequence[Any], arrays: Sequence[Any], held: object, accumulates: bool
    ) -> Any:
        """`held` is what Python code in the tape may read, and is here for the check to find."""
        with ExitStack() as stack:
            stack.callback(setattr, self.saved, "arrays", self.saved.arrays)
            self.saved.arrays = dict(zip(self.positions, arrays, strict=True))
            stack.callback(self._restore_contexts)
            for node in self.cuts:  # their gradients go on through the stage that they belong to
                stack.enter_context(node.register_prehook(_nothing))
            differentiate = partial(self._differentiate, gradients, accumulates)
            found = self.rewinds.around(differentiate) if self.rewinds.kept else differentiate()
        return tuple(None if at in self.unseen else self._own(each) for at, each in enumerate(found))

    def _own(self, gradient: Any) -> Any:
        """A custom function may return what its forward computed, which the next replay overwrites."""
        has_memory = gradient is not None and torch._C._has_storage(gradient)
        return gradient.clone() if has_memory and self.is_overwritten(gradient.data_ptr()) else gradient

    def _differentiate(self, gradients: Sequence[Any], accumulates: bool) -> Sequence[Any]:
        roots, given = zip(
            *(each for each in zip(self.roots, gradients, strict=True) if each[1] is not None), strict=True
        )
        # Not through torch.autograd, whose code would make the check follow every parameter's `.grad`.
        run = partial(ENGINE.run_backward, roots, given, True, False, allow_unreachable=True)
        if self.leaves is None or not accumulates:
            found: Sequence[Any] = run(self.targets, accumulate_grad=False)
            return found
        try:
            run((), accumulate_grad=True)
            return [leaf.grad for leaf in self.leaves]
        finally:
            for leaf in self.leaves:
                leaf.grad = None

    def _restore_contexts(self) -> None:
        for context, attributes in self.contexts:
            vars(context).clear()
            vars(context).update(attributes)
