"""Turns a document's nodes into steps, or says why one cannot be rerun."""

from __future__ import annotations

import re
from collections.abc import Iterator

from cuda_graphkit.document._addresses import addresses_in, first_byte
from cuda_graphkit.document._attributes import packed_attributes
from cuda_graphkit.document._flat import Flat
from cuda_graphkit.document._names import clipped, node_name
from cuda_graphkit.document.model import Kernel, Node
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro.format import AddressMap, Step

# Their memory is mapped beforehand, and nothing outside the graph runs, so these only keep the order.
ORDERING_TYPES = ("empty", "graph", "mem_alloc", "mem_free", "event_record", "wait_event")
REASONS = {
    "host": "a host callback runs code of the original program",
    "conditional": "its condition's handle belongs to the original process",
}
COMMUNICATION = re.compile("nccl|nvshmem", re.I)


def title(each: Flat) -> str:
    where = f" in {clipped(each.path[-1])}" if each.path else ""
    return f"node {each.node.local_id} ({node_name(each.node)}{where})"


def refusal(each: Flat, reason: str) -> ReproError:
    return ReproError(f"Cannot rerun {title(each)}: {reason}.")


def check_rerunnable(each: Flat) -> None:
    node = each.node
    if node.kernel and COMMUNICATION.search(node.kernel.name):
        raise refusal(
            each, "a communication kernel waits for other processes. Capture the work around it separately"
        )
    if node.copy and "array" in (node.copy.source.memory, node.copy.destination.memory):
        raise refusal(each, "it copies a CUDA array, which has no address. Capture that copy separately")
    if not (node.kernel or node.copy or node.fill) and node.type not in ORDERING_TYPES:
        reason = REASONS.get(node.type, "we cannot rebuild a node of this type")
        raise refusal(each, f"{reason}. Capture the work around it separately")


def copied_spans(work: Node | Step) -> Iterator[tuple[int, int]]:
    """The first address and the end of what a copy or fill reads and writes."""
    if copy := work.copy:
        width, rows, slices = copy.extent
        for side in (copy.source, copy.destination):
            first = first_byte(side)
            yield first, first + (max(rows - 1, 0) + max(slices - 1, 0) * side.height) * side.pitch + width
    if fill := work.fill:
        yield (
            fill.address,
            fill.address + max(fill.height - 1, 0) * fill.pitch + fill.width * fill.element_size,
        )


def pointers(work: Node | Step) -> Iterator[int]:
    yield from (first for first, _ in copied_spans(work))
    for argument in work.kernel.arguments if work.kernel else ():
        yield from addresses_in(argument)


def steps_of(flat: list[Flat], images: dict[int, str]) -> list[Step]:
    steps = []
    for each in flat:
        check_rerunnable(each)
        node, after = each.node, sorted({position for position, _ in each.after})
        if node.kernel and node.tools_id not in images:
            raise refusal(each, "its kernel's image is missing. Record the execution again")
        edges = ((at, edge.from_port, edge.to_port, edge.type) for at, edge in each.after if edge)
        special = tuple(edge for edge in edges if any(edge[1:]))
        steps.append(Step(after, node.kernel, images.get(node.tools_id), node.copy, node.fill, special))
    return steps


def _has_sound_attributes(kernel: Kernel) -> bool:
    try:
        list(packed_attributes(kernel.attributes))
    except ValueError:
        return False
    return abs(kernel.priority) < 2**31


def check_steps(steps: list[Step], addresses: AddressMap) -> None:
    """Check a file's steps, since the driver would copy to or from any address of this process."""
    for position, step in enumerate(steps):
        sizes = (
            (*step.kernel.grid, *step.kernel.block, step.kernel.shared_memory, *(step.kernel.cluster or ()))
            if step.kernel
            else ()
        )
        if (
            any(earlier >= position for earlier in step.after)
            or any(earlier not in step.after for earlier, *_ in step.special_edges)
            or (step.kernel and not (step.image and _has_sound_attributes(step.kernel)))
            or any(size >= 2**31 for size in sizes)
            or (step.fill and max(step.fill.value, step.fill.element_size) >= 2**32)
            or any(addresses.find(first, end) is None for first, end in copied_spans(step))
        ):
            raise ReproError(
                f"Step {position} is out of order or reaches outside the recorded memory. Extract it again."
            )
