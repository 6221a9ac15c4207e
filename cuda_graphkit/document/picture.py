"""A document as a Graphviz picture, folded by label until it can be read."""

from __future__ import annotations

import itertools
import math
import subprocess
from collections import Counter
from typing import NamedTuple

from cuda_graphkit.document._document import GraphDocument
from cuda_graphkit.document._names import clipped, label_path, node_name
from cuda_graphkit.document.model import Node
from cuda_graphkit.errors import UnavailableError

MOST_BOXES = 100
BOXES_PER_COLUMN = 12
NAMES_PER_BOX = 3
COLOURS = {
    "kernel": "#dbeafe",
    "memcpy": "#fef3c7",
    "memset": "#dcfce7",
    "graph": "#ede9fe",
    "conditional": "#fce7f3",
}

Path = tuple[str, ...]


class Placed(NamedTuple):
    graph: int
    node: Node
    path: Path


class Box(NamedTuple):
    members: list[Placed]
    path: Path


def _place(document: GraphDocument, graph: int, outer: Path) -> list[Placed]:
    placed = []
    for node in document.graphs[graph].nodes:
        path = (*outer, *label_path(node))
        placed.append(Placed(graph, node, path))
        for body, child in enumerate(node.children):
            title = "child graph" if node.type == "graph" else f"{node.condition} body {body}"
            placed += _place(document, child, (*path, f"{title} of node {node.local_id}"))
    return placed


def _runs(placed: list[Placed], depth: int) -> list[Box]:
    return [Box(list(run), path) for path, run in itertools.groupby(placed, lambda each: each.path[:depth])]


def _fold(placed: list[Placed]) -> list[Box]:
    """One box a node if there is room; else one for each stretch of a label, as deep as there is room for."""
    if len(placed) <= MOST_BOXES:
        return [Box([each], each.path) for each in placed]
    boxes = _runs(placed, 0)
    for depth in range(1, max(len(each.path) for each in placed) + 1):
        finer = _runs(placed, depth)
        if len(finer) > MOST_BOXES:
            break
        boxes = finer
    # Without labels to go by, cut long stretches evenly.
    size = math.ceil(len(placed) / (MOST_BOXES // 2)) if len(boxes) < BOXES_PER_COLUMN else len(placed)
    return [Box(b.members[at : at + size], b.path) for b in boxes for at in range(0, len(b.members), size)]


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "".join(f"{line}\\l" for line in escaped) + '"'


def _statement(number: int, box: Box, title: Path) -> str:
    first, last = box.members[0].node, box.members[-1].node
    lines = [clipped(" > ".join(title))] if title else []
    if len(box.members) == 1:
        lines.append(f"{first.local_id}: {node_name(first)}")
    else:
        names = Counter(node_name(each.node) for each in box.members).most_common()
        lines.append(f"{len(box.members)} nodes, {first.local_id} to {last.local_id}")
        lines += [f"  {count} x {clipped(name, 44)}" for name, count in names[:NAMES_PER_BOX]]
        lines += [f"  and {len(names) - NAMES_PER_BOX} more kinds"] if len(names) > NAMES_PER_BOX else []
    colour = COLOURS.get(first.type, "#f3f4f6") if len(box.members) == 1 else "#e5e7eb"
    return f'n{number} [label={_quoted(*lines)}, fillcolor="{colour}"];'


def _edges(document: GraphDocument, boxes: list[Box]) -> dict[tuple[int, int], str]:
    box_of = {
        (each.graph, each.node.local_id): number for number, box in enumerate(boxes) for each in box.members
    }
    links = []
    for index, graph in enumerate(document.graphs):
        links += [
            ((index, e.source), (index, e.target), "dashed" if e.type else "solid") for e in graph.edges
        ]
        for node in graph.nodes:
            for child in node.children:
                waiting = {edge.target for edge in document.graphs[child].edges}
                roots = (
                    each.local_id for each in document.graphs[child].nodes if each.local_id not in waiting
                )
                links += [((index, node.local_id), (child, root), "dotted") for root in roots]
    return {
        (box_of[source], box_of[target]): style
        for source, target, style in links
        if source in box_of and target in box_of and box_of[source] != box_of[target]
    }


def _clustered(boxes: list[tuple[int, Box]], depth: int, names: itertools.count[int]) -> list[str]:
    lines, groups = [], {}  # type: list[str], dict[str, list[tuple[int, Box]]]
    for number, box in boxes:
        if len(box.path) > depth:
            groups.setdefault(box.path[depth], []).append((number, box))
        else:
            lines.append(_statement(number, box, ()))
    for name, members in groups.items():
        if len(members) == 1:
            lines.append(_statement(*members[0], members[0][1].path[depth:]))
        else:
            lines.append(f"subgraph cluster_{next(names)} {{ label={_quoted(clipped(name))};")
            lines += [*_clustered(members, depth + 1, names), "}"]
    return lines


def to_dot(document: GraphDocument, label: str | None = None) -> str:
    """Draw the whole graph, or only the nodes under `label`."""
    placed = _place(document, 0, ())
    if label is not None:
        placed = [
            each._replace(path=each.path[each.path.index(label) :]) for each in placed if label in each.path
        ]
        if not placed:
            raise ValueError(f"No node has the label {label!r}. `show --all` lists the labels.")
    boxes = _fold([each._replace(path=each.path[:MOST_BOXES]) for each in placed])
    edges = _edges(document, boxes)
    # A long chain would make a ribbon, so it is wrapped into columns.
    is_chain = len(boxes) > 2 * BOXES_PER_COLUMN and set(edges) == {(n, n + 1) for n in range(len(boxes) - 1)}
    height = math.ceil(math.sqrt(3 * len(boxes))) if is_chain else max(len(boxes), 1)
    lines = [
        "digraph graph_document {",
        'graph [fontname="Helvetica", fontsize=12, style=rounded, color="#9ca3af"];',
        "graph [ranksep=0.25, newrank=true];",
        'node [fontname="Helvetica", fontsize=11, shape=box, style="rounded,filled", color="#6b7280"];',
        'edge [color="#4b5563", arrowsize=0.7, fontname="Helvetica", fontsize=10];',
    ]
    numbered, names = list(enumerate(boxes)), itertools.count()
    for start in range(0, len(boxes), height):
        lines += _clustered(numbered[start : start + height], 0, names)
    for (source, target), style in edges.items():
        if is_chain and target % height == 0:
            column = target // height
            lines.append(f'to{column} [shape=plain, style="", label="to column {column + 1}"];')
            lines.append(f"n{source} -> to{column} [style={style}];")
        else:
            lines.append(f"n{source} -> n{target} [style={style}, weight=8];")
    return "\n".join([*lines, "}", ""])


def to_svg(document: GraphDocument, label: str | None = None) -> str:
    try:
        done = subprocess.run(
            ["dot", "-Tsvg"], input=to_dot(document, label), capture_output=True, encoding="utf-8"
        )
    except FileNotFoundError:
        raise UnavailableError(
            "SVG needs Graphviz's `dot` program. Install graphviz, or write DOT."
        ) from None
    if done.returncode:
        raise UnavailableError(
            f"Graphviz could not lay the graph out ({done.stderr.strip():.200}). Try --label."
        )
    return done.stdout
