"""Follows what each executable in the process runs, whichever library made it.

The driver cannot read an executable back, and its graph may be changed or destroyed once it is instantiated,
as PyTorch's is. So the graph is described at that moment, and later changes are applied to the description.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from msgspec.structs import replace

from cuda_graphkit._driver import calls
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._document import version_for
from cuda_graphkit.document.model import Edge, GraphBody, Node, Tensor
from cuda_graphkit.errors import GraphKitError, ReproError
from cuda_graphkit.graph import Graph, GraphNode
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph._export import outline
from cuda_graphkit.graph._numbering import Source, _in_update_order
from cuda_graphkit.graph._resource import wrapper_of_graph
from cuda_graphkit.graph._tensors import PortFinder
from cuda_graphkit.graph.params import NodeType

UNSEEN = "It is older than the recording. Run the program under `cuda-graphkit repro record`."
# For each call that changes a node, the call that adds a node with the same struct, and its version.
ADDING_CALLS = {
    "cuGraphExecKernelNodeSetParams": (b"cuGraphAddKernelNode", 10000),
    "cuGraphExecKernelNodeSetParams_v2": (b"cuGraphAddKernelNode", 12000),
    "cuGraphExecMemcpyNodeSetParams": (b"cuGraphAddMemcpyNode", 10000),
    "cuGraphExecMemsetNodeSetParams": (b"cuGraphAddMemsetNode", 10000),
    "cuGraphExecNodeSetParams": (b"cuGraphAddNode", 12030),
}


class Code(NamedTuple):
    """The handles that lead from a kernel node to its image. `kernel` is 0 unless a library holds it."""

    function: int
    kernel: int


def _code_of(node: GraphNode) -> Code:
    params = calls.call("cuGraphKernelNodeGetParams", node.handle)
    return Code(int(params.func) or int(calls.call("cuKernelGetFunction", params.kern)), int(params.kern))


class Snapshot:
    """A graph as it was when an executable was instantiated or updated from it."""

    def __init__(self, graph: Graph) -> None:
        self.document = replace(graph.to_document(), executables=[])
        self._address, self._tensors = int(graph.handle), annotations_of(graph).tensors
        nodes = list(_in_update_order(graph))
        self.order = [node.tools_id for node in nodes]
        self.code = {node.tools_id: _code_of(node) for node in nodes if node.type is NodeType.KERNEL}

    def tensors(self) -> list[Tensor]:
        """The declared tensors, with any that were declared since."""
        graph = wrapper_of_graph(self._address)
        declared = annotations_of(graph).tensors if graph is not None and not graph.closed else []
        if declared and graph.id == self.document.id:
            self._tensors = declared
        return self._tensors


class Executable:
    """What one executable runs now.

    The driver names its nodes by those of its first graph, even after an update from another. So changes
    are kept by position in the order in which an update pairs nodes.
    """

    def __init__(self, graph: Graph) -> None:
        self.snapshot = Snapshot(graph)
        self._positions = {tools_id: position for position, tools_id in enumerate(self.snapshot.order)}
        self._updated: dict[int, tuple[Node, Code | None]] = {}
        self._disabled: set[int] = set()
        self.problem: str | None = None

    def update(self, graph: Graph) -> None:
        """A whole update replaces all parameters, and leaves nodes disabled."""
        self.snapshot, self._updated, self.problem = Snapshot(graph), {}, None

    def _position(self, node: GraphNode) -> int:
        if node.tools_id not in self._positions:
            raise ReproError("the changed node is not one of its first graph")
        return self._positions[node.tools_id]

    def set_enabled(self, node: GraphNode, is_enabled: bool) -> None:
        (self._disabled.discard if is_enabled else self._disabled.add)(self._position(node))

    def update_node(self, node: GraphNode, call: str, params: int) -> None:
        """Read the struct at `params`, of whatever kind, by adding it to a scratch graph."""
        if node.type is NodeType.GRAPH:
            self.problem = "One of its child graphs was replaced. Update the whole executable instead."
        elif node.type in (NodeType.KERNEL, NodeType.MEMCPY, NodeType.MEMSET):
            name, version = ADDING_CALLS[call]
            add = ctypes.CFUNCTYPE(ctypes.c_int)(int(calls.call("cuGetProcAddress", name, version, 0)[0]))
            no_dependencies = [0, 0, 0] if name == b"cuGraphAddNode" else [0, 0]
            with Graph.from_handle(calls.call("cuGraphCreate", 0), take_ownership=True) as scratch:
                words = int(scratch.handle), *no_dependencies, params, int(calls.call("cuCtxGetCurrent"))
                if status := add(ctypes.byref(ctypes.c_void_p()), *map(ctypes.c_void_p, words)):
                    raise ReproError(f"{name.decode()} gave error {status} for a node's new parameters")
                code = _code_of(scratch.nodes[0]) if node.type is NodeType.KERNEL else None
                self._updated[self._position(node)] = outline(scratch).nodes[0], code

    def is_changed(self) -> bool:
        return bool(self._updated or self._disabled)

    def code(self) -> dict[int, Code]:
        """The code of each kernel node, by tools ID."""
        updated = {self.snapshot.order[at]: code for at, (_, code) in self._updated.items() if code}
        return {**self.snapshot.code, **updated}

    def document(self) -> GraphDocument:
        """The graph with its updated parameters, and with disabled nodes as empty ones."""
        order, tensors = self.snapshot.order, list(self.snapshot.tensors())
        updated = {order[position]: node for position, (node, _) in self._updated.items()}
        disabled = {order[position] for position in self._disabled}
        finder = PortFinder(tensors)

        def as_it_runs(node: Node) -> Node:
            if node.tools_id in disabled:
                return Node(node.local_id, node.tools_id, "empty", labels=node.labels)
            if new := updated.get(node.tools_id):
                node = replace(node, copy=new.copy, fill=new.fill)
                if node.kernel and new.kernel:  # the launch attributes stay as they were
                    fields = "name", "grid", "block", "shared_memory", "arguments"
                    node.kernel = replace(node.kernel, **{name: getattr(new.kernel, name) for name in fields})
            return replace(node, ports=finder.ports(node)) if tensors else node

        graphs = []
        for body in self.snapshot.document.graphs:
            # Only kernels can have programmatic edges.
            off = {node.local_id for node in body.nodes if node.tools_id in disabled}
            edges = [Edge(e.source, e.target) if {e.source, e.target} & off else e for e in body.edges]
            graphs.append(GraphBody(body.id, list(map(as_it_runs, body.nodes)), edges))
        version = max(self.snapshot.document.version, version_for(graphs, tensors))
        return replace(self.snapshot.document, version=version, graphs=graphs, tensors=tensors)


class Executables:
    """The executables of this process by handle, kept current from the driver calls that succeed."""

    def __init__(self) -> None:
        self._known: dict[int, Executable | str] = {}  # a string says why one is unknown

    def clear(self) -> None:
        self._known.clear()

    def forget(self, handle: int) -> None:
        self._known.pop(handle, None)

    def is_empty(self, handle: int) -> bool:
        found = self._known.get(handle)
        return isinstance(found, Executable) and not found.snapshot.order

    def find(self, handle: int, source: Source | None) -> Executable:
        """`source` is the wrapper's own record, for an executable that is older than the recording."""
        if handle not in self._known and source and source.is_unchanged() and not source.changes():
            self._known[handle] = Executable(source.graph)
        found = self._known.get(handle, UNSEEN)
        if isinstance(found, str):
            raise ReproError(found)
        return found

    def apply(self, call: str, words: ctypes._Pointer[ctypes.c_uint64]) -> None:
        """Follow a call whose parameters are `words`. The first is the executable, or where it was stored."""
        is_new = call.startswith("cuGraphInstantiate")
        handle = ctypes.c_uint64.from_address(words[0]).value if is_new else words[0]
        # Until the change is known, the executable is not: a signal may interrupt this.
        known = self._known.get(handle, UNSEEN)
        self._known[handle] = "A change to it was interrupted."
        try:
            if is_new:
                known = Executable(Graph.from_handle(words[1]))
            elif isinstance(known, str):
                pass
            elif call.startswith("cuGraphExecUpdate"):
                known.update(Graph.from_handle(words[1]))
            elif call == "cuGraphNodeSetEnabled":
                known.set_enabled(GraphNode.from_handle(words[1]), bool(words[2] & 0xFFFFFFFF))
            else:
                known.update_node(GraphNode.from_handle(words[1]), call, words[2])
        except GraphKitError as error:
            known = f"Its {call} could not be followed: {error}"
        self._known[handle] = known
