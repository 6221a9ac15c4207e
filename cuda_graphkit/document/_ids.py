"""The IDs that documents add to the driver's."""

from __future__ import annotations

import itertools

_gids = itertools.count(1)


def next_gid() -> int:
    return next(_gids)


class TensorId(int):
    """An int that never equals an ID of another kind, so that no table can confuse the two."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TensorId) and type(other) is not type(self):
            return False
        return int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__
    __str__ = int.__repr__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"


class Tid(TensorId):
    """A tensor's place in one graph, given by that graph."""


class Uid(TensorId):
    """A tensor's identity to its user, given by the user."""
