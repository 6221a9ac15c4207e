"""Wraps other libraries' graphs."""

from __future__ import annotations

from typing import Any, Literal, TypeVar, overload

from cuda_graphkit import interop
from cuda_graphkit.errors import ClosedError
from cuda_graphkit.graph._exec import GraphExec, accept_foreign_objects
from cuda_graphkit.graph._graph import Graph, GraphNode

Wrapper = TypeVar("Wrapper", Graph, GraphExec, GraphNode)


@overload
def wrap(foreign: Wrapper) -> Wrapper: ...
@overload
def wrap(
    foreign: object, *, executable: Literal[True], graph: object = None, take_ownership: bool = False
) -> GraphExec: ...
@overload
def wrap(
    foreign: object, *, executable: bool = False, graph: object = None, take_ownership: bool = False
) -> Any: ...  # the type depends on what the object holds


def wrap(
    foreign: object, *, executable: bool = False, graph: object = None, take_ownership: bool = False
) -> Graph | GraphExec | GraphNode:
    """Return the wrapper of a graph, executable or node from cuda.core, cuda.bindings, CuPy or PyTorch.

    The handle is borrowed and `foreign` is kept alive. An object that holds both a graph and an
    executable gives its Graph, or its GraphExec with `executable`. `take_ownership` is for bare
    cuda.bindings handles, which nothing else would destroy. `graph` is what an executable was
    instantiated from, where `foreign` does not hold that itself.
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
        holder = Graph.from_handle(handles.graph, owner=owner) if handles.graph else owner
        return GraphNode.from_handle(handles.node, owner=holder)
    if handles.graph and not executable:
        return Graph.from_handle(handles.graph, owner=owner, take_ownership=take_ownership)
    if handles.executable:
        source = foreign if graph is None and handles.graph else graph
        return GraphExec.from_handle(
            handles.executable, owner=owner, take_ownership=take_ownership, graph=source
        )
    if handles.graph:
        raise ValueError(
            f"This {type(foreign).__name__} holds no executable. Instantiate it first. "
            "PyTorch before 2.9 does not show its own, so there call instantiate() on the wrapped graph."
        )
    raise ClosedError(
        f"This {type(foreign).__name__} holds no graph. Wrap it after capture and before close."
    )


accept_foreign_objects(wrap)
