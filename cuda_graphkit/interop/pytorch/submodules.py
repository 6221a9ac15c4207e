"""Finds a model's submodules, and routes their calls to another function for a while.

The route is the attribute `_compiled_call_impl`, which `Module.compile` also uses. A module calls it in place
of its own implementation, and leaves it out of its pickles and copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from cuda_graphkit.interop.library import Submodules
from cuda_graphkit.interop.pytorch.module import GraphedModule

ROUTE = "_compiled_call_impl"


def _can_be_tried(module: Any) -> bool:
    """Return whether to try caching `module`. PyTorch's own layers launch too few kernels to gain."""
    cls = type(module)
    is_layer = str(cls.__module__).startswith("torch.nn.") and not module._modules
    is_container = cls.forward is nn.Module.forward and "forward" not in vars(module)
    return not (is_layer or is_container) and cls.__hash__ is not None


class TorchSubmodules(Submodules):
    """The part of the adapter that finds and routes submodules."""

    def model_of(self, function: Any, args: Sequence[Any]) -> Any:
        is_method = type(function) is FunctionType and args and "." in function.__qualname__
        model = function.__self__ if type(function) is MethodType else args[0] if is_method else function
        if is_method and not hasattr(type(model), function.__name__):
            return None
        return model if isinstance(model, nn.Module) and type(model).__hash__ is not None else None

    def submodules_of(self, model: Any) -> Iterator[tuple[str, Any]]:
        pending, seen = [("", model)], set[int]()
        while pending:
            path, module = pending.pop()
            # A module that is graphed or compiled already has its own way to run.
            is_taken = (
                issubclass(type(module), GraphedModule) or type(vars(module).get(ROUTE)) is FunctionType
            )
            if not (is_taken or id(module) in seen):
                seen.add(id(module))
                pending += [(f"{path}.{name}", child) for name, child in module.named_children()][::-1]
                if _can_be_tried(module):
                    yield path, module

    def route(self, routes: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        for module, target in routes:
            module.__dict__.setdefault(ROUTE, target)

    def unroute(self, routes: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
        for module, target in routes:
            if module.__dict__.get(ROUTE) is target:
                del module.__dict__[ROUTE]

    def unrouted(self, model: Any) -> Callable[..., Any]:
        call: Callable[..., Any] = model._call_impl
        return call
