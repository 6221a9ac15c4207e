"""Finds the addresses that a graph's nodes refer to."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from cuda_graphkit.document._attributes import unusual_attributes
from cuda_graphkit.graph._graph import Graph, GraphNode
from cuda_graphkit.graph._kernel_bytes import PLAUSIBLE_ADDRESSES, aligned_words, meaningful_bytes
from cuda_graphkit.graph._numbering import all_nodes
from cuda_graphkit.graph.params import CopyParams, FillParams, KernelParams, MemoryParams, NodeType
from cuda_graphkit.interop.base import Region


def _all_params(graph: Graph) -> Iterator[tuple[GraphNode, Any]]:
    for node in all_nodes(graph):
        yield node, None if node.type is NodeType.CONDITIONAL else node.params  # which older drivers hide


def _launch_attributes(graph: Graph) -> list[object]:
    kernels = ((node, each) for node, each in _all_params(graph) if isinstance(each, KernelParams))
    return [
        (p.cluster, p.cooperative, p.priority, unusual_attributes(node._attribute)) for node, p in kernels
    ]


def have_one_launch(graph: Graph, other: Graph) -> bool:
    """Whether the kernels of two graphs have the same launch attributes."""
    return _launch_attributes(graph) == _launch_attributes(other)


def _plausible(words: Iterable[int]) -> set[int]:
    first, end = PLAUSIBLE_ADDRESSES.start, PLAUSIBLE_ADDRESSES.stop
    return {word for word in words if first <= word < end}


def _without_structs(kernel: KernelParams) -> Iterator[bytes]:
    pairs = zip(kernel.arguments, meaningful_bytes(kernel), strict=True)
    return (data[part] for data, part in pairs if part is not None)


def addresses_in(params: KernelParams | CopyParams | FillParams, in_structs: bool) -> set[int]:
    """The words of one node that could be addresses. `in_structs` includes structs of unknown layout."""
    if isinstance(params, CopyParams):
        return {params.source.address, params.destination.address}
    if isinstance(params, FillParams):
        return {params.address}
    arguments = params.arguments if in_structs else _without_structs(params)
    return _plausible({word for data in arguments for word in aligned_words(data)})


class Contents:
    """The parameters of a graph's nodes at any depth, together with those in `others`.

    Nodes that run `own_kernel` are left out, and their handles are listed in `own_nodes`.
    """

    def __init__(self, graph: Graph, own_kernel: str | None = None, others: Iterable[Contents] = ()) -> None:
        self.params: list[Any] = [params for each in others for params in each.params]
        self.own_nodes: list[int] = []
        for node, params in _all_params(graph):
            if isinstance(params, KernelParams) and params.name == own_kernel:
                self.own_nodes.append(int(node.handle))
            else:
                self.params.append(params)
        self.kernels = [each for each in self.params if isinstance(each, KernelParams)]
        self.allocations: list[Region] = [
            (each.address, each.address + each.size)
            for each in self.params
            if isinstance(each, MemoryParams) and each.size is not None
        ]
        self.copied = {
            side.address
            for each in self.params
            if isinstance(each, CopyParams)
            for side in (each.source, each.destination)
            if side.memory != "array"
        }

    def may_use(self, first: int, end: int) -> bool:
        index = bisect.bisect_left(self.sorted_words, first)
        return index < len(self.sorted_words) and self.sorted_words[index] < end

    @functools.cached_property
    def sorted_words(self) -> list[int]:
        return sorted(self.possible_addresses)

    @functools.cached_property
    def only_copied_from(self) -> set[int]:
        written = {each.destination.address for each in self.params if isinstance(each, CopyParams)}
        arguments = {
            word for kernel in self.kernels for data in kernel.arguments for word in aligned_words(data)
        }
        return self.copied - written - arguments

    @functools.cached_property
    def addresses(self) -> set[int]:
        """The addresses in use. Structs of unknown layout are left out, as their padding holds old ones."""
        return self._words(data for kernel in self.kernels for data in _without_structs(kernel))

    @functools.cached_property
    def possible_addresses(self) -> set[int]:
        return self._words(data for kernel in self.kernels for data in kernel.arguments)

    def _words(self, arguments: Iterator[bytes]) -> set[int]:
        words = {*self.copied, *(each.address for each in self.params if isinstance(each, FillParams))}
        for data in set(arguments):
            words.update(aligned_words(data))
        return _plausible(words)
