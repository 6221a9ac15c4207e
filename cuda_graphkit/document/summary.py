"""A document as text for a terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from cuda_graphkit._demangle import demangle
from cuda_graphkit._tables import MOST_ROWS, table_text
from cuda_graphkit.document._document import GraphDocument
from cuda_graphkit.document._names import clipped, label_path, node_name
from cuda_graphkit.document._values import shown_argument
from cuda_graphkit.document.model import Node


def _nodes(document: GraphDocument, graph: int = 0, depth: int = 0) -> Iterator[tuple[int, Node]]:
    for node in document.graphs[graph].nodes:
        yield depth, node
        for child in node.children:
            yield from _nodes(document, child, depth + 1)


def _node_row(depth: int, node: Node, whole: bool) -> tuple[object, ...]:
    name, launch, arguments = node_name(node), None, None
    if node.kernel:
        name = demangle(node.kernel.name) if whole else name
        launch = " by ".join("x".join(map(str, sizes)) for sizes in (node.kernel.grid, node.kernel.block))
        arguments = ", ".join(shown_argument(node.kernel, at) for at in range(len(node.kernel.arguments)))
        arguments = arguments if whole else clipped(arguments)
    tensors = " ".join(dict.fromkeys(str(port.tid) for port in node.ports))
    return "  " * depth + str(node.local_id), name, launch, arguments, " > ".join(label_path(node)), tensors


def summary(document: GraphDocument, whole: bool) -> str:
    nodes = list(_nodes(document))
    types = ", ".join(
        f"{count:,} {clipped(name)}" for name, count in Counter(n.type for _, n in nodes).most_common()
    )
    executables = ", ".join(str(each.id) for each in document.executables) or "none"
    text = (
        f"{document.title}, gid {document.recorded_gid}, executables: {executables}\n"
        f"{len(nodes):,} nodes ({types}), {sum(len(g.edges) for g in document.graphs):,} edges\n"
    )

    if whole or len(nodes) <= MOST_ROWS:
        rows = [_node_row(depth, node, whole) for depth, node in nodes]
        text += table_text(("ID", "Node", "Grid by block", "Arguments", "Label", "Tensors"), rows, whole)
    else:
        work = Counter(node_name(node) for _, node in nodes)
        text += table_text(("Node", "Count"), list(work.most_common()), whole)
        labels = Counter(
            path[:depth] for _, n in nodes for path in [label_path(n)] for depth in range(1, len(path) + 1)
        )
        per_depth = Counter(map(len, labels))
        deepest = next((d for d in sorted(per_depth) if per_depth[d] >= MOST_ROWS), max(per_depth, default=0))
        rows = [
            ("  " * (len(path) - 1) + path[-1], count)
            for path, count in labels.items()
            if len(path) <= deepest
        ]
        text += table_text(("Label", "Nodes"), rows, whole)

    rows = [
        (t.tid, t.name, t.dtype, t.shape, t.uid, t.ragged_offset_tid, t.block_scale_tid)
        for t in document.tensors
    ]
    columns = "tid", "Tensor", "Type", "Shape", "uid", "Ragged offsets", "Block scales"
    return text + table_text(columns, rows, whole)
