"""Frees the arrays that a warm-up or a capture has left in reference cycles.

A snapshot and the traceback of a failed capture both form cycles, and both hold arrays that eager code would
already have freed. Left to the collector, they could stay for many calls and make a later allocation fail.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from cuda_graphkit._interrupts import without_collector

R = TypeVar("R")


def collecting_afterwards(function: Callable[..., R], *args: Any) -> R:
    """Call `function` with the collector paused, and then collect the cycles that it has made."""
    result: R = without_collector(_call_and_collect, function, args)
    return result


def _call_and_collect(function: Callable[..., R], args: tuple[Any, ...]) -> R:
    try:
        return function(*args)
    finally:
        gc.collect(0)  # the pause has kept all of them in the youngest generation
