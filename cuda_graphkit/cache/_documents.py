"""Declares a cache entry's arguments and results as tensors of its graph."""

from __future__ import annotations

from cuda_graphkit.cache._explain import Properties
from cuda_graphkit.cache._holdings import Remains
from cuda_graphkit.graph import Graph
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph._tensors import declare
from cuda_graphkit.interop.base import HOST, ArrayInfo


def declare_tensors(graph: Graph, remains: Remains) -> None:
    tensors = annotations_of(graph).tensors
    if tensors or not remains.signature:
        return
    staged = iter(remains.staged_addresses)
    names: dict[ArrayInfo, str] = {}
    for path, info in Properties(remains.signature, remains.parameters).arrays:
        if not info.address and 0 not in info.shape:
            info = info._replace(address=next(staged, 0))
        if info.device != HOST:
            names.setdefault(info, path)
    for info, path in names.items():
        declare(tensors, info, path)
    for index, info in enumerate(remains.results):
        declare(tensors, info, f"result {index}" if len(remains.results) > 1 else "result")
