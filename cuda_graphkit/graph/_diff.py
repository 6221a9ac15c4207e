"""Compares graphs, executables and documents."""

from __future__ import annotations

import operator
import os

from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document.compare import Difference, compare
from cuda_graphkit.graph._graph import GraphNode
from cuda_graphkit.graph._wrap import wrap


def _document_of(value: object) -> GraphDocument:
    if isinstance(value, GraphDocument):
        return value
    if isinstance(value, str | bytes | os.PathLike):
        raise TypeError("diff takes graphs or documents. Read a file with GraphDocument.load(path).")
    if isinstance(wrapped := wrap(value), GraphNode):
        raise TypeError("diff takes graphs or documents, not a node. Pass its containing_graph.")
    document: GraphDocument = wrapped.to_document()
    return document


def diff(old: object, new: object, *, addresses: bool = False, padding: bool = False) -> list[Difference]:
    """List how two graphs differ, as ``cuda-graphkit diff`` does. The list is empty if they are alike.

    Each is a GraphDocument, or a graph or executable that ``wrap`` takes. IDs are never compared.
    `addresses` compares addresses too, and `padding` the bytes of C++ structs that may be padding.
    """
    found = compare(_document_of(old), _document_of(new), operator.eq if addresses else lambda a, b: True)
    return [each for each in found if each.certain or padding]
