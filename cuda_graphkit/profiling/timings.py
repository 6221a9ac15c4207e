"""Where the time went, by label, node and graph. Times are in nanoseconds."""

from __future__ import annotations

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cuda_graphkit._gc import collector_paused
from cuda_graphkit._tools_id import split_tools_id
from cuda_graphkit.document._names import graph_title, node_name, short_kernel_name
from cuda_graphkit.document.model import RESUMES, STOPS
from cuda_graphkit.profiling import totals
from cuda_graphkit.profiling.join import join
from cuda_graphkit.profiling.sites import PLAIN, UNRESOLVED, View
from cuda_graphkit.profiling.trace import Trace

NO_LABEL = -1


class Counts(NamedTuple):
    """A report's records, by how they were matched with nodes.

    `plain` records ran outside any graph, and `dropped` ones were lost by the recorder.
    """

    matched: int
    inferred: int
    unresolved: int
    plain: int
    dropped: int


class Row(NamedTuple):
    """One line of a report, with times in nanoseconds over `runs` samples.

    A node's samples are its runs. A label's are the sums over its nodes, one for each launch.
    """

    name: str
    label: tuple[str, ...]
    tools_id: int | None
    runs: int
    total: int
    median: float
    p95: int
    share: float


class Gap(NamedTuple):
    """The median time for which the launch had nothing running just before a node."""

    tools_id: int
    median: float


class GraphTimes(NamedTuple):
    """Medians over a graph's launches. The critical path lists tools IDs, and is as long as their medians."""

    id: int
    launches: int
    span: float
    idle: float
    critical_time: float
    critical_path: tuple[int, ...]
    gaps: tuple[Gap, ...]
    name: str


class Timings:
    """The rows and counts of one trace, which every form of a report shows."""

    def __init__(self, trace: Trace) -> None:
        with collector_paused():
            self._trace, self._joined = trace, join(trace)
            self._total = sum(record[1] - record[0] for record in trace.records)
            self._tabulate_records()
            self._tabulate_launches()
            self._whole_launches = list(self._whole_graphs())
            self.graphs += self._whole_launches
            self._tabulate_breaks()
            self.kernels = self._rows_of(totals.by_kernel(trace))
            self.launches = self._rows_of(totals.by_launch(trace, self._joined))
            self.notes = list(self._notes())

    def _rows_of(self, samples: totals.Samples) -> list[Row]:
        rows = (self._row(name, (), None, times) for name, times in samples.items())
        return sorted(rows, key=lambda row: -row.total)

    def _notes(self) -> Iterator[str]:
        if self._whole_launches:
            yield (
                "Graphs were traced as a whole, so there are no nodes or labels. For those, record with "
                "`nsys profile --cuda-graph-trace=node`, and put save_graphs() around the launches."
            )
        elif self.counts.unresolved and not self._trace.documents:
            yield "No graph documents were given, so there are no nodes or labels. save_graphs() writes them."
        launches = {graph.id: graph.launches for graph in self.graphs}
        runs = {row.tools_id: row.runs for row in self.nodes}
        for document in {each.id: each for each in self._trace.documents if each.id in launches}.values():
            loops = (node for body in document.graphs for node in body.nodes if node.condition == "while")
            bodies = (document.graphs[child].nodes for loop in loops for child in loop.children)
            if any(all(runs.get(n.tools_id, 0) <= launches[document.id] for n in body) for body in bodies):
                yield (
                    f"Records may be missing: a loop in graph {document.id} shows at most one turn a launch. "
                    "CUPTI can miss the later turns of a graph instantiated before the profile began."
                )

    def _row(self, name: str, label: tuple[str, ...], tools_id: int | None, samples: list[int]) -> Row:
        samples.sort()
        p95, total = samples[math.ceil(0.95 * len(samples)) - 1], sum(samples)
        return Row(
            name,
            label,
            tools_id,
            len(samples),
            total,
            statistics.median(samples),
            p95,
            total / (self._total or 1),
        )

    def _tabulate_records(self) -> None:
        trace, (sites, outcomes, _) = self._trace, self._joined
        by_site: dict[int, list[int]] = defaultdict(list)
        by_name: dict[int, dict[int, list[int]]] = {PLAIN: defaultdict(list), UNRESOLVED: defaultdict(list)}
        for record, site in zip(trace.records, outcomes, strict=True):
            samples = by_site[site] if site >= 0 else by_name[site][record[2]]
            samples.append(record[1] - record[0])
        self.plain, self.unresolved = (
            [self._row(short_kernel_name(trace.names[name]), (), None, each) for name, each in found.items()]
            for found in by_name.values()
        )
        plain, unresolved = (sum(row.runs for row in rows) for rows in (self.plain, self.unresolved))
        found = len(outcomes) - unresolved - plain
        matched, inferred = (found, 0) if trace.grids is None else (0, found)
        self.counts = Counts(matched, inferred, unresolved, plain, trace.dropped)
        self._rows = {
            site: self._row(node_name(each.node), each.path, each.node.tools_id, by_site[site])
            for site, each in enumerate(sites.nodes)
            if site in by_site
        }
        self.nodes = list(self._rows.values())
        by_type: totals.Samples = defaultdict(list)
        for site in self._rows:
            if kind := totals.module_type_of(sites.nodes[site].node):
                by_type[kind] += by_site[site]
        self.module_types = self._rows_of(by_type)
        self.metadata = {
            each.path[: len(each.path) - above]: label.metadata
            for each in sites.nodes
            for above, label in enumerate(reversed(each.node.labels))
            if label.metadata and not label.metadata.keys() & {STOPS, RESUMES}
        }

    def _tabulate_launches(self) -> None:
        records, (sites, outcomes, launches) = self._trace.records, self._joined
        paths, around = {path: number for number, path in enumerate(sites.labels[0])}, sites.labels[1]
        view_of = functools.cache(sites.view_of)
        by_label, gaps, timings = defaultdict(list), defaultdict(list), defaultdict(list)
        for launch in launches:
            sums: defaultdict[int, int] = defaultdict(int)
            first = busy_until = records[launch[0]][0]
            idle = 0
            for index in launch:
                (start, end, *_), site = records[index], outcomes[index]
                gap = max(start - busy_until, 0)
                idle, busy_until = idle + gap, max(busy_until, end)
                if site >= 0:
                    gaps[site].append(gap)
                    for label in around[site] or [NO_LABEL]:
                        sums[label] += end - start
            for label, time in sums.items():
                by_label[label].append(time)
            view = view_of(frozenset(map(outcomes.__getitem__, launch)) - {UNRESOLVED})
            timings[view].append((busy_until - first, idle))

        in_tree_order = sorted(
            paths, key=lambda path: [paths[path[: depth + 1]] for depth in range(len(path))]
        )
        self.labels = [
            self._row(path[-1], path, None, by_label[paths[path]])
            for path in in_tree_order
            if paths[path] in by_label
        ]
        self.unlabelled = (
            self._row("(no label)", (), None, by_label[NO_LABEL]) if NO_LABEL in by_label else None
        )
        self._views = [view for number, view in enumerate(sites.views) if number in timings]
        self.graphs = [
            GraphTimes(
                view.document.id,
                len(timings[number]),
                statistics.median(span for span, _ in timings[number]),
                statistics.median(idle for _, idle in timings[number]),
                *self._critical_path(view),
                tuple(
                    Gap(sites.nodes[site].node.tools_id, statistics.median(gaps[site]))
                    for site in view.sites
                    if site in gaps
                ),
                view.document.title,
            )
            for number, view in enumerate(sites.views)
            if number in timings
        ]

    def _whole_graphs(self) -> Iterator[GraphTimes]:
        """The times of the graphs that have one record for each launch, and none for their nodes."""
        trace, spans = self._trace, defaultdict(list)
        names = totals.names_of_executables(trace)
        for start, end, name, node, *_ in trace.records if trace.whole_graphs else ():
            if name in trace.whole_graphs:
                spans[trace.whole_graphs[name], names.get(split_tools_id(node)[0])].append(end - start)
        for (graph, function), times in spans.items():
            yield GraphTimes(
                graph, len(times), statistics.median(times), 0, 0, (), (), graph_title(function, graph)
            )

    def _tabulate_breaks(self) -> None:
        """The time from the end of one segment to the start of the next, by the marked function between."""
        records, (sites, outcomes, launches) = self._trace.records, self._joined
        marks = {
            site: found
            for site, each in enumerate(sites.nodes)
            if (
                found := [
                    label.metadata for label in each.node.labels if label.metadata.keys() & {STOPS, RESUMES}
                ]
            )
        }
        ended: dict[object, int] = {}
        pauses = defaultdict(list)
        for launch in sorted(launches, key=lambda each: records[each[0]][0]) if marks else ():
            for mark in (each for index in launch for each in marks.get(outcomes[index], ())):
                if STOPS in mark:
                    ended[mark[STOPS]] = max(records[index][1] for index in launch)
                elif mark[RESUMES] in ended:
                    pauses[str(mark.get("function"))].append(records[launch[0]][0] - ended.pop(mark[RESUMES]))
        self.breaks = [self._row(name, (), None, samples) for name, samples in pauses.items()]

    def _critical_path(self, view: View) -> tuple[float, tuple[int, ...]]:
        finish: list[float] = []
        previous: list[int | None] = []
        for each, site in zip(view.flat, view.sites, strict=True):
            latest = max((position for position, _ in each.after), key=finish.__getitem__, default=None)
            finish.append(
                (0 if latest is None else finish[latest])
                + (self._rows[site].median if site in self._rows else 0)
            )
            previous.append(latest)
        path, position = [], max(range(len(finish)), key=finish.__getitem__, default=None)
        while position is not None:
            if view.sites[position] in self._rows:
                path.append(view.flat[position].node.tools_id)
            position = previous[position]
        return max(finish, default=0), tuple(reversed(path))
