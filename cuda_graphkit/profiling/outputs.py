"""A report as terminal text, JSON or CSV, and the comparison of two."""

from __future__ import annotations

import csv
import io
from collections import Counter

import msgspec

from cuda_graphkit._tables import MOST_ROWS, table_text
from cuda_graphkit._tools_id import split_tools_id
from cuda_graphkit.document._names import clipped
from cuda_graphkit.profiling.timings import GraphTimes, Row, Timings

TIMES = ("Count", "Total us", "Median us", "p95 us", "Share")
MOST_GAPS = 3


def microseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1000:,.2f}"


def times(row: Row) -> tuple[str, ...]:
    return f"{row.runs:,}", *map(microseconds, (row.total, row.median, row.p95)), f"{row.share:.1%}"


def counts_line(report: Timings) -> str:
    counts = report.counts
    line = (
        f"{counts.matched:,} records matched, {counts.inferred:,} inferred, "
        f"{counts.unresolved:,} unresolved; {counts.plain:,} outside graphs"
    )
    return line + (f"; {counts.dropped:,} dropped, so totals are too low" if counts.dropped else "")


def total_line(report: Timings) -> str:
    outside = sum(row.total for row in report.plain)
    return f"{microseconds(report._total)} us in all, {microseconds(report._total - outside)} us in graphs"


def node_title(row: Row) -> str:
    number = "" if row.tools_id is None else f"{split_tools_id(row.tools_id)[1]}: "
    return f"{number}{row.name} in {clipped(row.label[-1])}" if row.label else number + row.name


def label_title(report: Timings, row: Row) -> str:
    details = ", ".join(f"{key}={value}" for key, value in report.metadata.get(row.label, {}).items())
    return f"{row.name} ({clipped(details)})" if details else row.name


def graph_lines(report: Timings, graph: GraphTimes) -> list[str]:
    launches = f"{graph.name}: {graph.launches:,} launches of {microseconds(graph.span)} us"
    if not graph.gaps:  # it was traced as a whole
        return [f"{launches}."]
    rows = {row.tools_id: row for row in report.nodes}
    widest = [gap for gap in sorted(graph.gaps, key=lambda gap: -gap.median)[:MOST_GAPS] if gap.median]
    return [
        f"{launches}, idle for {microseconds(graph.idle)} us. Critical path: "
        f"{microseconds(graph.critical_time)} us through {len(graph.critical_path):,} of "
        f"{len(graph.gaps):,} nodes.",
        *(
            f"  idle for {microseconds(gap.median)} us before {node_title(rows[gap.tools_id])}"
            for gap in widest
        ),
    ]


def by_total(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row.total)


def _shallow(labels: list[Row]) -> list[Row]:
    """The top of the label tree, as deep as fits in two screens."""
    per_depth, deepest = Counter(len(row.label) for row in labels), 1
    while per_depth[deepest + 1] and sum(per_depth[depth] for depth in range(deepest + 2)) <= 2 * MOST_ROWS:
        deepest += 1
    return [row for row in labels if len(row.label) <= deepest]


def as_text(report: Timings, whole: bool) -> str:
    graphs = report.graphs if whole else report.graphs[:MOST_ROWS]
    lines = [
        counts_line(report),
        total_line(report),
        *report.notes,
        *(line for graph in graphs for line in graph_lines(report, graph)),
    ]
    labels = report.labels if whole else _shallow(report.labels)
    label_rows = [("  " * (len(row.label) - 1) + label_title(report, row), *times(row)) for row in labels]
    label_rows += [(row.name, *times(row)) for row in (report.unlabelled,) if row and labels]
    node_rows = [(node_title(row), f"{row.tools_id:#x}", *times(row)) for row in by_total(report.nodes)]

    def table(title: str, rows: list[Row]) -> str:
        return table_text((title, *TIMES), [(row.name, *times(row)) for row in by_total(rows)], whole, TIMES)

    return "".join(
        [
            *(f"{line}\n" for line in lines),
            table("Kernel", report.kernels),
            table("Module type", report.module_types),
            table("Launch", report.launches if report.counts.unresolved else []),
            table_text(("Label", *TIMES), label_rows, whole or len(labels) <= 2 * MOST_ROWS, numbers=TIMES),
            table_text(("Node", "Tools ID", *TIMES), node_rows, whole, numbers=TIMES),
            table("Outside graphs", report.plain),
            table("Between segments", report.breaks),
        ]
    )


def _fields(row: Row) -> dict[str, object]:
    timed = {
        "count": row.runs,
        "total_ns": row.total,
        "median_ns": row.median,
        "p95_ns": row.p95,
        "share": row.share,
    }
    return {"name": row.name, "label": row.label, "tools_id": row.tools_id, **timed}


def as_json(report: Timings) -> str:
    graphs = [{**graph._asdict(), "gaps": [gap._asdict() for gap in graph.gaps]} for graph in report.graphs]
    tables = {
        name: [_fields(row) for row in getattr(report, name)]
        for name in (
            "labels",
            "nodes",
            "unresolved",
            "plain",
            "breaks",
            "kernels",
            "module_types",
            "launches",
        )
    }
    for fields, row in zip(tables["labels"], report.labels, strict=True):
        fields["metadata"] = report.metadata.get(row.label, {})
    whole = {"counts": report.counts._asdict(), **tables, "graphs": graphs, "notes": report.notes}
    unlabelled = report.unlabelled and _fields(report.unlabelled)
    return msgspec.json.encode({**whole, "unlabelled": unlabelled}).decode() + "\n"


def _as_cell(text: str) -> str:
    """Quote text that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(report: Timings) -> str:
    """Each record counts in one row of the kinds "node", "unresolved" and "plain"."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        ("kind", "name", "label", "tools_id", "count", "total_ns", "median_ns", "p95_ns", "share")
    )
    for kind, rows in (
        ("label", report.labels),
        ("node", report.nodes),
        ("unresolved", report.unresolved),
        ("plain", report.plain),
        ("break", report.breaks),
    ):
        for row in rows:
            # In hex, because a spreadsheet would round the number.
            tools_id = "" if row.tools_id is None else hex(row.tools_id)
            writer.writerow((kind, _as_cell(row.name), _as_cell(" > ".join(row.label)), tools_id, *row[3:]))
    return text.getvalue()


def comparison(baseline: Timings, report: Timings, whole: bool) -> str:
    """Each label's median time per launch in two runs, the largest change first."""
    before, after = ({row.label: row.median for row in each.labels} for each in (baseline, report))
    if not before and not after:
        raise ValueError("Runs are compared by label, and these have none. Use label() or label_modules().")
    rows = []
    for label in sorted(
        {**before, **after}, key=lambda label: -abs(after.get(label, 0) - before.get(label, 0))
    ):
        was, now = before.get(label), after.get(label)
        change = "new" if was is None else "gone" if now is None else f"{now / was - 1:+.1%}" if was else ""
        rows.append(
            (" > ".join(label), *("" if each is None else microseconds(each) for each in (was, now)), change)
        )
    columns = ("Label", "Baseline us", "Now us", "Change")
    heading = f"Baseline: {counts_line(baseline)}\nNow: {counts_line(report)}\n"
    return heading + table_text(columns, rows, whole, numbers=columns[1:])
