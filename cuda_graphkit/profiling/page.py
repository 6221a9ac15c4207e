"""A report as one HTML page that needs no script, no network and no Graphviz."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from html import escape

from cuda_graphkit.document._names import clipped, node_name
from cuda_graphkit.profiling.outputs import (
    TIMES,
    by_total,
    counts_line,
    graph_lines,
    label_title,
    microseconds,
    node_title,
    times,
    total_line,
)
from cuda_graphkit.profiling.sites import View
from cuda_graphkit.profiling.timings import GraphTimes, Row, Timings

MOST_DRAWN = 20_000
MOST_NAMED = 48
MOST_LISTED = 200
MOST_GRAPHS = 20
COLOURS = ("#fff7d6", "#fee391", "#fec44f", "#fb9a29", "#e8590c", "#b02a12")
INKS = ("#111827",) * 4 + ("white",) * 2
STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1f2937; background: white;
       max-width: 1100px; margin: 1.5em auto; padding: 0 1em; }
h1 { font-size: 1.5em; } h2 { font-size: 1.15em; margin-top: 1.6em; } p { margin: .25em 0; }
svg { max-width: 100%; height: auto; display: block; margin: .6em 0; font-size: 11px; }
svg path { stroke: #9ca3af; fill: none; } svg rect { stroke: #9ca3af; stroke-width: .6; }
svg .critical { stroke: #1d4ed8; stroke-width: 1.6; } svg text { pointer-events: none; }
.key span { padding: .1em .6em; border: 1px solid #d1d5db; white-space: nowrap; }
.row { display: grid; grid-template-columns: minmax(0, 1fr) repeat(5, minmax(0, 6.5em));
       border-bottom: 1px solid #e5e7eb; padding: .15em 0;
       background: linear-gradient(to right, #fee9b0 var(--share), transparent 0); }
.row > * { overflow-wrap: anywhere; } .row > * + * { text-align: right; font-variant-numeric: tabular-nums; }
.head { font-weight: 600; } summary { cursor: pointer; list-style: none; }
summary .name::before { content: "▸ "; } details[open] > summary .name::before { content: "▾ "; }
"""


def _places(view: View, columns: int) -> tuple[list[tuple[int, int]], int]:
    """Column and line of each node: left to right by depth, wrapped like text, with branches stacked."""
    depths: list[int] = []
    taken: Counter[int] = Counter()
    lanes = []
    for each in view.flat:
        depths.append(max((depths[position] + 1 for position, _ in each.after), default=0))
        lanes.append(taken[depths[-1]])
        taken[depths[-1]] += 1
    tops = [0]
    for first in range(0, len(taken), columns):
        tops.append(tops[-1] + max(taken[depth] for depth in range(first, first + columns)))
    return [
        (depth % columns, tops[depth // columns] + lane) for depth, lane in zip(depths, lanes, strict=True)
    ], tops[-1]


def _drawing(report: Timings, view: View, graph: GraphTimes) -> str:
    if len(view.flat) > MOST_DRAWN:
        return f"<p>Graphs of over {MOST_DRAWN:,} nodes are not drawn.</p>"
    is_named = len(view.flat) <= MOST_NAMED
    columns, (width, height), (dx, dy) = (6, (156, 46), (180, 62)) if is_named else (60, (13, 13), (18, 18))
    places, lines = _places(view, columns)
    rows = [report._rows.get(site) for site in view.sites]
    medians = [math.log1p(row.median) for row in rows if row]
    low, step = min(medians), (max(medians) - min(medians)) / len(COLOURS) or 1
    # Where all the nodes are on the critical path, marking it says nothing.
    critical = set(graph.critical_path) if len(graph.critical_path) < len(graph.gaps) else set()
    edges, boxes = [], []
    for each, row, (column, line) in zip(view.flat, rows, places, strict=True):
        x, y = 4 + column * dx, 2 + line * dy
        for from_column, from_line in (places[position] for position, _ in each.after):
            from_x, from_y = 4 + from_column * dx + width, 2 + from_line * dy + height / 2
            detour = f"h3V{y - (dy - height) / 2}H{x - 3}V{y + height / 2}" if from_column >= column else ""
            edges.append(f'<path d="M{from_x} {from_y}{detour}L{x} {y + height / 2}"/>')
        level = min(int((math.log1p(row.median) - low) / step), len(COLOURS) - 1) if row else None
        texts = [
            node_name(each.node),
            " > ".join(each.path),
            f"{microseconds(row.median)} us" if row else "no records",
        ]
        fill, style = (
            "#f3f4f6" if level is None else COLOURS[level],
            "critical" * (each.node.tools_id in critical),
        )
        title = escape("\n".join(clipped(text, 200) for text in texts if text))
        place = f'x="{x}" y="{y}" width="{width}" height="{height}"'
        boxes.append(f'<rect {place} rx="2" fill="{fill}" class="{style}"><title>{title}</title></rect>')
        texts[1] = each.path[-1] if each.path else ""
        for number, text in enumerate(texts if is_named else ()):
            place = f'x="{x + 5}" y="{y + 14 + 13 * number}"'
            boxes.append(f'<text {place} fill="{INKS[level or 0]}">{escape(clipped(text, 24))}</text>')
    bounds = (microseconds(math.expm1(low + level * step)) for level in range(len(COLOURS)))
    key = "".join(map('<span style="background:{};color:{}">{}</span>'.format, COLOURS, INKS, bounds))
    size = f'width="{columns * dx + 4}" viewBox="0 0 {columns * dx + 4} {lines * dy}"'
    return (
        f'<p class="key">Median us, from: {key} Point at a node for its name.'
        f"{' The critical path is outlined in blue.' if critical else ''}</p>"
        f'<svg {size} role="img" aria-label="{escape(graph.name)}">{"".join(edges + boxes)}</svg>'
    )


def _line(name: str, row: Row, tag: str = "div", indent: int = 0) -> str:
    cells = "".join(f"<span>{cell}</span>" for cell in times(row))
    name = f'<span class="name" style="padding-left:{indent}em">{escape(name)}</span>'
    return f'<{tag} class="row" style="--share:{row.share:.1%}">{name}{cells}</{tag}>'


def _heading(title: str, column: str) -> str:
    cells = "".join(f"<span>{each}</span>" for each in (column, *TIMES))
    return f'<h2>{title}</h2><div class="row head">{cells}</div>'


def _label_tree(report: Timings) -> str:
    labels = report.labels
    parts = [_heading("Time per label and launch", "Label")]
    for row, following in zip(labels, [*(len(row.label) for row in labels[1:]), 1], strict=True):
        depth, title = len(row.label), label_title(report, row)
        if following > depth:
            parts.append(f"<details{' open' * (row.share > 0.25)}>{_line(title, row, 'summary', depth - 1)}")
        else:
            parts.append(_line(title, row, indent=depth - 1) + "</details>" * (depth - following))
    if report.unlabelled:
        parts.append(_line(report.unlabelled.name, report.unlabelled))
    return "".join(parts)


def as_html(report: Timings) -> str:
    parts = ["<h1>Graph profile</h1>", f"<p>{counts_line(report)}. {total_line(report)}.</p>"]
    parts += [f"<p>{escape(note)}</p>" for note in report.notes]
    pairs = itertools.zip_longest(report.graphs, report._views)  # graphs that were traced whole come last
    graphs = sorted(pairs, key=lambda pair: -pair[0].span * pair[0].launches)
    for graph, view in graphs[:MOST_GRAPHS]:
        summary, *gaps = map(escape, graph_lines(report, graph))
        title = escape(graph.name)
        parts.append(f"<h2>{title}</h2><p>{summary.removeprefix(f'{title}: ')}</p>")
        parts += ["<ul>", *(f"<li>{gap}</li>" for gap in gaps), "</ul>"]
        parts.append(_drawing(report, view, graph) if view else "")
    if len(graphs) > MOST_GRAPHS:
        parts.append(f"<p>{len(graphs) - MOST_GRAPHS:,} graphs that took less time are not drawn.</p>")
    if report.labels:
        parts.append(_label_tree(report))
    for title, rows in (
        ("Time per kernel", report.kernels),
        ("Time per module type", report.module_types),
        ("Time per launch", report.launches if report.counts.unresolved else []),
        ("Time per node", report.nodes),
        ("Outside graphs", report.plain),
        ("Between segments", report.breaks),
    ):
        if rows:
            parts.append(_heading(title + f", the largest {MOST_LISTED}" * (len(rows) > MOST_LISTED), "Name"))
            parts += [_line(node_title(row), row) for row in by_total(rows)[:MOST_LISTED]]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8"><title>Graph profile</title>'
        f'<meta name="viewport" content="width=device-width"><style>{STYLE}</style></head>'
        f"<body>{''.join(parts)}</body></html>\n"
    )


def as_frame(report: Timings) -> str:
    """Put the page in a frame, so that its styles stay out of the notebook."""
    page = escape(as_html(report))
    return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'
