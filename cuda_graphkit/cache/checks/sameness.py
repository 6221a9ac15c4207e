"""Equal constants count as one value. To code that uses `is`, it also matters which are one object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cuda_graphkit.cache.checks.rules import SCALARS


def _parts(constants: Iterable[Any]) -> Iterator[Any]:
    for constant in constants:
        yield constant
        if type(constant) in (tuple, frozenset):
            yield from _parts(constant)


class Sameness:
    """Which of the guards' constants were one object.

    `by_edge` has those constants. `fixed` ones are in the code, or a replay hands them on, so no equal
    object can take their place.
    """

    def __init__(self, by_edge: Mapping[int, Any], fixed: Iterable[Any]) -> None:
        self._by_edge, self._parts = by_edge, [*_parts([*by_edge.values(), *fixed])]
        self._uses = Counter(map(id, self._parts))
        equals = Counter(each for each in self._parts if type(each) in SCALARS)
        self.edges = frozenset(  # the others have no equal to be confused with
            edge
            for edge, each in by_edge.items()
            if type(each) not in SCALARS or equals[each] > 1 or each != each
        )

    def allows(self, found: list[tuple[int, Any]]) -> bool:
        """Whether these equal objects, by their edges, stand one for one in the place of the constants."""
        before = map(id, _parts(self._by_edge[edge] for edge, _ in found))
        now = map(id, _parts(value for _, value in found))
        swaps = Counter((old, new) for old, new in zip(before, now, strict=True) if old != new)
        newcomers, gone = {new for _, new in swaps}, {old for old, _ in swaps}
        return (
            len(newcomers) == len(swaps)
            and all(count == self._uses[old] for (old, _), count in swaps.items())
            and not any(each in self._uses for each in newcomers - gone)
        )
