"""Identity, structure and lifetime of CUDA graphs."""

from cuda_graphkit.graph._capture import capture
from cuda_graphkit.graph._exec import GraphExec
from cuda_graphkit.graph._graph import Graph, GraphNode
from cuda_graphkit.graph._labels import label, label_modules
from cuda_graphkit.graph._params import device_node_update_supported
from cuda_graphkit.graph._updates import UpdateError
from cuda_graphkit.graph._wrap import wrap
from cuda_graphkit.graph.params import NodeType

__all__ = [
    "Graph",
    "GraphExec",
    "GraphNode",
    "NodeType",
    "UpdateError",
    "capture",
    "device_node_update_supported",
    "label",
    "label_modules",
    "wrap",
]
