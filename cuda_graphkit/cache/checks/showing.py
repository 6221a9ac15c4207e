"""A SimpleNamespace is compared and printed by compiled code, which reads all its attributes unseen."""

from __future__ import annotations

import gc
from collections import deque
from types import FrameType, SimpleNamespace
from typing import Any

from cuda_graphkit.cache.checks.code import facts_of
from cuda_graphkit.cache.checks.snapshot import Snapshot

CONTAINERS = (tuple, list, dict, deque)
DEEPEST = 4


class Showing:
    """Exposes those that one call's code may compare or turn into text, alone or in a container."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._searched: set[int] = set()

    def concerns(self, frame: FrameType) -> bool:
        return self.snapshot.has_simple_namespaces and any(facts_of(frame.f_code).shown)

    def hear(self, frame: FrameType) -> None:
        shown, variables = facts_of(frame.f_code).shown, frame.f_locals
        for name in shown.variables:
            self._search(variables[name] if name in variables else frame.f_globals.get(name), DEEPEST)
        for name in shown.attributes:
            for value in self.snapshot.found_under(name):
                self._search(value, DEEPEST)

    def _search(self, value: Any, depth: int) -> None:
        if issubclass(type(value), SimpleNamespace):
            self.snapshot.expose(value)
        elif depth and issubclass(type(value), CONTAINERS) and id(value) not in self._searched:
            if self.snapshot.record_of(value) is not None:  # so no other takes its identity
                self._searched.add(id(value))
            for each in gc.get_referents(value):
                self._search(each, depth - 1)
