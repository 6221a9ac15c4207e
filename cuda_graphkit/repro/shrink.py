"""Cuts an execution down to some of its nodes, with the memory as it was just before them."""

from __future__ import annotations

from contextlib import closing

from msgspec.structs import replace

from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document.model import Edge, GraphBody, Label
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro._memory import read_chunks
from cuda_graphkit.repro._survey import locate_tensors
from cuda_graphkit.repro.archive import Rerun
from cuda_graphkit.repro.format import Dump, Variable, digest_of
from cuda_graphkit.repro.steps import title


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
    pending = [tensor for tensor in rerun.document.tensors if tensor.tid in used]
    for tensor in pending:
        for linked in (tensor.ragged_offset, tensor.block_scale):
            if linked and linked.tid not in used:
                used.add(linked.tid)
                pending.append(linked)
    tensors = [tensor for tensor in rerun.document.tensors if tensor.tid in used]
    return replace(
        rerun.document, graphs=[GraphBody(rerun.document.id, nodes, edges)], executables=[], tensors=tensors
    )


def cut(rerun: Rerun, kept: range) -> Rerun:
    """Keep a stretch of the nodes. They are run for their outputs, since a dump has only the final ones."""
    fresh: dict[str, bytes] = {}

    def store(data: bytes | bytearray) -> str:
        fresh[digest := digest_of(data)] = bytes(data)
        return digest

    document = _document(rerun, kept)
    linked = {each.tid for t in document.tensors for each in (t.ragged_offset, t.block_scale) if each}
    with closing(rerun.machine()) as machine:
        if fault := machine.run(0, kept.start):
            raise ReproError(f"A node before {title(rerun.flat[kept.start])} faults ({fault}). Use --fault.")
        used = {each.address for each, _, _ in machine.read_reachable(kept.start, kept.stop)}
        used |= {machine.memory[index].address for tensor, index in rerun.tensors if tensor.tid in linked}
        regions = [
            replace(each, before=list(map(store, read_chunks(each))), after=None)
            for each in machine.regions
            if each.address in used
        ]
        fault = machine.run(kept.start, kept.stop)
        for each in () if fault else regions:
            each.after = list(map(store, read_chunks(each)))
    memory = [each for each in regions if not isinstance(each, Variable)]
    dump = Dump(
        rerun.dump.architecture,
        {node.tools_id: rerun.dump.images[node.tools_id] for node in document.nodes if node.kernel},
        memory,
        locate_tensors(document, memory),
        str(fault) if fault else None,
        tuple(each for each in regions if isinstance(each, Variable)),
    )
    execution = replace(rerun.execution, document=store(document.to_json().encode()), dump=dump)
    return Rerun(execution, lambda digest, limit: fresh.get(digest) or rerun.blobs(digest, limit))
