"""Cuts an execution down to some of its nodes, with the memory as it was just before them."""

from __future__ import annotations

import re
from contextlib import closing

from msgspec.structs import replace

from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document.model import Edge, GraphBody, Label
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro._machine import Machine, download, read_chunks, upload
from cuda_graphkit.repro._numbers import has_new_nan, mark_old_nans
from cuda_graphkit.repro._survey import locate_tensors
from cuda_graphkit.repro.archive import Rerun
from cuda_graphkit.repro.format import Allocation, Dump, Step, digest_of
from cuda_graphkit.repro.steps import pointers, title

# A 32-bit number's lower half can look like a 16-bit NaN, so it counts only for kernels on 16-bit floats.
HALF_PRECISION = re.compile(r"half|bfloat16|float16|bf16|fp16|f16|nvjet_\w*?_?[th][sh][th]_", re.I)


def _touched(machine: Machine, steps: list[Step]) -> list[Allocation]:
    found = {machine.addresses.find(address, address + 1) for step in steps for address in pointers(step)}
    return [allocation for index, allocation in enumerate(machine.memory) if index in found]


def find_label(rerun: Rerun, label: str) -> range:
    positions = [position for position, each in enumerate(rerun.flat) if label in each.path]
    if not positions:
        raise ReproError(
            f"No node has the label {label!r}. `show --all` on the graph's document lists the labels."
        )
    return range(positions[0], positions[-1] + 1)


def find_node(rerun: Rerun, node_id: int) -> range:
    """By its local ID at the top level, or by its tools ID. A child graph's node takes its contents along."""
    wanted = next((node.tools_id for node in rerun.document.nodes if node.local_id == node_id), node_id)
    for position, each in enumerate(rerun.flat):
        if each.node.tools_id == wanted:
            graphs = list(each.node.children)
            for graph in graphs:
                graphs += [child for node in rerun.document.graphs[graph].nodes for child in node.children]
            return range(
                position, position + 1 + sum(len(rerun.document.graphs[graph].nodes) for graph in graphs)
            )
    raise ReproError(f"No node has the ID {node_id}. `show --all` on the graph's document lists the nodes.")


def find_trouble(rerun: Rerun, look_for_nans: bool) -> tuple[int, str]:
    """The first node that faults or makes a NaN. A fault ends this process's use of the GPU."""
    with closing(rerun.machine()) as machine:
        contents = {}
        for allocation in machine.memory if look_for_nans else ():
            data = contents[allocation.address] = download(allocation.address, allocation.size)
            if mark_old_nans(data):
                upload(allocation.address, data)
        for position, step in enumerate(machine.steps):
            if machine.run(position, position + 1):
                return position, "faults"
            for allocation in _touched(machine, [step]) if look_for_nans else ():
                before, after = contents[allocation.address], download(allocation.address, allocation.size)
                contents[allocation.address] = after
                if step.kernel and has_new_nan(before, after, bool(HALF_PRECISION.search(step.kernel.name))):
                    return position, "yields a NaN"
    raise ReproError(
        f"No node {'yields a NaN or ' * look_for_nans}faults in this execution. Choose a --label or --node."
    )


def _document(rerun: Rerun, kept: range) -> GraphDocument:
    is_flat = len(rerun.document.graphs) == 1
    ids = {position: rerun.flat[position].node.local_id if is_flat else position for position in kept}
    nodes, edges = [], []
    for position in kept:
        node, path, after = rerun.flat[position]
        labels = node.labels if len(node.labels) == len(path) else tuple(map(Label, path))
        nodes.append(
            replace(
                node,
                local_id=ids[position],
                labels=labels,
                children=(),
                type="empty" if node.children else node.type,
            )
        )
        edges += [
            replace(edge or Edge(0, 0), source=ids[earlier], target=ids[position])
            for earlier, edge in dict(after).items()
            if earlier in kept
        ]
    used = {port.tid for node in nodes for port in node.ports}
    for tensor in rerun.document.tensors:
        while tensor.tid in used and tensor.ragged_offset and tensor.ragged_offset.tid not in used:
            tensor = tensor.ragged_offset
            used.add(tensor.tid)
    tensors = [tensor for tensor in rerun.document.tensors if tensor.tid in used]
    return replace(
        rerun.document, graphs=[GraphBody(rerun.document.id, nodes, edges)], executables=[], tensors=tensors
    )


def cut(rerun: Rerun, kept: range) -> Rerun:
    """The expected outputs are those of this run, since the recording has only the final ones."""
    fresh: dict[str, bytes] = {}

    def store(data: bytes | memoryview) -> str:
        fresh[digest := digest_of(data)] = bytes(data)
        return digest

    with closing(rerun.machine()) as machine:
        if fault := machine.run(0, kept.start):
            raise ReproError(f"A node before {title(rerun.flat[kept.start])} faults ({fault}). Use --fault.")
        touched = _touched(machine, machine.steps[kept.start : kept.stop])
        memory = [
            Allocation(each.address, each.size, list(map(store, read_chunks(each)))) for each in touched
        ]
        fault = machine.run(kept.start, kept.stop)
        for allocation in () if fault else memory:
            allocation.after = list(map(store, read_chunks(allocation)))
    document = _document(rerun, kept)
    images = {node.tools_id: rerun.dump.images[node.tools_id] for node in document.nodes if node.kernel}
    dump = Dump(
        rerun.dump.architecture,
        images,
        memory,
        locate_tensors(document, memory),
        str(fault) if fault else None,
    )
    execution = replace(rerun.execution, document=store(document.to_json().encode()), dump=dump)
    return Rerun(execution, lambda digest, limit: fresh.get(digest) or rerun.blobs(digest, limit))
