"""One process's records, whichever profiler took them, and our own file for them."""

from __future__ import annotations

import gzip
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from cuda_graphkit._files import write_atomically
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._document import decode_id
from cuda_graphkit.document.model import Count, Part
from cuda_graphkit.errors import TraceError

FORMAT, VERSION = "cuda_graphkit.profile", "1.0"
MOST_RECORDS = 5_000_000
COPY, FILL = "[copy]", "[fill]"

NodeId = Annotated[int, msgspec.Meta(ge=0)]
# Start and end in nanoseconds, position in `names`, graph node ID or 0, correlation ID, device, stream,
# and the tools ID of the node itself or 0.
Record = tuple[Count, Count, Count, NodeId, Count, Count, Count, NodeId]


@dataclass
class Trace:
    process: int | None
    names: list[str]
    records: list[Record]
    documents: list[GraphDocument] = field(default_factory=list)
    dropped: int = 0
    # Only where records carry no node IDs: each one's grid, and the correlation IDs of plain launches
    # and of launches known to be a graph's.
    grids: list[tuple[int, ...]] | None = None
    plain_launches: frozenset[int] = frozenset()
    graph_launches: frozenset[int] = frozenset()
    # Only where one record covers a whole launch: the graph's ID, by the position of the record's name.
    whole_graphs: dict[int, int] = field(default_factory=dict)


class Saved(Part):
    format: str
    version: str
    process: Count
    dropped: Count
    names: list[str]
    records: list[Record]
    graphs: list[GraphDocument]


def save_trace(trace: Trace, path: Path) -> None:
    saved = Saved(
        FORMAT, VERSION, trace.process or 0, trace.dropped, trace.names, trace.records, trace.documents
    )
    data = msgspec.json.encode(saved, enc_hook=int)
    write_atomically(path, gzip.compress(data, 3, mtime=0) if path.suffix == ".gz" else data)


def read_saved(text: str, version: object) -> Trace:
    if version != VERSION:
        raise TraceError(
            f"profile version {version!r:.20} is unknown; this release reads {VERSION}. Upgrade cuda_graphkit"
        )
    saved = msgspec.json.decode(text, type=Saved, dec_hook=decode_id)
    for document in saved.graphs:
        document._check()
    if any(record[2] >= len(saved.names) or record[1] < record[0] for record in saved.records):
        raise TraceError("a record has no name, or ends before it starts. Record the profile again")
    return Trace(saved.process, saved.names, saved.records, saved.graphs, saved.dropped)
