"""Integer arithmetic on a kernel's indices, which is simplified while the source is written.

Every shape and stride is a constant. So most divisions cancel, and it shows when two offsets are equal or
adjacent. That decides whether a kernel may work in place, and whether it can use vector loads.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Index(NamedTuple):
    """A constant plus multiples of variables. All of them are at least 0."""

    constant: int = 0
    terms: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        parts = [name if factor == 1 else f"{name} * {factor}u" for name, factor in self.terms]
        return " + ".join([*parts, f"{self.constant}u"] if self.constant or not parts else parts)


def weighted_sum(pairs: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    factors: Counter[str] = Counter()
    for index, weight in pairs:
        constant += index.constant * weight
        for name, factor in index.terms:
            factors[name] += factor * weight
    return Index(constant, tuple(sorted(each for each in factors.items() if each[1])))


class Variables:
    """The integer variables of one branch of a kernel, whose definitions are added to `lines`."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._names: dict[str, str] = {}  # by their definition
        self._largest: dict[str, int] = {}
        # Each remainder's quotient, divisor and dividend.
        self._remainders: dict[str, tuple[str, int, Index]] = {}

    def define(self, text: str, largest: int) -> Index:
        if text not in self._names:
            name = self._names[text] = f"i{len(self._names)}"
            self._largest[name] = largest
            self._lines.append(f"unsigned {name} = {text};")
        return Index(0, ((self._names[text], 1),))

    def largest(self, index: Index) -> int:
        return index.constant + sum(self._largest[name] * factor for name, factor in index.terms)

    def divide(self, index: Index, divisor: int) -> tuple[Index, Index]:
        """Return the quotient and the remainder."""
        whole = tuple((name, factor // divisor) for name, factor in index.terms if factor % divisor == 0)
        quotient = Index(index.constant // divisor, whole)
        rest = Index(index.constant % divisor, tuple(each for each in index.terms if each[1] % divisor))
        if self.largest(rest) < divisor:
            return quotient, rest
        # The part below a common factor stays outside, so that adjacent elements share the division.
        common = math.gcd(divisor, *(factor for _, factor in rest.terms))
        dividend = Index(
            rest.constant // common, tuple((name, factor // common) for name, factor in rest.terms)
        )
        divisor //= common
        high = self.define(f"({dividend}) / {divisor}u", self.largest(dividend) // divisor)
        low = self.define(f"({dividend}) % {divisor}u", divisor - 1)
        self._remainders[low.terms[0][0]] = high.terms[0][0], divisor, dividend
        return weighted_sum([(quotient, 1), (high, 1)]), weighted_sum([(low, common)], rest.constant % common)

    def unravel(self, offset: Index, shape: Sequence[int], strides: Sequence[int]) -> tuple[Index, ...]:
        """Return the position on each axis of the element at `offset` in a dense array."""
        positions = [Index()] * len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
            if shape[axis] > 1:
                positions[axis], offset = self.divide(offset, strides[axis])
        return tuple(positions)

    def offset(self, positions: Iterable[Index], strides: Iterable[int], start: int) -> Index:
        """Return the offset of an element, with each quotient joined to its remainder again."""
        index = weighted_sum(zip(positions, strides, strict=True), start)
        for low, (high, divisor, dividend) in reversed(self._remainders.items()):
            factors = dict(index.terms)
            if low in factors and factors.get(high) == factors[low] * divisor:
                others = Index(
                    index.constant, tuple(each for each in index.terms if each[0] not in (low, high))
                )
                index = weighted_sum([(others, 1), (dividend, factors[low])])
        return index
