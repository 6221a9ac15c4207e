"""Holds CUPTI's one subscription."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from cuda_graphkit._cupti.graph_calls import callback_address
from cuda_graphkit._cupti.library import call, release

_subscriber = ctypes.c_void_p()
_users = 0


@contextmanager
def subscription() -> Iterator[ctypes.c_void_p]:
    """CUPTI takes one subscriber, so profiling and recording share it. It also keeps other profilers out."""
    global _users
    release()
    if not _users:
        call("cuptiSubscribe", ctypes.byref(_subscriber), ctypes.c_void_p(callback_address()), None)
    _users += 1
    try:
        yield _subscriber
    finally:
        _users -= 1
        if not _users:
            call("cuptiUnsubscribe", _subscriber)
