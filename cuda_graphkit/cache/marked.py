"""The `eager` decorator, which marks a function to run as Python code between a call's segments."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class MarkedCalls(threading.local):
    """Holds the callback that intercepts this thread's marked functions, during a warm-up or a capture."""

    listener: Callable[..., Any] | None = None


marked_calls = MarkedCalls()


class eager(Generic[P, R]):
    """Mark a function that really runs on every call of a cached one, in stream order.

    It may wait for the device, log or count. It gets that call's arrays, and those that it returns flow on.
    Outside a cached call it is the plain function. docs/parts.md has the rules.
    """

    __wrapped__: Callable[P, R]
    # True for an adapter's own step, which neither reads nor changes the rest of the call's state.
    _is_isolated = False
    _may_raise = True

    def __init__(self, function: Callable[P, R], /) -> None:
        if not callable(function):
            raise TypeError(f"eager takes a function, not a {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if marked_calls.listener is None:
            return self.__wrapped__(*args, **kwargs)
        result: R = marked_calls.listener(self, args, kwargs, sys._getframe(1))
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<eager {name_of(self)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, as it would be without the decorator."""
        found: Any = sys.modules.get(self.__module__)
        for part in name_of(self).split("."):
            found = getattr(found, part, None)
        return name_of(self) if found is self else (eager, (self.__wrapped__,))


def name_of(marked: eager[..., Any]) -> str:
    return str(vars(marked).get("__qualname__", type(marked.__wrapped__).__name__))
