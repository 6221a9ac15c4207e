"""The one kind of autograd node that a replay's history is made of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch


class Graphed(torch.autograd.Function):  # type: ignore[misc]
    """A node whose outputs have already been computed, and whose backward pass is any function."""

    @staticmethod
    def forward(
        context: Any,
        backward: Callable[..., Any],
        outputs: Sequence[Any],
        views: Collection[int],
        *inputs: Any,
    ) -> tuple[Any, ...]:
        context.function, context.has_hooks, context.no_gradients = backward, False, (None,) * len(inputs)
        context.set_materialize_grads(False)
        # Autograd refuses to change such a view in place, where it would lose track of the other results.
        return tuple([each[...] if at in views else each.detach() for at, each in enumerate(outputs)])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, None, None, *(context.function(gradients) or context.no_gradients)


def _noting_hooks(register: Callable[..., Any]) -> Callable[..., Any]:
    def note_and_register(node: Any, *args: Any) -> Any:
        node.has_hooks = True
        return register(node, *args)

    return note_and_register


# A node cannot be asked whether it has hooks, so our own class of node notes each one that is added.
for _name in ("_register_hook_dict", "register_hook", "register_prehook"):
    setattr(Graphed._backward_cls, _name, _noting_hooks(getattr(Graphed._backward_cls, _name)))

# This skips Function.apply's search of the arguments for torch.func's wrappers, which a replay never has.
add_node: Callable[..., tuple[Any, ...]] = super(torch.autograd.Function, Graphed).apply
