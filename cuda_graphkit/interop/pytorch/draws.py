"""Follows a random number that a traced call draws on the host, as LayerDrop does in ``torch.rand([]) < p``.

A replay can draw the number again and repeat the comparison, if the code does nothing else with it. To find
that out, the number's tensor is of a subclass for as long as the call runs.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cuda_graphkit.interop.transfers import HostDraw, Transfers

COMPARISONS = frozenset(
    name for each in ("lt", "le", "gt", "ge", "eq", "ne") for name in (each, f"__{each}__")
)
# These end in `_local_scalar_dense`, whose kernel calls `read`.
CONVERSIONS = frozenset({"__bool__", "__int__", "__float__", "__index__", "item"})
# The attribute with the HostDraw, and the function that led from it to the tensor.
ORIGIN = "_graphkit_origin"
FACTORIES = frozenset({"rand", "randn", "randint"})


class Drawn(torch.Tensor):  # type: ignore[misc]
    """A drawn number, or the result of comparing one with a constant."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_simple = not kwargs and type(args[0]) is Drawn and all(type(x) in (int, float) for x in args[1:])
        if is_simple and name in COMPARISONS | CONVERSIONS:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args)
            if name in COMPARISONS:
                source, expression = vars(args[0])[ORIGIN]
                rest = args[1:]
                _follow(result, source, lambda value: function(expression(value), *rest))
            return result
        for each in torch.utils._pytree.tree_leaves((args, kwargs)):
            if type(each) is Drawn:
                vars(each)[ORIGIN][0].has_escaped = True
                _release(each)
        return function(*args, **(kwargs or {}))


class Carrier(torch.Tensor):  # type: ignore[misc]
    """Takes a Drawn tensor out of a factory function, which detaches its result and so loses the class."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    source: HostDraw
    drawn: Drawn

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default:
            args[0].source.has_escaped = False
            return args[0].drawn
        args, kwargs = torch.utils._pytree.tree_map_only(
            Carrier, lambda each: each.drawn, (args, kwargs or {})
        )
        return operator(*args, **kwargs)


def _follow(tensor: Any, source: HostDraw, expression: Callable[[Any], Any]) -> Any:
    tensor.__class__ = Drawn
    vars(tensor)[ORIGIN] = source, expression
    source.on_end.append(partial(_release, tensor))
    return tensor


def _release(tensor: Any) -> None:
    if type(tensor) is Drawn:
        delattr(tensor, ORIGIN)
        with torch._C.DisableTorchFunctionSubclass():
            tensor.__class__ = torch.Tensor


def draw(transfers: Transfers, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Replace `rand`, `randn` or `randint`, whose last positional argument is the shape."""
    make, device = partial(operator, *args, **kwargs), kwargs.get("device")
    is_one_on_the_host = math.prod(args[-1]) == 1 and (device is None or device.type == "cpu")
    caller = sys._getframe(2).f_code  # Only PyTorch's own Python functions detach the result.
    if not is_one_on_the_host or FACTORIES.isdisjoint(caller.co_names):
        return make()
    if (source := transfers.draw(make, torch.default_generator)) is None:
        return make()
    carrier = torch.Tensor._make_subclass(Carrier, source.value)
    carrier.source, carrier.drawn = source, _follow(source.value.clone(), source, lambda value: value)
    source.has_escaped = True  # until the code has been given the tensor that we follow
    # A factory would return a tensor that nothing else refers to without detaching it.
    source.on_end.append(lambda: carrier)
    return carrier


def read(tensor: Drawn) -> Any:
    """Return the tensor's value as a number, and record that the code depends on it."""
    source, expression = vars(tensor)[ORIGIN]
    result = tensor.item()
    source.tests.append((lambda value: expression(value).item(), result))
    return result
