"""What we know about a graph beyond the driver: its name, labels and tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cuda_graphkit.document.model import Tensor
    from cuda_graphkit.graph._graph import Graph

MOST_FOREIGN_GRAPHS = 4096


@dataclass
class Mark:
    """A label on the nodes whose local IDs run from `start` to `stop`, or to the last one."""

    name: str
    metadata: dict[str, object]
    start: int
    stop: int | None = None


class Annotations:
    def __init__(self) -> None:
        self.gid: int | None = None
        self.name: str | None = None
        self.marks: list[Mark] = []
        self.tensors: list[Tensor] = []


def annotations_of(graph: Graph) -> Annotations:
    if graph._annotations is None:
        graph._annotations = Annotations()
    return graph._annotations


# Another library's graph has no wrapper while it is captured, and nothing reports its end.
_foreign: dict[int, list[Mark]] = {}


def foreign_marks(graph_id: int) -> list[Mark]:
    if graph_id not in _foreign and len(_foreign) >= MOST_FOREIGN_GRAPHS:
        del _foreign[next(iter(_foreign))]
    return _foreign.setdefault(graph_id, [])


def marks_of(graph: Graph) -> list[Mark]:
    return annotations_of(graph).marks or (_foreign.get(graph.id, []) if _foreign else [])


def copy_annotations(original: Graph, clone: Graph) -> None:
    known, copied = annotations_of(original), annotations_of(clone)
    copied.name, copied.marks, copied.tensors = known.name, list(marks_of(original)), list(known.tensors)
