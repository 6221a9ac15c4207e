"""Wraps one of a library's functions, for one thread and for the length of a capture."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any


class Interceptor:
    """Sends one thread's calls to a replacement, and all others to the original.

    It equals the original, because libraries look their own functions up in tables. PyTorch's default device
    applies only to the functions in such a table.
    """

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._replacements = {threading.get_ident(): replacement}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if replacement := self._replacements.get(threading.get_ident()):
            return replacement(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def close(self) -> None:
        """Send all later calls to the original, since code may have kept a reference to the wrapper."""
        self._replacements.clear()


def replace_attribute(stack: ExitStack, target: Any, name: str, value: object) -> None:
    """Set `target.name` until `stack` closes. All threads see the value."""
    if name in vars(target):
        stack.callback(setattr, target, name, getattr(target, name))
    else:
        stack.callback(delattr, target, name)
    setattr(target, name, value)


def intercept(stack: ExitStack, target: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until `stack` closes, send this thread's calls of `target.name` to `replacement(original, ...)`."""
    interceptor = Interceptor(getattr(target, name), replacement)
    stack.callback(interceptor.close)
    replace_attribute(stack, target, name, interceptor)
