"""Limits the size of a snapshot, because all of it is read at each warm-up and checked before each replay."""

from __future__ import annotations

from cuda_graphkit.cache.reasons import Kind, Refusal, Refused

MOST_ITEMS = 1_000_000
# Data sets and vocabularies are refused much sooner, since reading them would delay the first calls.
MOST_DATA_ITEMS = 100_000
SMALL_CONTAINER = 16  # The items of a larger one count as data.
ITEMS_PER_OBJECT = 20  # the weight of an item of data that is not a scalar


class SizeLimit:
    """Counts the items that a snapshot reads, and raises Refused when there are too many."""

    def __init__(self, most_items: int) -> None:
        self.most_items = most_items
        self._items = self._data_items = 0

    def count(self, items: int, path: str, data_items: int = 0) -> None:
        self._items += items
        self._data_items += data_items
        if self._items > self.most_items or self._data_items > MOST_DATA_ITEMS:
            detail = f"it reaches more data than is worth comparing before each replay, in `{path}`"
            remedy = "Pass the items that it needs as arguments, or name the container in `ignore=`"
            raise Refused(Refusal(Kind.TOO_LARGE, detail, remedy=remedy))
