"""The parsed form of the ``ignore=`` option."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from cuda_graphkit.cache.state._layouts import own_dict
from cuda_graphkit.cache.state.rules import rule_of


class Ignored:
    """The objects that are ignored whole, and the ignored attributes or keys by their holder's ID."""

    def __init__(self, entries: Iterable[Any] = ()) -> None:
        self.objects: dict[int, Any] = {}
        self.keys: defaultdict[int, set[Any]] = defaultdict(set)
        self.pairs: list[tuple[Any, Any]] = []
        for entry in entries:
            if type(entry) is tuple and len(entry) == 2:
                self._add_pair(*entry)
            else:
                self.objects[id(entry)] = entry

    def _add_pair(self, holder: Any, key: Any) -> None:
        self.pairs.append((holder, key))
        self.keys[id(holder)].add(key)
        if type(holder).__dictoffset__:
            # A module's attributes are its functions' globals, and a model keeps its buffers in a table.
            table = own_dict(holder)
            for each in (table, *map(table.get, rule_of(holder).member_tables)):
                self.keys[id(each)].add(key)

    def keys_of(self, holder: object) -> set[Any] | tuple[()]:
        return self.keys.get(id(holder), ())
