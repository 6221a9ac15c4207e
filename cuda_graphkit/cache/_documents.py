"""Exports a cache's entry, with its arguments and results as tensors."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_graphkit.cache._explain import Properties
from cuda_graphkit.cache._holdings import Remains
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph._tensors import declare
from cuda_graphkit.interop.base import HOST, ArrayInfo


def document_of(remains: Remains, parameters: Sequence[str]) -> GraphDocument:
    assert remains.graph is not None  # an entry has been captured
    tensors = annotations_of(remains.graph).tensors
    if not tensors:
        staged = iter(remains.staged_addresses)
        names: dict[ArrayInfo, str] = {}
        for path, info in Properties(remains.signature, parameters).arrays:
            if not info.address and 0 not in info.shape:
                info = info._replace(address=next(staged, 0))
            if info.device != HOST:
                names.setdefault(info, path)
        for info, path in names.items():
            declare(tensors, info, path)
        for index, info in enumerate(remains.results):
            declare(tensors, info, f"result {index}" if len(remains.results) > 1 else "result")
    return remains.graph.to_document()
