"""A replay takes no lock, so a call may use one only to keep others out for a while."""

from __future__ import annotations

from collections import Counter
from types import FrameType
from typing import Any

from cuda_graphkit.cache.checks import host
from cuda_graphkit.cache.checks.call_sites import discards_result, has_arguments
from cuda_graphkit.cache.checks.origins import Origin, origin_of_namespace
from cuda_graphkit.cache.reasons import Refusal

QUERIES = frozenset({"locked", "_get_value", "_is_zero", "_count", "_is_owned", "_recursion_count"})


class LockUse:
    """What one call has done with locks, which it knows by their identity."""

    def __init__(self) -> None:
        self._acquired: set[int] = set()
        self._held: Counter[int] = Counter()  # outside `with`, whose entry not every Python reports

    def note(self, frame: FrameType, method: Any) -> Refusal | None:
        name, lock = method.__name__, id(method.__self__)
        if name in ("acquire", "__enter__"):
            self._acquired.add(lock)
        if name == "acquire" and origin_of_namespace(frame.f_globals) is Origin.USER:
            if has_arguments(frame) and not discards_result(frame):
                return host.outside("trying for a lock")
            self._held[lock] += 1
        elif name in ("release", "__exit__") and self._held[lock]:
            self._held[lock] -= 1
        is_signal = (name == "release" or name in QUERIES) and lock not in self._acquired
        return host.outside(f"a lock's `{name}()`") if is_signal else None

    def refusal_for_kept(self) -> Refusal | None:
        return host.outside("keeping a lock") if any(self._held.values()) else None
