"""The constants that were there before a call. One that it returns or stores has to stay that object."""

from __future__ import annotations

import functools
from typing import Any

from cuda_graphkit.cache.checks.constants import CONTAINERS, can_have_equals, is_constant, with_parts
from cuda_graphkit.cache.checks.snapshot import Snapshot


class FoundConstants:
    """An index of a snapshot as it is now. It is built on first use, since most calls hand on none."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @functools.cached_property
    def held(self) -> list[Any]:
        """All that the call was given or that its state holds, constant or not."""
        return [*self._snapshot.given, *self._snapshot.held_values()]

    @functools.cached_property
    def _places(self) -> dict[int, tuple[Any, int] | None]:
        places: dict[int, tuple[Any, int] | None] = dict.fromkeys(map(id, self.held))
        outermost = (each for each in self.held if type(each) in CONTAINERS and is_constant(each))
        for container in (each for each in with_parts(outermost) if type(each) in CONTAINERS):
            for index, item in enumerate(container):
                places.setdefault(id(item), (container, index))
        return places

    def __contains__(self, value: object) -> bool:
        return can_have_equals(value) and id(value) in self._places

    def place_of(self, constant: object) -> tuple[Any, int] | None:
        """Another constant and an index into it, or None if an argument or an object holds it directly."""
        return self._places[id(constant)]

    def are_inside(self, value: object) -> bool:
        return type(value) is tuple and any(each in self for each in with_parts(value))

    def have_replaced(self, old: object, new: object) -> bool:
        """Whether one of them is in `new` where the equal constant `old` has another object."""
        pairs = zip(with_parts([old]), with_parts([new]), strict=True)
        return any(now is not was and now in self for was, now in pairs)
