"""Lets a replay return a number that it has read, as in ``return loss.item()``.

A number loses its identity on its way out of a library. So a capture answers such a read with a stand-in
whose value is unique, and looks for that value in the result.
"""

from __future__ import annotations

import math
from typing import Any

from cuda_graphkit.cache.features.breaks.path import Read
from cuda_graphkit.cache.replay.results import DEEPEST

UNUSUAL_INTEGER = 0x5DEECE66D0000


class ReturnedNumbers:
    """The stand-ins of one capture, and the token that takes the place of each in the result."""

    def __init__(self) -> None:
        self._tokens: dict[float, object] = {}

    def stand_in_for(self, read: Read) -> float | None:
        """If the code returns the number, return another that its comparisons cannot tell from it."""
        if read.uses is None or not read.uses.is_returned:
            return None
        number, serial = read.number_in(read.data), len(self._tokens) + 1
        if isinstance(number, int):
            return UNUSUAL_INTEGER + serial
        base = number if math.isfinite(number) else 1.0
        stand_in: float = base + serial * math.ulp(base)
        is_alike = read.decisions_for(stand_in) == read.decisions_for(number)
        return stand_in if is_alike and stand_in not in self._tokens else None

    def add(self, stand_in: float, token: object) -> None:
        self._tokens[stand_in] = token

    def with_tokens(self, value: Any, depth: int = DEEPEST) -> Any:
        """Return `value` with a token for each stand-in. Only the containers around one are made anew."""
        cls = type(value)
        if cls in (int, float):
            return self._tokens.get(value, value)
        if not (self._tokens and depth and cls in (tuple, list, dict)):
            return value
        old = list(value.values() if cls is dict else value)
        new = [self.with_tokens(each, depth - 1) for each in old]
        if all(one is other for one, other in zip(old, new, strict=True)):
            return value
        return dict(zip(value, new, strict=True)) if cls is dict else cls(new)
