"""Finds a model's submodules, and sends their calls elsewhere for a while.

A module calls its `_compiled_call_impl` if it has one, and leaves that out of its pickles and copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from cuda_graphkit.interop.duties import Composing
from cuda_graphkit.interop.pytorch.module import GraphedModule

DETOUR = "_compiled_call_impl"


def _can_be_tried(module: Any) -> bool:
    """One of PyTorch's own layers is an operator or two, on which a graph saves nothing."""
    cls = type(module)
    is_layer = str(cls.__module__).startswith("torch.nn.") and not module._modules
    return (
        not (is_layer or issubclass(cls, GraphedModule) or DETOUR in vars(module))
        and cls.__hash__ is not None
    )


class TorchParts(Composing):
    """The adapter's knowledge of modules within modules."""

    def model_of(self, function: Any, args: Sequence[Any]) -> Any:
        is_method = type(function) is FunctionType and args and "." in function.__qualname__
        model = function.__self__ if type(function) is MethodType else args[0] if is_method else function
        if is_method and not hasattr(type(model), function.__name__):
            return None
        return model if isinstance(model, nn.Module) and type(model).__hash__ is not None else None

    def parts_of(self, model: Any) -> Iterator[tuple[str, Any]]:
        for name, child in model.named_children():
            if type(child).forward is nn.Module.forward:  # a list or a dict of them
                yield from ((f"{name}.{inner}", each) for inner, each in self.parts_of(child))
            elif _can_be_tried(child):
                yield name, child

    def route(self, detours: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        for module, detour in detours:
            module.__dict__.setdefault(DETOUR, detour)

    def unroute(self, detours: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        for module, detour in detours:
            if module.__dict__.get(DETOUR) is detour:
                del module.__dict__[DETOUR]

    def unrouted(self, model: Any) -> Callable[..., Any]:
        call: Callable[..., Any] = model._call_impl
        return call
