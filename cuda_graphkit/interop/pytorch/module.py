"""The module that ``graphed(module)`` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

# Calling, copying and pickling have to involve the cache, so the wrapper does not forward these.
WRAPPER_METHODS = frozenset({"__call__", "__copy__", "__deepcopy__", "__reduce__", "__reduce_ex__"})
# These methods return their module, but ``model = graphed(model).eval()`` has to stay graphed.
CHAINING_METHODS = frozenset(
    {"apply", "eval", "requires_grad_", "share_memory", "train"}
    | {"bfloat16", "cpu", "cuda", "double", "float", "half", "to", "to_empty", "type"}
)
CONTAINER_METHODS = ("__contains__", "__delitem__", "__getitem__", "__iter__", "__len__", "__setitem__")
# These call no module.
PLAIN_METHODS = frozenset(dir(torch.nn.Module)) - {"forward"}


class GraphedMethod:
    """A bound method of a graphed module. Its calls of that module and of its submodules replay.

    In all other ways it passes for the method, since libraries inspect the ones that they are to call.
    """

    __slots__ = ("__wrapped__", "_cached")
    __class__ = property(lambda self: MethodType)
    __doc__ = property(lambda self: self.__wrapped__.__doc__)

    def __init__(self, cached: Any, method: MethodType) -> None:
        self._cached, self.__wrapped__ = cached, method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._cached.cache._run_method(self._cached, self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == (other.__wrapped__ if type(other) is GraphedMethod else other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return f"graphed({self.__wrapped__!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


class GraphedModule(torch.nn.Module):  # type: ignore[misc]
    """A wrapper that sends a module's calls through a cache, and forwards everything else to the module.

    It shares the module's ``__dict__``, so a parent finds the same parameters, children and hooks in it.
    Names that the module lacks, such as ``stats``, come from the Graphed object in ``__graphed__``.
    """

    __slots__ = ("_cached",)

    def __init__(self, cached: Any) -> None:
        object.__setattr__(self, "_cached", cached)
        object.__setattr__(self, "__dict__", vars(cached.__wrapped__))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _cached_of(self)(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        cached = _cached_of(self)
        module = cached.__wrapped__
        if name == "__graphed__":
            return cached
        if name == "__wrapped__":
            return module
        if name in WRAPPER_METHODS:
            return object.__getattribute__(self, name)
        found = getattr(module, name)
        if name in CHAINING_METHODS:
            return _returning_the_wrapper(found, module, self)
        if (
            type(found) is MethodType
            and name not in PLAIN_METHODS
            and isinstance(found.__self__, torch.nn.Module)
        ):
            return GraphedMethod(cached, found)
        return found

    def __getattr__(self, name: str) -> Any:
        """Python calls this when the module has no such attribute."""
        cached = _cached_of(self)
        is_ours = not name.startswith("_") and hasattr(type(cached), name)
        return getattr(cached if is_ours else cached.__wrapped__, name)  # the module raises its own error

    def __setattr__(self, name: str, value: Any) -> None:
        # Libraries replace a method for a while, and then assign the one that they had read.
        setattr(self.__wrapped__, name, value.__wrapped__ if type(value) is GraphedMethod else value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        ours = (name for name in dir(type(self.__graphed__)) if not name.startswith("_"))
        return [*{*dir(self.__wrapped__), *ours, "__graphed__", "__wrapped__"}]

    def __eq__(self, other: object) -> bool:
        """The wrapper equals its module, so that tables keyed by module, such as FSDP's, find either."""
        module = _cached_of(other).__wrapped__ if issubclass(type(other), GraphedModule) else other
        return self.__wrapped__ is module

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return f"graphed({self.__wrapped__!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        reduced: tuple[Any, ...] = _cached_of(self).__reduce__()
        return reduced

    def __copy__(self) -> Any:
        return _cached_of(self).__copy__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _cached_of(self).__deepcopy__(memo)


_cached_of: Callable[[Any], Any] = vars(GraphedModule)["_cached"].__get__


def _returning_the_wrapper(method: Callable[..., Any], module: Any, wrapper: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        return wrapper if result is module else result

    return call


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.__wrapped__, name)(*args)


@functools.cache
def _class_with(container_methods: tuple[str, ...]) -> type:
    """Make a wrapper class with just these special methods.

    Python looks them up on the class, and a module that lacks them must not appear to have them.
    """
    methods = {name: _forwarding(name) for name in container_methods}
    return type(GraphedModule.__name__, (GraphedModule,), {"__slots__": (), **methods})


def wrap_module(module: Any, cached: Any) -> Any:
    """Return a GraphedModule for `module`, whose calls go to the Graphed object `cached`."""
    return _class_with(tuple(name for name in CONTAINER_METHODS if hasattr(type(module), name)))(cached)
