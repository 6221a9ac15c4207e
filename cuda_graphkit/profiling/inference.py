"""Matches records without node IDs by launch, order, kernel name and grid, where that leaves no doubt."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise

from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.profiling.sites import PLAIN, UNRESOLVED, Sites, View, work_names, work_of
from cuda_graphkit.profiling.trace import COPY, FILL, Trace

Key = tuple[str, tuple[int, ...]]
Contents = frozenset[tuple[Key, int]]

# Work that has no grid, or gets another at each launch.
WITHOUT_GRID = (COPY, FILL, *copy_kernel.CAPACITIES)


def _is_before(view: View, earlier: int, later: int) -> bool:
    pending, seen = [later], set()
    while pending:
        for position, edge in view.flat[pending.pop()].after:
            # Across a programmatic edge the two may start in either order.
            if position >= earlier and position not in seen and not (edge and edge.type):
                if position == earlier:
                    return True
                seen.add(position)
                pending.append(position)
    return False


def _has_branches(view: View) -> bool:
    return any(each.node.type == "conditional" for each in view.flat)


def _queues(view: View) -> dict[Key, list[int]]:
    """The sites of each kind of work, in the order in which they must run, or UNRESOLVED if there is none."""
    positions: dict[Key, list[int]] = {}
    for position, each in enumerate(view.flat):
        if work := work_of(each.node):
            grid = each.node.kernel.grid if each.node.kernel and work not in WITHOUT_GRID else ()
            positions.setdefault((work, grid), []).append(position)
    has_branches = _has_branches(view)
    return {
        key: [view.sites[position] for position in found]
        if not has_branches and all(_is_before(view, a, b) for a, b in pairwise(found))
        else [UNRESOLVED] * len(found)
        for key, found in positions.items()
    }


def infer(
    trace: Trace, grids: list[tuple[int, ...]], sites: Sites, order: list[int]
) -> tuple[list[int], list[list[int]]]:
    graphs: dict[Contents, list[dict[Key, list[int]]]] = {}
    for queues in map(_queues, sites.views):
        graphs.setdefault(frozenset((key, len(found)) for key, found in queues.items()), []).append(queues)
    known = set(sites.work)
    works = [next((work for work in work_names(name) if work in known), name) for name in trace.names]

    outcomes = [PLAIN] * len(trace.records)
    launches: dict[int, list[int]] = {}
    for index in order:
        if (correlation := trace.records[index][4]) not in trace.plain_launches:
            outcomes[index] = UNRESOLVED
            launches.setdefault(correlation, []).append(index)
    launches.pop(0, None)
    any_branches = any(map(_has_branches, sites.views))
    for correlation, launch in list(launches.items()):
        names = [works[trace.records[index][2]] for index in launch]
        keys = [
            (name, () if name in WITHOUT_GRID else grids[at]) for name, at in zip(names, launch, strict=True)
        ]
        fitting = graphs.get(frozenset(Counter(keys).items()), [])
        # PyTorch's profiler logs no host call for the driver's copies, fills or graph launches, nor for
        # work that was queued before the profile began.
        may_be_plain = len(launch) == 1 and correlation not in trace.graph_launches
        if may_be_plain and not (fitting or any_branches):
            outcomes[launch[0]] = PLAIN
            del launches[correlation]
        elif len(fitting) == 1 and not may_be_plain:
            waiting = {key: iter(found) for key, found in fitting[0].items()}
            for index, key in zip(launch, keys, strict=True):
                outcomes[index] = next(waiting[key])
    return outcomes, list(launches.values())
