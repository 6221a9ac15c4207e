"""Notices when one of PyTorch's caches is emptied."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Clearings:
    """Counts the calls of the functions that empty one of PyTorch's caches, by standing in for them."""

    def __init__(self, module: Any, *names: str) -> None:
        self.count = 0
        for name in names:
            setattr(module, name, self._counting(getattr(module, name)))

    def _counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*args: Any) -> Any:
            self.count += 1
            return function(*args)

        return counted

    def none_from_now(self) -> Callable[[], bool]:
        count = self.count
        return lambda: self.count == count
