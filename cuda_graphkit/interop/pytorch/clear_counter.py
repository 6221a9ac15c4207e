"""Detects that one of PyTorch's internal caches has been cleared, which frees memory that a graph may use.

PyTorch has no hook for that, so the functions that clear the cache are wrapped. The wrappers only count, and
stay for the life of the process, since a graph may be replayed at any later time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class ClearCounter:
    """Counts the calls of the functions `names` in `module`."""

    def __init__(self, module: Any, *names: str) -> None:
        self.count = 0
        for name in names:
            setattr(module, name, self._counting(getattr(module, name)))

    def _counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            self.count += 1
            return function(*args, **kwargs)

        return counted

    def unchanged_test(self) -> Callable[[], bool]:
        """Return a test that holds until the cache is next cleared."""
        count = self.count
        return lambda: self.count == count
