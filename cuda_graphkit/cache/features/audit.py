"""Compares a cached graph with a fresh capture of the same call."""

from __future__ import annotations

from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.guards.differences import difference
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.cache.table.history import History
from cuda_graphkit.errors import AuditError
from cuda_graphkit.graph import Graph

MOST_REPORTED = 5
STACK_ADDRESSES = range(1 << 46, 1 << 48)
REMEDY = "Take it out of `ignore=`, take a new generation when it changes, or use check='graph'."


def _are_on_the_stack(*words: int) -> bool:
    """Detect the host pointers that cuBLAS passes beside its scalars, which differ between captures."""
    return all(word in STACK_ADDRESSES and not buffer_id(word) for word in words)


class Audit(Feature):
    """Compares one capture with the `entry` that the call has matched, and notes the result in `history`."""

    def __init__(self, entry: Entry, call: Call, history: History) -> None:
        self._cached, self._key, self._history = entry.resources, call.key, history
        self._change = entry.guards and difference(entry.guards, call)
        self._fresh = self._cached

    def join(self, capture: Capture) -> Audit:
        self._fresh = capture.resources
        return self

    def after(self) -> None:
        self._history.note = _compare_captures(self._key, self._cached, self._fresh, self._change)


def _compare_captures(key: object, cached: GraphResources, fresh: GraphResources, change: str | None) -> str:
    """Raise AuditError if the graphs differ. Otherwise return a note on what could not be compared.

    `change` describes a guard that fails for this call, which only a wrong generation can have let through.
    """
    if len(cached.graphs) != len(fresh.graphs):
        raise AuditError(f"The graph cached under {key!r} is stale: it has other segments.\n{REMEDY}")
    pairs = zip(cached.as_captured or cached.graphs, fresh.graphs, strict=True)
    notes = [note for graphs in pairs for note in _compare_segments(key, cached, fresh, graphs, change)]
    return "; ".join(dict.fromkeys(notes))


def _compare_segments(
    key: object, cached: GraphResources, fresh: GraphResources, pair: tuple[Graph, Graph], change: str | None
) -> list[str]:
    from cuda_graphkit.document.compare import compare
    from cuda_graphkit.graph._export import outline

    def are_both_temporaries(old: int, new: int) -> bool:
        # A kernel may be given the end of an array.
        sides = (old, cached.temporaries), (new, fresh.temporaries)
        return all(address in regions or address - 1 in regions for address, regions in sides)

    graphs = outline(pair[0]), outline(pair[1])
    found = compare(*graphs, are_both_temporaries, _are_on_the_stack)
    certain, doubtful = [each for each in found if each.certain], [each for each in found if not each.certain]
    if certain or (doubtful and change):
        lines = [*map(str, (certain or doubtful)[:MOST_REPORTED]), *filter(None, [change])]
        raise AuditError(f"The graph cached under {key!r} is stale:\n  " + "\n  ".join(lines) + f"\n{REMEDY}")

    notes = ["the last audit found no difference"]
    if doubtful:
        notes.append(f"it could not compare {len(doubtful)} struct arguments, such as {doubtful[0]}")
    nodes = (node for body in graphs[1].graphs for node in body.nodes)
    opaque = {
        node.type
        for node in nodes
        if not (node.kernel or node.copy or node.fill or node.memory or node.children)
    }
    if opaque := opaque - {"empty"}:
        notes.append(f"it could not look inside nodes of type {', '.join(sorted(opaque))}")
    return notes
