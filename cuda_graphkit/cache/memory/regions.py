"""Sets of address ranges."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

from cuda_graphkit.interop.base import Region


class Regions:
    """A sorted set of address ranges. Ranges that overlap are merged, and ranges that only touch are not."""

    def __init__(self, regions: Iterable[Region] = ()) -> None:
        self._firsts: list[int] = []
        self._ends: list[int] = []
        for first, end in sorted(regions):
            if self._ends and first < self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif first < end:
                self._firsts.append(first)
                self._ends.append(end)

    def __iter__(self) -> Iterator[Region]:
        return zip(self._firsts, self._ends, strict=True)

    def __contains__(self, address: int) -> bool:
        return self.around(address) is not None

    def around(self, address: int) -> Region | None:
        """Return the range that contains `address`, if there is one."""
        index = bisect.bisect_right(self._firsts, address) - 1
        return (
            (self._firsts[index], self._ends[index]) if index >= 0 and address < self._ends[index] else None
        )

    def overlaps(self, first: int, end: int) -> bool:
        index = bisect.bisect_left(self._firsts, end) - 1
        return first < end and index >= 0 and first < self._ends[index]

    def size(self) -> int:
        return sum(self._ends) - sum(self._firsts)
