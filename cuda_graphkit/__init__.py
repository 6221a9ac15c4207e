"""Identity for CUDA graphs, and a capture/replay cache that checks before it replays."""

from typing import TYPE_CHECKING

from cuda_graphkit._version import __version__
from cuda_graphkit.cache import GraphCache, eager, graphed, next_generation
from cuda_graphkit.document import GraphDocument, Tid, Uid
from cuda_graphkit.errors import (
    AuditError,
    CaptureError,
    ClosedError,
    CudaError,
    DocumentError,
    EagerFallbackWarning,
    GraphKitError,
    ReproError,
    TraceError,
    UnavailableError,
    UpdateError,
)
from cuda_graphkit.graph import (
    Graph,
    GraphExec,
    GraphNode,
    NodeType,
    capture,
    device_node_update_supported,
    label,
    label_modules,
    wrap,
)
from cuda_graphkit.profiling import profile, save_graphs

if TYPE_CHECKING:
    from cuda_graphkit.repro import Plan, record

__all__ = [
    "AuditError",
    "CaptureError",
    "ClosedError",
    "CudaError",
    "DocumentError",
    "EagerFallbackWarning",
    "Graph",
    "GraphCache",
    "GraphDocument",
    "GraphExec",
    "GraphKitError",
    "GraphNode",
    "NodeType",
    "Plan",
    "ReproError",
    "Tid",
    "TraceError",
    "Uid",
    "UnavailableError",
    "UpdateError",
    "__version__",
    "capture",
    "device_node_update_supported",
    "eager",
    "graphed",
    "label",
    "label_modules",
    "next_generation",
    "profile",
    "record",
    "save_graphs",
    "wrap",
]


def __getattr__(name: str) -> object:
    # Few programs need these, and they would add to every program's start.
    if name in ("Plan", "record"):
        from cuda_graphkit import repro

        return getattr(repro, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
