"""Identity for CUDA graphs, and a capture/replay cache that checks before it replays."""

import importlib
from typing import TYPE_CHECKING

from cuda_graphkit._version import __version__
from cuda_graphkit.cache import CacheStats, GraphCache, Graphed, eager, graphed, next_generation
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
)
from cuda_graphkit.graph import (
    Graph,
    GraphExec,
    GraphNode,
    NodeType,
    UpdateError,
    capture,
    device_node_update_supported,
    label,
    label_modules,
    wrap,
)
from cuda_graphkit.graph.params import (
    ConditionalParams,
    CopyEndpoint,
    CopyParams,
    Edge,
    FillParams,
    KernelParams,
    MemoryParams,
)
from cuda_graphkit.profiling import Profile, profile, save_graphs

if TYPE_CHECKING:
    from cuda_graphkit.document.compare import Difference
    from cuda_graphkit.graph._diff import diff
    from cuda_graphkit.profiling.report import Report
    from cuda_graphkit.profiling.timings import Counts, Gap, GraphTimes, Row
    from cuda_graphkit.repro import Plan, record

__all__ = [
    "AuditError",
    "CacheStats",
    "CaptureError",
    "ClosedError",
    "ConditionalParams",
    "CopyEndpoint",
    "CopyParams",
    "Counts",
    "CudaError",
    "Difference",
    "DocumentError",
    "EagerFallbackWarning",
    "Edge",
    "FillParams",
    "Gap",
    "Graph",
    "GraphCache",
    "GraphDocument",
    "GraphExec",
    "GraphKitError",
    "GraphNode",
    "GraphTimes",
    "Graphed",
    "KernelParams",
    "MemoryParams",
    "NodeType",
    "Plan",
    "Profile",
    "Report",
    "ReproError",
    "Row",
    "Tid",
    "TraceError",
    "Uid",
    "UnavailableError",
    "UpdateError",
    "__version__",
    "capture",
    "device_node_update_supported",
    "diff",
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

# Few programs need these, and they would add to every program's start.
_LOADED_ON_USE = {
    **dict.fromkeys(("Plan", "record"), "repro"),
    **dict.fromkeys(("Counts", "Gap", "GraphTimes", "Row"), "profiling.timings"),
    "diff": "graph._diff",
    "Difference": "document.compare",
    "Report": "profiling.report",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LOADED_ON_USE[name]}"), name)
