"""Equal constants count as one value. These rules say when it also matters which are one object."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cuda_graphkit.cache.checks.constants import can_have_equals, with_parts
from cuda_graphkit.cache.checks.rules import SCALARS

Found = list[tuple[int, Any]]  # by their edges, objects that equal the guards' constants


class Sharing:
    """What was one object in several places still has to be.

    Nothing shows from which of them the call took it, or that it stored it where it already was.
    """

    steers_the_call = False

    def __init__(self, by_edge: Mapping[int, Any], uses: Counter[int]) -> None:
        self._by_edge, self._uses, self.edges = by_edge, uses, frozenset(by_edge)

    @classmethod
    def among(cls, by_edge: Mapping[int, Any], idle_edges: Collection[int]) -> Sharing | None:
        """The call can neither store into `idle_edges`, nor does it hand their constants on."""
        uses = Counter(map(id, with_parts(by_edge.values())))
        others = with_parts(each for edge, each in by_edge.items() if edge not in idle_edges)
        shared = {id(each) for each in others if uses[id(each)] > 1 and can_have_equals(each)}
        if not shared:
            return None
        return cls(
            {
                edge: each
                for edge, each in by_edge.items()
                if not shared.isdisjoint(map(id, with_parts([each])))
            },
            Counter({each: uses[each] for each in shared}),
        )

    def allows(self, found: Found) -> bool:
        return self._allows_swaps(self._swaps([each for each in found if each[0] in self.edges]))

    def _swaps(self, found: Found) -> Counter[tuple[int, int]]:
        before = map(id, with_parts(self._by_edge[edge] for edge, _ in found))
        now = map(id, with_parts(value for _, value in found))
        return Counter((old, new) for old, new in zip(before, now, strict=True) if old != new)

    def _allows_swaps(self, swaps: Counter[tuple[int, int]]) -> bool:
        return all(count >= self._uses[old] for (old, _), count in swaps.items())


class Sameness(Sharing):
    """For code that uses `is`: what were several objects also have to stay apart.

    `fixed` constants are in the code or in a recipe, so no equal object can take their place.
    """

    steers_the_call = True

    def __init__(self, by_edge: Mapping[int, Any], fixed: Iterable[Any]) -> None:
        self._parts = [*with_parts([*by_edge.values(), *fixed])]
        equals = Counter(each for each in self._parts if type(each) in SCALARS)
        confusable = {  # the others have no equal to be confused with
            edge: each
            for edge, each in by_edge.items()
            if type(each) not in SCALARS or equals[each] > 1 or each != each
        }
        super().__init__(confusable, Counter(map(id, self._parts)))

    def _allows_swaps(self, swaps: Counter[tuple[int, int]]) -> bool:
        newcomers, gone = {new for _, new in swaps}, {old for old, _ in swaps}
        return (
            super()._allows_swaps(swaps)
            and len(newcomers) == len(swaps)
            and not any(each in self._uses for each in newcomers - gone)
        )
