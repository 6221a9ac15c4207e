"""The bare integers in a call's state, any of which could be an address or a handle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.constants import is_constant
from cuda_graphkit.cache.checks.snapshot import Snapshot


def integers_in(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if type(value) is int:
            yield value
        elif type(value) is tuple or type(value) is frozenset:
            yield from integers_in(value)
        elif type(value).__name__ in ("CUdeviceptr", "uint64", "int64") and is_constant(value):
            yield int(value)


def held_integers(call: Call, *snapshots: Snapshot) -> set[int]:
    parts = (part.held() for each in snapshots for record in each.all_records() for part in record.parts)
    return set(integers_in(chain(call.values(), *parts)))
