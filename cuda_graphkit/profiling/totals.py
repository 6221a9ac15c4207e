"""Time summed across graphs: by kernel, by type of module, and by kind of launch."""

from __future__ import annotations

from collections import defaultdict

from cuda_graphkit._tools_id import split_tools_id
from cuda_graphkit.document._names import short_kernel_name
from cuda_graphkit.document.model import Node
from cuda_graphkit.profiling.join import Joined
from cuda_graphkit.profiling.trace import Trace

Samples = dict[str, list[int]]


def by_kernel(trace: Trace) -> Samples:
    by_name: list[list[int]] = [[] for _ in trace.names]
    for record in trace.records:
        by_name[record[2]].append(record[1] - record[0])
    found: Samples = defaultdict(list)
    for name, times in zip(trace.names, by_name, strict=True):
        found[short_kernel_name(name)] += times
    return {name: times for name, times in found.items() if times}


def module_type_of(node: Node) -> str | None:
    """The type of the innermost module around the node, so that no time counts twice."""
    for label in reversed(node.labels):
        if "module" in label.metadata:
            return str(label.metadata["module"]) + " backward" * label.name.endswith(" backward")
    return None


def names_of_executables(trace: Trace) -> dict[int, str | None]:
    return {each.id: document.name for document in trace.documents for each in document.executables}


def by_launch(trace: Trace, joined: Joined) -> Samples:
    """The summed time of each launch. Without node IDs, launches of the same kernels count as one kind."""
    found, kinds = defaultdict(list), dict[tuple[int, ...], int]()
    names = names_of_executables(trace)
    for launch in joined.launches:
        records = [trace.records[index] for index in launch]
        if node := records[0][3]:
            owner = split_tools_id(node)[0]
            name = f"executable {owner}" + (f" ({names[owner]})" if names.get(owner) else "")
        else:
            kind = kinds.setdefault(tuple(sorted(record[2] for record in records)), len(kinds) + 1)
            name = f"kind {kind}, of {len(records):,} records"
        found[name].append(sum(record[1] - record[0] for record in records))
    return found
