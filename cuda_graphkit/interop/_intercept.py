"""Wraps one of a library's functions, for one thread and for the length of a warm-up or a capture."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

_lock = threading.RLock()


class Interceptor:
    """Sends each intercepting thread's calls to its replacement, and all others to the original.

    It equals the original, because libraries look their own functions up in tables. PyTorch's default device
    applies only to the functions in such a table.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._replacements: dict[int, Callable[..., Any]] = {}
        self._installation = ExitStack()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacements.get(threading.get_ident(), self._original)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return other is self or self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def _add(self, stack: ExitStack, replacement: Callable[..., Any]) -> None:
        thread = threading.get_ident()
        previous = self._replacements.get(thread)
        stack.callback(self._remove, thread, previous)
        self._replacements[thread] = functools.partial(replacement, previous or self._original)

    def _remove(self, thread: int, previous: Callable[..., Any] | None) -> None:
        """Warm-ups in several threads can end in any order, so the last one puts the original back."""
        with _lock:
            self._replacements.pop(thread, None)
            if previous is not None:
                self._replacements[thread] = previous
            if not self._replacements:
                self._installation.close()


def replace_attribute(stack: ExitStack, target: Any, name: str, value: object) -> None:
    """Set `target.name` until `stack` closes. All threads see the value."""
    if name in vars(target):
        stack.callback(setattr, target, name, getattr(target, name))
    else:
        stack.callback(delattr, target, name)
    setattr(target, name, value)


def intercept(stack: ExitStack, target: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until `stack` closes, send this thread's calls of `target.name` to `replacement(original, ...)`."""
    with _lock:
        present = getattr(target, name)
        is_installed = type(present) is Interceptor and present._replacements
        interceptor = present if is_installed else Interceptor(present)
        interceptor._add(stack, replacement)
        if not is_installed:
            replace_attribute(interceptor._installation, target, name, interceptor)
