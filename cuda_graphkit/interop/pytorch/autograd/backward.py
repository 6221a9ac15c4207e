"""Runs a tape, as a function from the gradients of the results to those of the inputs.

The whole tape runs in one call of PyTorch's engine, which therefore launches eager's kernels in eager's
order. Running it in pieces would add up gradients in another order, and would send undefined gradients
through the nodes between the pieces, from which cuDNN's attention computes NaNs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from cuda_graphkit.interop.pytorch.autograd.dependencies import members
from cuda_graphkit.interop.pytorch.autograd.rng import CheckpointStates
from cuda_graphkit.interop.pytorch.autograd.saved import SavedTensors

# The engine is called directly, because torch.autograd's Python code names `.grad`, and the cache would then
# guard the gradient of every parameter.
ENGINE = torch.autograd.Variable._execution_engine


def run_engine(roots: Sequence[Any], gradients: Sequence[Any], targets: Sequence[Any] | None) -> Any:
    """Return the gradients of `targets`, or with None accumulate them in the leaves. The graph is kept."""
    given = [(root, each) for root, each in zip(roots, gradients, strict=True) if each is not None]
    if not given or (targets is not None and not targets):
        return [None] * len(targets or ())
    return ENGINE.run_backward(
        *zip(*given, strict=True),
        True,
        torch.is_grad_enabled(),
        tuple(targets or ()),
        allow_unreachable=True,
        accumulate_grad=targets is None,
    )


@dataclass(eq=False)
class TapeBackward:
    """The backward pass of one tape. It leaves the tape unchanged, so that it can run after every replay.

    `edges` has the call's results, and then its inputs. A set of them is an integer with a bit for each.
    """

    edges: Sequence[GradientEdge]
    unwanted: Collection[int]  # the leaves that the call made and dropped, whose gradients nobody can see
    leaves: dict[int, Any]  # the inputs' proxies, if the tape has a reentrant checkpoint
    contexts: Sequence[tuple[Any, dict[str, Any]]]  # the custom functions, with their attributes as recorded
    saved: SavedTensors
    positions: Sequence[int]  # which of the call's arrays the tape has saved
    checkpoint_states: CheckpointStates
    is_overwritten: Callable[[int], bool]  # whether the next replay overwrites an address
    owners: object  # keeps the tape's nodes alive

    def __call__(
        self,
        gradients: Sequence[Any],
        arrays: Sequence[Any],
        held: object,
        wanted: int,
        replaced: int,
        accumulates: bool,
    ) -> tuple[Any, ...]:
        """Return a gradient, or None, for each of the `wanted` edges.

        A result's entry in `gradients` is added to what later results pass back to it, unless the result is
        in `replaced`. A reentrant checkpoint only works if the pass `accumulates` in the leaves. `held` has
        the objects that hooks and custom functions may read, and is passed so that the cache guards them.
        """
        indices = members(wanted)
        found = self.run(arrays, partial(self._differentiate, gradients, indices, replaced, accumulates))
        return tuple(
            None if index in self.unwanted else self.lasting(each)
            for index, each in zip(indices, found, strict=True)
        )

    def run(self, arrays: Sequence[Any], differentiate: Callable[[], Any]) -> Any:
        """Call a function that runs the tape's nodes, on the arrays of the call that it belongs to."""
        outer_arrays, self.saved.arrays = self.saved.arrays, dict(zip(self.positions, arrays, strict=False))
        try:
            return self.checkpoint_states.around_engine(differentiate)
        finally:
            self.saved.arrays = outer_arrays
            for context, attributes in self.contexts:
                vars(context).clear()
                vars(context).update(attributes)

    def _differentiate(
        self, gradients: Sequence[Any], indices: Sequence[int], replaced: int, accumulates: bool
    ) -> Any:
        roots = self.edges[: len(gradients)]
        with ExitStack() as stack:
            for index in members(replaced):
                hook = partial(_replace, roots[index].output_nr, gradients[index])
                stack.enter_context(roots[index].node.register_prehook(hook))
            if not accumulates:
                return run_engine(roots, gradients, [self.edges[index] for index in indices])
            for leaf in self.leaves.values():
                stack.callback(setattr, leaf, "grad", None)
            run_engine(roots, gradients, None)
            return [self.leaves[index].grad for index in indices]

    def lasting(self, gradient: Any) -> Any:
        """Clone a gradient that a custom function computed in its forward pass, in the graph's memory."""
        has_memory = gradient is not None and torch._C._has_storage(gradient)
        return gradient.clone() if has_memory and self.is_overwritten(gradient.data_ptr()) else gradient


def _replace(output: int, gradient: Any, arriving: tuple[Any, ...]) -> tuple[Any, ...]:
    return *arriving[:output], gradient, *arriving[output + 1 :]
