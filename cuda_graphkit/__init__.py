"""Identity for CUDA graphs, and a capture/replay cache that checks before it replays."""

from cuda_graphkit._version import __version__
from cuda_graphkit.cache import GraphCache, graphed, next_generation
from cuda_graphkit.document import GraphDocument, Tid, Uid
from cuda_graphkit.errors import (
    AuditError,
    CaptureError,
    ClosedError,
    CudaError,
    DocumentError,
    EagerFallbackWarning,
    GraphKitError,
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
    "Tid",
    "Uid",
    "UnavailableError",
    "UpdateError",
    "__version__",
    "capture",
    "device_node_update_supported",
    "graphed",
    "label",
    "label_modules",
    "next_generation",
    "wrap",
]
