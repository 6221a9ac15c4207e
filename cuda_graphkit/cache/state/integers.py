"""The bare integers in a call's state, any of which could be an address or a handle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.constants import CONTAINERS, is_constant
from cuda_graphkit.cache.state.snapshot import Snapshot


def integers_in(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if type(value) is int:
            yield value
        elif type(value) in CONTAINERS:
            yield from integers_in(value)
        elif type(value).__name__ in ("CUdeviceptr", "uint64", "int64") and is_constant(value):
            yield int(value)


def held_integers(call: Call, *snapshots: Snapshot) -> set[int]:
    return set(integers_in(chain(call.values(), *map(Snapshot.held_values, snapshots))))
