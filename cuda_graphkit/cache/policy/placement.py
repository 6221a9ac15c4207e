"""Learns which of a call's arrays keep their addresses, and chooses those that get static inputs.

An array that moves is copied if that is safe and affordable. Otherwise it is used in place, and a graph for
its address is captured only once that address has come a second time.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuda_graphkit.cache.capture.input_analysis import InputInfo, overlapping, uncopyable
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.replay.steps import ALIGNMENT
from cuda_graphkit.interop.base import Region

ALWAYS_AFFORDABLE = 4 << 20
# An allocator often gives a new argument the last one's address. So once any argument has moved, all up to
# this size are copied, which costs next to nothing.
SMALL_ARGUMENT = 64 << 10
MOST_WEIGHT_SETS = 256


@dataclass
class WeightSet:
    """The calls whose uncopyable arrays, such as one model's weights, are at the same addresses.

    When two models take turns, each one's buffers stay in place within its own set, and need no copy.
    """

    addresses: Sequence[int]  # of all the arrays in the first such call
    owners: list[weakref.ref[Any]]  # the plain objects, such as the model, that the first call was given
    moved: set[int] = field(default_factory=set)  # the positions of the arrays seen elsewhere since
    # The positions of the arguments that were freed and allocated again at one address, which cannot last.
    reallocated: set[int] = field(default_factory=set)


class Choice(NamedTuple):
    """Which of one call's arrays to copy into static inputs."""

    copied: frozenset[int]  # their positions
    address_key: int  # equal for calls that one graph could serve
    weight_set: WeightSet
    is_over_budget: bool  # some array that moves is left out for its size


class Placement:
    """Follows the addresses in the calls that match one warm-up. It knows each array by its position."""

    def __init__(self, arrays: Sequence[InputInfo], fixed_memory: Sequence[Region] = ()) -> None:
        """`fixed_memory` is the memory of the call's other arrays, which are always used in place."""
        self.arrays, self.fixed_memory = arrays, fixed_memory
        self.budget: int | None = None  # the bytes that a replay can afford to copy, once a call is timed
        # State that is replaced, as gradients are, is often not read, and then costs no copy.
        self.counts_replaced = False
        self.only_copies_named = False
        self._uncopyable = [position for position, each in enumerate(arrays) if each.obstacle]
        weights = {at for at, each in enumerate(arrays) if each.is_weight and not each.obstacle}
        self._small_weights = (
            weights if sum(arrays[at].cost for at in weights) <= ALWAYS_AFFORDABLE else set()
        )
        self._weight_sets: dict[int, WeightSet] = {}
        self._previous: Sequence[int] = ()
        self._latest: Sequence[int] = ()

    def allowance(self) -> int:
        """The most bytes that a replay should copy."""
        return max(ALWAYS_AFFORDABLE, self.budget or 0)

    def observe(self, addresses: Sequence[int], owners: list[weakref.ref[Any]]) -> WeightSet:
        """Record one call's addresses, and return the set that the call belongs to."""
        self._previous, self._latest = self._latest, addresses
        name = hash(tuple([addresses[position] for position in self._uncopyable]))
        weight_set = self._weight_sets.pop(name, None) or WeightSet(addresses, owners)
        if len(self._weight_sets) >= MOST_WEIGHT_SETS:
            del self._weight_sets[next(iter(self._weight_sets))]
        self._weight_sets[name] = weight_set
        freed = {at for at, each in enumerate(self.arrays) if each.is_freed and each.is_freed()}
        weight_set.reallocated.update(
            at for at in freed - weight_set.moved if addresses[at] == weight_set.addresses[at]
        )
        weight_set.moved |= weight_set.reallocated
        if addresses != weight_set.addresses:
            weight_set.moved.update(at for at, was in enumerate(weight_set.addresses) if was != addresses[at])
            # A model moves as a whole, even if the allocator gives some weights their old places back.
            if not weight_set.moved.isdisjoint(self._small_weights):
                weight_set.moved |= self._small_weights
        return weight_set

    def has_moving_argument(self, weight_set: WeightSet) -> bool:
        return any(self.arrays[position].is_argument for position in weight_set.moved)

    def choose(
        self,
        weight_set: WeightSet,
        addresses: Sequence[int],
        arguments_move: bool,
        allowance: int = ALWAYS_AFFORDABLE,
    ) -> Choice:
        """Choose the arrays to copy, the cheapest first, for as long as the `allowance` of bytes lasts."""
        wanted = {
            position
            for position, each in enumerate(self.arrays)
            if not each.obstacle
            if each.is_named
            or (not self.only_copies_named and self._may_move(position, weight_set, arguments_move))
        }
        copied: set[int] = set()
        spent, is_over_budget = 0, False
        for cost, group in sorted((self._cost(each), each) for each in self._groups(wanted, addresses)):
            if cost and spent + cost > allowance:
                is_over_budget = True
                continue
            spent += cost
            copied.update(group)
        # Only differences from the set's first call count, so the key does not change as more is copied.
        address_key: list[object] = [addresses[position] for position in self._uncopyable]
        address_key += [
            (at, addresses[at])
            for at in sorted(weight_set.moved - copied)
            if addresses[at] != weight_set.addresses[at]
        ]
        if (layout := self._layout(copied, addresses)) != self._layout(copied, weight_set.addresses):
            address_key.append(layout)
        return Choice(frozenset(copied), hash(tuple(address_key)) % 2**64, weight_set, is_over_budget)

    def _spans(self, positions: Iterable[int], addresses: Sequence[int]) -> list[Region]:
        starts = ((addresses[at] - self.arrays[at].offset, self.arrays[at].span) for at in positions)
        return [(first, first + size) for first, size in starts]

    def _layout(self, copied: set[int], addresses: Sequence[int]) -> tuple[object, ...]:
        """Describe how the copied arrays are aligned and where they overlap, which a graph depends on."""
        spans, layout = self._spans(sorted(copied), addresses), []
        for group in overlapping(spans):
            first = min(spans[index][0] for index in group)
            layout.append((first % ALIGNMENT, *((index, spans[index][0] - first) for index in group)))
        return tuple(layout)

    def note_refusal(self, refusal: Refusal) -> bool:
        """Choose more cautiously after this refusal of a capture. Return False if that cannot help."""
        if refusal.kind is Kind.TOO_COSTLY and not self.counts_replaced:
            self.counts_replaced = True
        elif refusal.kind is Kind.MISPLACED and not self.only_copies_named:
            self.only_copies_named = True
        else:
            return False
        return True

    def explain(self, choice: Choice) -> str | None:
        """Say why the latest call cannot share a graph with the one before it."""
        for position, (was, now) in enumerate(zip(self._previous, self._latest, strict=False)):
            if was != now and position not in choice.copied:
                array = self.arrays[position]
                cause = array.obstacle or (
                    "that would cost more than a graph saves"
                    if choice.is_over_budget
                    else "it shares memory that is used in place"
                )
                return (
                    f"{array.path}.address changed from {was:#x} to {now:#x}, and it is not copied: {cause}"
                )
        return None

    def copy_inputs_problem(self, choice: Choice) -> str | None:
        """Describe the first array in ``copy_inputs`` that `choice` does not copy."""
        named = (each for at, each in enumerate(self.arrays) if each.is_named and at not in choice.copied)
        return next((uncopyable(each.path, each.obstacle) for each in named), None)

    def _may_move(self, position: int, weight_set: WeightSet, arguments_move: bool) -> bool:
        array = self.arrays[position]
        is_small_argument = array.is_argument and array.span <= SMALL_ARGUMENT
        return position in weight_set.moved or array.is_replaced or (arguments_move and is_small_argument)

    def _groups(self, wanted: set[int], addresses: Sequence[int]) -> list[list[int]]:
        """Group the `wanted` arrays by overlap, and drop the groups that overlap memory used in place."""
        if not wanted:
            return []
        spans = self._spans(range(len(addresses)), addresses)
        return [group for group in overlapping([*spans, *self.fixed_memory]) if wanted.issuperset(group)]

    def _cost(self, group: list[int]) -> int:
        """Return the bytes that a group takes from the allowance. Arrays in ``copy_inputs`` are free."""
        arrays = [self.arrays[position] for position in group]
        if any(each.is_named for each in arrays):
            return 0
        return sum(each.cost for each in arrays if self.counts_replaced or not each.is_replaced)
