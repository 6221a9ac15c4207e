"""Stands in for a library's function while a capture lasts."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def intercept(stack: ExitStack, target: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until `stack` closes, this thread's calls of `target.name` go to `replacement(original, ...)`."""
    original, thread = getattr(target, name), threading.get_ident()
    is_open = [True]  # somebody may keep the function that they found

    def route(*args: Any, **kwargs: Any) -> Any:
        if is_open and threading.get_ident() == thread:
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    stack.callback(is_open.clear)
    if name in vars(target):
        stack.callback(setattr, target, name, original)
    else:
        stack.callback(delattr, target, name)
    setattr(target, name, route)
