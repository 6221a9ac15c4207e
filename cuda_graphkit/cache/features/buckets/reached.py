"""Finds the arrays that a padded call reaches, none of which may share memory with what was padded."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks._keys import addresses_of
from cuda_graphkit.cache.checks.guards import Compiler, place_of
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.reach import Reach
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.interop.base import Region


class ReachedArrays:
    """Guards that lead to all arrays of a call in one state, wherever they lie. It holds none of them."""

    def __init__(self, call: Call, ignored: Ignored, reach: Reach) -> None:
        watch = Watch(call, ignored, True, reach)
        watch.read_surroundings()
        if not watch.is_complete:
            raise Refused(watch.refusals[-1])
        filled = [each for each in watch.snapshot.arrays if each.array and not each.is_empty()]
        on_device = [each for each in filled if each.words]
        on_host = [each for each in filled if not each.words]
        self._describers = [each.host_contents().describe for each in on_host]
        self._offsets = [
            (each.span()[0] - each.array.address, each.span()[1] - each.array.address)
            for each in (*on_device, *on_host)
            if each.array
        ]
        compiler = Compiler(watch, filled, [*on_device, *on_host])
        self._guards = watch.tracer.unseen(compiler.whole_call, place_of(watch), None)

    def overlap(self, call: Call, spans: Sequence[Region]) -> bool | None:
        """Whether one of them overlaps one of the `spans`. None if the call's state is another."""
        arrays = self._guards.operands_for(call)
        if arrays is None:
            return None
        count = len(arrays) - len(self._describers)
        addresses = addresses_of(arrays[:count])
        addresses += [read(each).address for read, each in zip(self._describers, arrays[count:], strict=True)]
        return any(
            address + below < end and first < address + above
            for first, end in spans
            for address, (below, above) in zip(addresses, self._offsets, strict=True)
        )
