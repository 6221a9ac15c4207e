"""Compares a cached graph with a fresh capture of the same call."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_graphkit.cache._capturing import Capture
from cuda_graphkit.cache._entry import Entry
from cuda_graphkit.cache._explain import differences
from cuda_graphkit.errors import AuditError

MOST_REPORTED = 5
REMEDY = "Pass what changes as an argument, take a new generation when it changes, or use check='graph'."


def compare_captures(entry: Entry, fresh: Capture, parameters: Sequence[str]) -> str:
    """Raise AuditError if the graphs differ. Otherwise say what could not be compared."""
    from cuda_graphkit.document.compare import compare
    from cuda_graphkit.graph._export import outline

    cached = entry.holdings.remains
    assert cached.graph is not None  # an entry has been captured

    def are_both_temporaries(old: int, new: int) -> bool:
        sides = ((old, cached.regions), (new, fresh.remains.regions))
        return all(any(first <= address <= end for first, end in regions) for address, regions in sides)

    graphs = outline(cached.graph), outline(fresh.graph)
    found = compare(*graphs, are_both_temporaries)
    certain, doubtful = [each for each in found if each.certain], [each for each in found if not each.certain]
    inputs = []
    if cached.signature != fresh.before.key():
        inputs = differences(cached.signature, fresh.before.key(), parameters)
    if certain or (doubtful and inputs):
        lines = [*map(str, (certain or doubtful)[:MOST_REPORTED]), *inputs]
        raise AuditError(
            f"The graph cached under {fresh.call.key!r} is stale:\n  " + "\n  ".join(lines) + f"\n{REMEDY}"
        )

    notes = ["the last audit found no difference"]
    if doubtful:
        notes.append(f"it could not compare {len(doubtful)} struct arguments, such as {doubtful[0]}")
    nodes = (node for body in graphs[1].graphs for node in body.nodes)
    if closed := {n.type for n in nodes if not (n.kernel or n.copy or n.fill or n.memory or n.children)} - {
        "empty"
    }:
        notes.append(f"it could not look inside nodes of type {', '.join(sorted(closed))}")
    return "; ".join(notes)
