"""Matches a trace's records with nodes. A record gets the right node or none."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

from cuda_graphkit._tools_id import split_tools_id
from cuda_graphkit.document.model import Executable
from cuda_graphkit.profiling.inference import infer
from cuda_graphkit.profiling.sites import PLAIN, UNRESOLVED, Sites, work_names
from cuda_graphkit.profiling.trace import Record, Trace


class Joined(NamedTuple):
    """`outcomes` has a site, UNRESOLVED or PLAIN for each record. A launch lists its records by start."""

    sites: Sites
    outcomes: list[int]
    launches: list[list[int]]


class Version(NamedTuple):
    """An executable between two whole updates, with the tools ID of each numbered node."""

    executable: Executable
    node_of: dict[int, int]


def _versions(trace: Trace) -> dict[int, list[Version]]:
    found: dict[int, dict[tuple[int, int], Version]] = {}
    for document in trace.documents:
        for executable in document.executables:
            node_of = {
                number: node.tools_id
                for graph, numbers in zip(document.graphs, executable.node_numbers, strict=True)
                for node, number in zip(graph.nodes, numbers, strict=True)
                if number is not None
            }
            # Changes to single nodes give one version several documents. The last one counts all launches.
            known, key = found.setdefault(executable.id, {}), (executable.first_launch, document.id)
            if key not in known or executable.launches >= known[key].executable.launches:
                known[key] = Version(executable, node_of)
    return {owner: [known[key] for key in sorted(known)] for owner, known in found.items()}


def _launches_by_executable(trace: Trace, order: list[int]) -> dict[int, list[list[int]]]:
    """Group records into launches, by executable.

    A conditional body's records have no correlation ID, but one executable's launches never overlap.
    """
    found: dict[int, list[list[int]]] = {}
    current: dict[int, int] = {}
    for index in order:
        _, _, _, node, correlation, _, _, _ = trace.records[index]
        if node:
            owner = split_tools_id(node)[0]
            launches = found.get(owner) or found.setdefault(owner, [[]])
            if correlation and current.setdefault(owner, correlation) != correlation:
                current[owner] = correlation
                launches.append([])
            launches[-1].append(index)
    return found


def _candidates(versions: list[Version], traced: int) -> list[list[Version]]:
    """For each traced launch, the versions that it can be of."""
    if not versions or (len(versions) == 1 and versions[0].executable.first_launch == 0):
        return [versions] * traced
    firsts = [each.executable.first_launch for each in versions]
    ends = [each.executable.first_launch + each.executable.launches for each in versions]
    # The trace covers either the block that logged the graphs or the whole run, if the counts say so.
    for start in (versions[-1].executable.logged_from, 0):
        if start + traced == ends[-1]:
            places = [(launch, bisect.bisect_right(firsts, launch) - 1) for launch in range(start, ends[-1])]
            return [[versions[at]] if at >= 0 and launch < ends[at] else [] for launch, at in places]
    is_whole_history = [0, *ends[:-1]] == firsts
    return [versions if is_whole_history else []] * traced


def _bodies_trusted_until(versions: list[Version], records: Iterable[Record]) -> float:
    """Return the time up to which the records of conditional bodies can be matched.

    CUPTI can give a kernel in such a body the ID and the name of a node that has been destroyed.
    """
    if len(versions) != 1 or versions[0].executable.first_launch:
        return -1
    if not versions[0].executable.closed:
        return math.inf
    return max((record[0] for record in records if record[4]), default=-1)


def join(trace: Trace) -> Joined:
    sites, records = Sites(trace.documents), trace.records
    order = sorted(range(len(records)), key=[record[0] for record in records].__getitem__)
    if trace.grids is not None:
        return Joined(sites, *infer(trace, trace.grids, sites, order))

    outcomes, all_launches = [PLAIN] * len(records), []
    works, versions = [work_names(name) for name in trace.names], _versions(trace)
    for owner, launches in _launches_by_executable(trace, order).items():
        all_launches += launches
        known = versions.get(owner, [])
        trusted_until = _bodies_trusted_until(
            known, (records[index] for launch in launches for index in launch)
        )
        for launch, possible in zip(launches, _candidates(known, len(launches)), strict=True):
            for index in launch:
                start, _, name, node, correlation, _, _, source = records[index]
                if not correlation and start > trusted_until:
                    nodes = set()
                elif source and source in sites.by_tools_id:
                    nodes = {source}
                else:
                    number = split_tools_id(node)[1]
                    nodes = {each.node_of.get(number, UNRESOLVED) for each in possible}
                fitting = [
                    site
                    for each in nodes
                    for work, site in sites.by_tools_id.get(each, {}).items()
                    if work in works[name]
                ]
                outcomes[index] = fitting[0] if len(fitting) == 1 and UNRESOLVED not in nodes else UNRESOLVED
    return Joined(sites, outcomes, all_launches)
