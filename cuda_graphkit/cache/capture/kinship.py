"""A marked function may return a constant that the call also has in another way, and later only its equal."""

from __future__ import annotations

import math
import pickle
from collections.abc import Sequence
from typing import Any

from cuda_graphkit.cache.checks.constants import CONTAINERS, are_equal, can_have_equals, with_parts
from cuda_graphkit.cache.checks.found import FoundConstants
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.replay.recipes import Recipe
from cuda_graphkit.cache.replay.returned import Kinship, identities_among
from cuda_graphkit.interop.base import Uncacheable


def _copy(constant: Any) -> Any:
    if type(constant) in CONTAINERS:
        return type(constant)([*map(_copy, constant)])
    try:
        return pickle.loads(pickle.dumps(constant)) if can_have_equals(constant) else constant
    except (pickle.PicklingError, TypeError):
        return constant


def _is_apart(copy: Any, constant: Any) -> bool:
    pairs = zip(with_parts([copy]), with_parts([constant]), strict=True)
    return are_equal(copy, constant) and not any(new is old and can_have_equals(old) for new, old in pairs)


def _is_nan(value: Any) -> bool:
    return type(value) is float and math.isnan(value)


def copies_apart(watch: Watch, constants: Sequence[Any]) -> list[Any] | None:
    """A capture that is given these shows which ones the call hands on. None if the call could notice."""
    if watch.snapshot.distinctions.tells_equals_apart or any(map(_is_nan, with_parts(constants))):
        return None
    copies = [*map(_copy, constants)]
    return copies if all(map(_is_apart, copies, constants)) else None


def kinship_of(
    watch: Watch, recipe: Recipe, constants: Sequence[Any], passed: Sequence[Any], once_found: frozenset[int]
) -> Kinship | None:
    """What each replay has to confirm, where the capture is given the constants themselves."""
    found, parts = FoundConstants(watch.snapshot), [*filter(can_have_equals, with_parts(constants))]
    if any(id(each) in once_found and each not in found for each in parts):
        raise Uncacheable(
            "a value to return that the call also holds, in another object each time",
            "Compare with `==` instead of `is`, or have the call read the value itself",
        )
    types = set(map(type, parts))
    relatives = {
        id(each): each
        for each in with_parts([*found.held, *passed, *watch.walk.reach.literals()])
        if type(each) in types and any(are_equal(each, part) for part in parts)
    }
    if len(parts) + len(relatives) < 2:
        return None
    slots = [*map(recipe.slot_of, relatives.values())]
    return Kinship(slots, identities_among([*with_parts(constants), *relatives.values()]))
