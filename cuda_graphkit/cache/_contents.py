"""Looks into a captured graph for memory that it must not use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.cache._located import Located
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph import Graph, NodeType
from cuda_graphkit.graph._kernel_bytes import aligned_words, meaningful_bytes
from cuda_graphkit.graph.params import CopyParams, FillParams, KernelParams, MemoryParams
from cuda_graphkit.interop.base import Region


def _all_params(graph: Graph) -> Iterator[Any]:
    for node in graph.nodes:
        try:
            yield node.params
            if node.type in (NodeType.GRAPH, NodeType.CONDITIONAL):
                for child in node.child_graphs:
                    yield from _all_params(child)
        except UnavailableError:  # an older driver does not show a conditional's bodies
            yield None


class Contents:
    def __init__(self, graph: Graph) -> None:
        self.params = list(_all_params(graph))
        self.kernels = [each for each in self.params if isinstance(each, KernelParams)]
        self.allocations: list[Region] = [
            (each.address, each.address + each.size)
            for each in self.params
            if isinstance(each, MemoryParams) and each.size is not None
        ]
        self._copied = [
            side.address
            for each in self.params
            if isinstance(each, CopyParams)
            for side in (each.source, each.destination)
            if side.memory != "array"
        ]

    def host_addresses(self) -> list[int]:
        """Where the graph copies to or from host memory."""
        return [
            address
            for address in set(self._copied)
            if not any(first <= address < end for first, end in self.allocations)
            and calls.memory_type(address) != calls.DEVICE_MEMORY
        ]

    def mentions(self, arrays: list[Located], *, in_opaque_arguments: bool) -> bool:
        """Whether a node refers to one of `arrays`. Opaque arguments also hold old addresses as padding."""
        if not arrays:
            return False
        addresses = {*self._copied, *(each.address for each in self.params if isinstance(each, FillParams))}
        for kernel in self.kernels:
            for data, part in zip(kernel.arguments, meaningful_bytes(kernel), strict=True):
                if in_opaque_arguments or part is not None:
                    addresses.update(aligned_words(data))
        lowest, highest = min(each.first for each in arrays), max(each.end for each in arrays)
        nearby = [address for address in addresses if lowest <= address < highest]
        return any(each.first <= address < each.end for address in nearby for each in arrays)
