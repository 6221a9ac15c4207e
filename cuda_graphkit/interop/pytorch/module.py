"""The module that ``graphed(module)`` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

CACHE_ATTRIBUTES = frozenset(
    {"cache", "capture_buckets", "clear", "documents", "explain", "stats", "__wrapped__"}
)
# These return their module, and ``model = graphed(model).eval()`` has to stay graphed.
CHAINING_METHODS = frozenset(
    {"apply", "eval", "requires_grad_", "share_memory", "train"}
    | {"bfloat16", "cpu", "cuda", "double", "float", "half", "to", "to_empty", "type"}
)
CONTAINER_METHODS = ("__contains__", "__delitem__", "__getitem__", "__iter__", "__len__", "__setitem__")


class GraphedModule(torch.nn.Module):  # type: ignore[misc]
    """Stands in for a module. Calls go through a cache, and all else goes to the module itself.

    It shares the module's ``__dict__``, so a parent finds the same parameters, children and hooks in it.
    """

    __slots__ = ("_cached",)

    def __init__(self, cached: Any) -> None:
        object.__setattr__(self, "_cached", cached)
        object.__setattr__(self, "__dict__", vars(cached.__wrapped__))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _cached_of(self)(*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        cached = _cached_of(self)
        if name in CACHE_ATTRIBUTES:
            return getattr(cached, name)
        if name in ("__call__", "__deepcopy__", "__copy__", "__reduce_ex__", "__reduce__"):
            return object.__getattribute__(self, name)
        module = cached.__wrapped__
        found = getattr(module, name)
        if name in CHAINING_METHODS:
            return _keeping_the_cache(found, module, self)
        return found

    def __getattr__(self, name: str) -> Any:
        return getattr(_cached_of(self).__wrapped__, name)  # for the module's own error

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __dir__(self) -> list[str]:
        return [*dir(self.__wrapped__), *CACHE_ATTRIBUTES]

    def __eq__(self, other: object) -> bool:
        """Tables that are keyed by module, as FSDP's are, have to find it under either."""
        return self.__wrapped__ is (
            _cached_of(other).__wrapped__ if issubclass(type(other), GraphedModule) else other
        )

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


def _keeping_the_cache(method: Callable[..., Any], module: Any, stand_in: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        return stand_in if result is module else result

    return call


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.__wrapped__, name)(*args)


@functools.cache
def _class_with(container_methods: tuple[str, ...]) -> type:
    """Python looks these up on the class, and a module that lacks them must not seem to have them."""
    methods = {name: _forwarding(name) for name in container_methods}
    return type(GraphedModule.__name__, (GraphedModule,), {"__slots__": (), **methods})


def stand_in_for(module: Any, cached: Any) -> Any:
    return _class_with(tuple(name for name in CONTAINER_METHODS if hasattr(type(module), name)))(cached)
