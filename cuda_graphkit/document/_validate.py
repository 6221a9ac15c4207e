"""The rules that a schema cannot state: uniqueness, references, cycles and limits."""

from __future__ import annotations

import graphlib
import math

from cuda_graphkit.document._ids import Tid
from cuda_graphkit.document.model import DTYPE_SIZES, Executable, GraphBody, Node, Tensor
from cuda_graphkit.errors import DocumentError

MOST_NODES = 1_000_000
DEEPEST_NESTING = 64
DETAILS = {
    "kernel": "kernel",
    "memcpy": "copy",
    "memset": "fill",
    "mem_alloc": "memory",
    "mem_free": "memory",
}


def validate(graphs: list[GraphBody], executables: list[Executable], tensors: list[Tensor]) -> None:
    """Check a document's parts, and link each tensor to its ragged offsets and block scales."""
    if not graphs:
        raise DocumentError("structure", "$.graphs", "there is no graph")
    if sum(len(graph.nodes) for graph in graphs) > MOST_NODES:
        raise DocumentError("limit", "$.graphs", f"a document holds at most {MOST_NODES:,} nodes")
    tids = _check_tensors(tensors)
    for index, graph in enumerate(graphs):
        _check_graph(graph, f"$.graphs[{index}]", tids)
    _check_nesting(graphs)
    for index, executable in enumerate(executables):
        path = f"$.executables[{index}].node_numbers"
        if [len(each) for each in executable.node_numbers] != [len(graph.nodes) for graph in graphs]:
            raise DocumentError("reference", path, "there must be one number or null for each node")
        numbers = [number for each in executable.node_numbers for number in each if number is not None]
        if len(set(numbers)) != len(numbers):
            raise DocumentError("duplicate", path, "two nodes have one number")


def check_tensor(tensor: Tensor, path: str) -> None:
    if tensor.dtype != "opaque" and DTYPE_SIZES.get(tensor.dtype) != tensor.itemsize:
        raise DocumentError(
            "tensors", f"{path}.dtype", f"no {tensor.itemsize}-byte type is called {tensor.dtype!r:.40}"
        )
    if len(tensor.shape) != len(tensor.strides):
        raise DocumentError("tensors", f"{path}.strides", "there must be one stride for each dimension")
    if tensor.uid is None and tensor.uid_is_explicit:
        raise DocumentError("tensors", f"{path}.uid", "uid_is_explicit is set, but there is no uid")
    first, end = tensor.span()
    if math.prod(filter(None, tensor.shape)) * tensor.itemsize >= 2**63 or first < 0 or end >= 2**64:
        raise DocumentError("limit", f"{path}.shape", "the tensor does not fit in 64-bit addresses")


def block_problem(tensor: Tensor, scale: Tensor | None) -> str | None:
    """Say why `scale` cannot be the tensor's block scales. It may have more, since libraries pad them."""
    if scale is None:
        return "block_shape needs a block scale" if tensor.block_shape else None
    if len(tensor.block_shape) != len(tensor.shape) or any(size < 1 for size in tensor.block_shape):
        return "block_shape must have a positive size for each dimension"
    blocks = math.prod(
        -(-size // block) for size, block in zip(tensor.shape, tensor.block_shape, strict=True)
    )
    scales = math.prod(scale.shape)
    return f"the tensor has {blocks} blocks, and only {scales} scales" if scales < blocks else None


def _check_tensors(tensors: list[Tensor]) -> dict[Tid, Tensor]:
    by_tid: dict[Tid, Tensor] = {}
    uids = set()
    for index, tensor in enumerate(tensors):
        path = f"$.tensors[{index}]"
        check_tensor(tensor, path)
        if by_tid.setdefault(tensor.tid, tensor) is not tensor:
            raise DocumentError("duplicate", f"{path}.tid", f"two tensors have tid {tensor.tid}")
        if tensor.uid_is_explicit:
            if tensor.uid in uids:
                raise DocumentError("duplicate", f"{path}.uid", f"two tensors were given uid {tensor.uid}")
            uids.add(tensor.uid)
    links: dict[int, list[int]] = {}
    for index, tensor in enumerate(tensors):
        for field, link in (("ragged_offset_tid", "linked_offset"), ("block_scale_tid", "linked_scale")):
            if (tid := getattr(tensor, field)) is not None:
                if tid not in by_tid:
                    raise DocumentError(
                        "reference", f"$.tensors[{index}].{field}", f"no tensor has tid {tid}"
                    )
                tensor.__dict__[link] = by_tid[tid]
                links.setdefault(int(tensor.tid), []).append(int(tid))
        if problem := block_problem(tensor, tensor.block_scale):
            raise DocumentError("tensors", f"$.tensors[{index}].block_shape", problem)
    _refuse_cycle(links, "$.tensors", "ragged offsets or block scales")
    return by_tid


def _check_graph(graph: GraphBody, path: str, tids: dict[Tid, Tensor]) -> None:
    positions: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        if positions.setdefault(node.local_id, index) != index:
            raise DocumentError(
                "duplicate", f"{path}.nodes[{index}].local_id", f"two nodes have ID {node.local_id}"
            )
        if problem := _node_problem(node, tids):
            raise DocumentError(problem[0], f"{path}.nodes[{index}].{problem[1]}", problem[2])
    for index, edge in enumerate(graph.edges):
        for end, local_id in (("source", edge.source), ("target", edge.target)):
            if local_id not in positions:
                raise DocumentError("reference", f"{path}.edges[{index}].{end}", f"no node has ID {local_id}")
    # Captured graphs only have edges that point forwards, which rules out a cycle cheaply.
    if any(positions[edge.source] >= positions[edge.target] for edge in graph.edges):
        waits_for: dict[int, list[int]] = {}
        for edge in graph.edges:
            waits_for.setdefault(edge.target, []).append(edge.source)
        _refuse_cycle(waits_for, f"{path}.edges", "nodes")


def _node_problem(node: Node, tids: dict[Tid, Tensor]) -> tuple[str, str, str] | None:
    if node.tools_id >= 2**64:
        return "limit", "tools_id", "a tools ID has 64 bits"
    for field in ("kernel", "copy", "fill", "memory"):
        if (getattr(node, field) is not None) != (DETAILS.get(node.type) == field):
            return "structure", field, f"this field does not go with a node of type {node.type!r:.40}"
    arguments = node.kernel.arguments if node.kernel else ()
    for index, argument in enumerate(arguments):
        start, stop = argument.significant or (0, 0)
        if not start <= stop <= len(argument.data) or any(
            at + 8 > len(argument.data) for at in argument.pointers
        ):
            return "reference", f"kernel.arguments[{index}]", "an offset lies outside the argument's data"
    for index, port in enumerate(node.ports):
        if port.tid not in tids:
            return "reference", f"ports[{index}].tid", f"no tensor has tid {port.tid}"
        if port.argument is not None and port.argument >= len(arguments):
            return "reference", f"ports[{index}].argument", f"the node has no argument {port.argument}"
    return None


def _refuse_cycle(waits_for: dict[int, list[int]], path: str, what: str) -> None:
    try:
        graphlib.TopologicalSorter(waits_for).prepare()
    except graphlib.CycleError as error:
        raise DocumentError("cycle", path, f"{what} form a cycle through {error.args[1][:8]}") from None


def _check_nesting(graphs: list[GraphBody]) -> None:
    depths = {0: 0}
    pending = [0]
    for parent in pending:
        for index, node in enumerate(graphs[parent].nodes):
            for child in node.children:
                path = f"$.graphs[{parent}].nodes[{index}].children"
                if child >= len(graphs):
                    raise DocumentError("reference", path, f"there is no graph {child}")
                if child in depths:
                    raise DocumentError("cycle", path, f"graph {child} is nested in itself, or in two nodes")
                if depths[parent] == DEEPEST_NESTING:
                    raise DocumentError("limit", path, f"graphs nest at most {DEEPEST_NESTING} deep")
                depths[child] = depths[parent] + 1
                pending.append(child)
    if orphans := set(range(len(graphs))) - depths.keys():
        raise DocumentError("reference", f"$.graphs[{min(orphans)}]", "no node holds this graph")
