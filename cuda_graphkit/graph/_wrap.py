"""Wraps other libraries' graphs."""

from __future__ import annotations

from cuda_graphkit import interop
from cuda_graphkit.errors import ClosedError
from cuda_graphkit.graph._exec import GraphExec
from cuda_graphkit.graph._graph import Graph, GraphNode


def wrap(
    foreign: object, *, executable: bool = False, take_ownership: bool = False
) -> Graph | GraphExec | GraphNode:
    """Return the wrapper of a graph, executable or node from cuda.core, cuda.bindings, CuPy or PyTorch.

    The handle is borrowed and `foreign` is kept alive. An object that holds both a graph and an
    executable gives its Graph, or its GraphExec with `executable`. `take_ownership` is for bare
    cuda.bindings handles, which nothing else would destroy.
    """
    if isinstance(foreign, Graph | GraphExec | GraphNode):
        return foreign
    handles = interop.graph_handles(foreign)
    if handles is None:
        raise TypeError(
            f"Cannot wrap {type(foreign).__name__}. Pass a graph from cuda.core, cuda.bindings, CuPy or "
            "PyTorch; for an address, use Graph.from_handle or GraphExec.from_handle."
        )
    owner = None if interop.handle_type(foreign) else foreign
    if handles.node:
        if take_ownership:
            raise ValueError("A node belongs to its graph. Take ownership of the graph instead.")
        graph = Graph.from_handle(handles.graph, owner=owner) if handles.graph else owner
        return GraphNode.from_handle(handles.node, owner=graph)
    if handles.graph and not executable:
        return Graph.from_handle(handles.graph, owner=owner, take_ownership=take_ownership)
    if handles.executable:
        return GraphExec.from_handle(handles.executable, owner=owner, take_ownership=take_ownership)
    if handles.graph:
        raise ValueError(f"This {type(foreign).__name__} holds no executable. Instantiate it first.")
    raise ClosedError(
        f"This {type(foreign).__name__} holds no graph. Wrap it after capture and before close."
    )
