"""The decorator, and the source of generations."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, overload

from cuda_graphkit.cache._cache import GraphCache
from cuda_graphkit.cache._convention import convention_of
from cuda_graphkit.cache._dispatch import Graphed
from cuda_graphkit.graph._stream import stream_handle

# Far above the small numbers that a program would pick for itself.
_generations = itertools.count(1 << 48)


def next_generation() -> int:
    """Return a nonzero generation that this process has not handed out before."""
    return next(_generations)


@overload
def graphed(function: Callable[..., Any], /, *, stream: object = None, **options: Any) -> Graphed: ...
@overload
def graphed(*, stream: object = None, **options: Any) -> Callable[[Callable[..., Any]], Graphed]: ...
def graphed(function: Callable[..., Any] | None = None, /, *, stream: object = None, **options: Any) -> Any:
    """Put a function, method or module behind its own GraphCache, which takes the `options`.

    `stream` is the default for calls that give no ``stream=``.
    """
    if function is None:
        return functools.partial(graphed, stream=stream, **options)
    if not callable(function):
        raise TypeError(
            f"graphed takes a function, not a {type(function).__name__}. Give options by keyword."
        )
    if "generation" in convention_of(function).keywords:
        raise TypeError(
            "The cache takes the keyword 'generation' for itself. Rename the function's parameter."
        )
    if stream is not None:
        stream_handle(stream)
    name = getattr(function, "__qualname__", type(function).__name__)
    wrapper = Graphed(GraphCache(**options), name, function, stream)
    functools.update_wrapper(wrapper, function, updated=())
    return wrapper
