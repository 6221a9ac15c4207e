"""Makes another thread's device-wide synchronisation wait for the end of a capture, instead of failing.

The driver refuses cuCtxSynchronize while any stream of the context is being captured, whatever the thread and
the capture mode, and invalidates the capture too. No library has a hook for it. So for as long as a capture
is open, the libraries' functions that synchronise the device are wrapped. Their callers expect to block.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit.interop._intercept import replace_attribute
from cuda_graphkit.interop.base import Synchronizer

# The captured function could itself be waiting for the other thread, and an error is better than a deadlock.
LONGEST_WAIT_SECONDS = 60
# A call that has passed its wrapper, or began before there was one, reaches the driver well within this time.
LONGEST_ENTRY_SECONDS = 0.1

_capturing_threads: list[int] = []
_lock = threading.Lock()
_changed = threading.Condition(_lock)


def _call_between_captures(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() not in _capturing_threads:
        with _lock:
            _changed.wait_for(lambda: not _capturing_threads, LONGEST_WAIT_SECONDS)
    return original(*args, **kwargs)


def _end_capture(thread: int) -> None:
    with _lock:
        _capturing_threads.remove(thread)
        _changed.notify_all()


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    # Not a partial, which as an attribute of a class would not be given `self`.
    return lambda *args, **kwargs: _call_between_captures(original, *args, **kwargs)


@functools.cache
def _wrap_method(cls: type, method: str) -> type:
    """Return a subclass with `method` wrapped. Instances of `cls` pass isinstance() for it too."""
    metaclass = type("Alias", (type(cls),), {"__instancecheck__": lambda _, value: isinstance(value, cls)})
    subclass: type = metaclass(cls.__name__, (cls,), {method: _wrap(getattr(cls, method))})
    return subclass


def defer_synchronization(stack: ExitStack, synchronizers: Sequence[Synchronizer]) -> None:
    """Until `stack` closes, other threads wait before they call one of the `synchronizers`.

    A thread that is inside such a call already gets the time to reach the driver before this returns.
    """
    thread = threading.get_ident()
    with _lock:
        _capturing_threads.append(thread)
    stack.callback(_end_capture, thread)
    for target, name, _, method in synchronizers:
        original = getattr(target, name)
        replace_attribute(stack, target, name, _wrap_method(original, method) if method else _wrap(original))

    codes = {_call_between_captures.__code__, *(each.caller for each in synchronizers)}
    deadline = time.monotonic() + LONGEST_ENTRY_SECONDS
    while time.monotonic() < deadline and any(
        each.f_code in codes for each in sys._current_frames().values()
    ):
        time.sleep(1e-4)
