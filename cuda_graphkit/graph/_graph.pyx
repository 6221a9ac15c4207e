"""Graph and GraphNode."""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from cuda_graphkit._driver cimport api as abi
from cuda_graphkit._driver.api cimport CUgraph, CUgraphEdgeData, CUgraphNode, CUresult, check, cu, load
from cuda_graphkit.graph._ids cimport GRAPH, NODE, ids_are_loaded, read_id, read_local_id
from cuda_graphkit.graph._params cimport kernel_function, nested_graphs, read_params, supports_device_update
from cuda_graphkit.graph._resource cimport Resource, borrowed, created, from_foreign

from weakref import WeakSet

from cuda_graphkit._driver.api import too_old
from cuda_graphkit.document._names import short_kernel_name
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph._annotations import annotations_of, copy_annotations
from cuda_graphkit.graph._exec import instantiate
from cuda_graphkit.graph._export import export
from cuda_graphkit.graph._tensors import declare, describe
from cuda_graphkit.graph.params import Edge, NodeType

ctypedef CUresult (*ListNodes)(CUgraph, CUgraphNode*, size_t*) noexcept nogil
ctypedef CUresult (*ListNeighbours)(CUgraphNode, CUgraphNode*, CUgraphEdgeData*, size_t*) noexcept nogil
ctypedef CUresult (*ChangeEdges)(
    CUgraph, const CUgraphNode*, const CUgraphNode*, const CUgraphEdgeData*, size_t
) noexcept nogil

cdef dict NODE_TYPES = {member.value: member for member in NodeType}


@cython.final
@cython.internal
cdef class Handles:
    """Room for the node handles that one driver call returns."""
    cdef bytearray storage, edge_data
    cdef CUgraphNode* items
    cdef size_t count

    def __cinit__(self, size_t count):
        self.storage = bytearray(count * sizeof(CUgraphNode))
        self.items, self.count = <CUgraphNode*><char*>self.storage, count


cdef Handles list_nodes(ListNodes function, CUgraph graph, const char* call):
    """List a graph's nodes into a growing buffer. Asking for their number first would walk them twice."""
    cdef size_t room = 64
    cdef Handles handles
    while True:
        handles = Handles(room)
        check(function(graph, handles.items, &handles.count), call)
        if handles.count < room:
            return handles
        room *= 16


cdef Handles list_neighbours(ListNeighbours function, CUgraphNode node, const char* call):
    cdef size_t count = 0
    check(function(node, NULL, NULL, &count), call)
    cdef Handles handles = Handles(count)
    # Without room for the edge data, the driver refuses nodes that have any.
    handles.edge_data = bytearray(count * sizeof(CUgraphEdgeData))
    if count:  # it also refuses an array of length 0
        check(function(node, handles.items, <CUgraphEdgeData*><char*>handles.edge_data, &handles.count), call)
    return handles


cdef int change_edges(ChangeEdges function, CUgraph graph, list records, const char* call) except -1:
    cdef Handles sources = Handles(len(records)), targets = Handles(len(records))
    cdef bytearray room = bytearray(len(records) * sizeof(CUgraphEdgeData))
    cdef CUgraphEdgeData* data = <CUgraphEdgeData*><char*>room
    cdef size_t index
    for index in range(sources.count):
        source, target, data[index].from_port, data[index].to_port, data[index].type = records[index]
        sources.items[index] = <CUgraphNode><uintptr_t>source
        targets.items[index] = <CUgraphNode><uintptr_t>target
    return check(function(graph, sources.items, targets.items, data, sources.count), call) if records else 0


cdef bint has_priorities(CUgraph graph) except -1:
    cdef Handles nodes = list_nodes(cu.cuGraphGetNodes, graph, "cuGraphGetNodes")
    cdef abi.CUkernelNodeAttrValue value
    cdef CUgraphNode node
    cdef CUgraph child
    cdef int code, kernel = NodeType.KERNEL, holder = NodeType.GRAPH
    for node in nodes.items[:nodes.count]:
        check(cu.cuGraphNodeGetType(node, &code), "cuGraphNodeGetType")
        if code == kernel:
            status = cu.cuGraphKernelNodeGetAttribute(node, abi.CU_LAUNCH_ATTRIBUTE_PRIORITY, &value)
            check(status, "cuGraphKernelNodeGetAttribute")
            if value.priority:
                return True
        elif code == holder and not cu.cuGraphChildGraphNodeGetGraph(node, &child) and has_priorities(child):
            return True
    return False


cdef uint64_t node_id(CUgraphNode node) except? 0:
    cdef uint64_t tools_id
    read_id(NODE, node, &tools_id)
    return tools_id


cdef object node_ids(Handles handles):
    if handles.count == 0:
        return range(0)
    # IDs rise along the list, so if the ends leave no room for a gap, they settle the rest.
    first, last = node_id(handles.items[0]), node_id(handles.items[handles.count - 1])
    if last - first == handles.count - 1:
        return range(first, last + 1)
    return [node_id(handles.items[index]) for index in range(handles.count)]


@cython.final
cdef class Graph(Resource):
    """A ``CUgraph``. There is one live Graph per graph, so ``is`` compares them."""

    def __cinit__(self):
        self._sources = WeakSet()

    @staticmethod
    def from_handle(address, *, owner=None, take_ownership=False):
        """Wrap a ``CUgraph`` or its address.

        The handle is borrowed, and `owner` is kept alive with it. With `take_ownership`, closing or
        dropping the Graph destroys the handle.
        """
        return from_foreign(Graph, GRAPH, address, owner, take_ownership)

    @property
    def id(self):
        """The driver's ID of this graph, which is never reused within the process."""
        return self.identifier()

    @property
    def nodes(self):
        """The top-level nodes, in the order in which they were added."""
        cdef Handles handles = list_nodes(cu.cuGraphGetNodes, self.live(), "cuGraphGetNodes")
        earlier, self.node_references = self.node_references, {}
        nodes = tuple([self.node(handles.items[index]) for index in range(handles.count)])
        for address, reference in (earlier or {}).items():
            if address not in self.node_references and (removed := reference()) is not None:
                (<Resource>removed).forget()
        return nodes

    @property
    def tools_ids(self):
        """A sequence with the ``tools_id`` of each of ``nodes``, without making a GraphNode for any."""
        return node_ids(list_nodes(cu.cuGraphGetNodes, self.live(), "cuGraphGetNodes"))

    @property
    def roots(self):
        """The nodes that depend on no other."""
        cdef Handles handles = list_nodes(cu.cuGraphGetRootNodes, self.live(), "cuGraphGetRootNodes")
        return tuple([self.node(handles.items[index]) for index in range(handles.count)])

    @property
    def edges(self):
        """Every dependency, as an ``Edge``."""
        return tuple([
            Edge(self.node(<void*><uintptr_t>source), self.node(<void*><uintptr_t>target), *data)
            for source, target, *data in self._edge_records()
        ])

    def clone(self):
        """Return an owned copy, which has a new ID and the same local IDs."""
        cdef CUgraph copy
        check(cu.cuGraphClone(&copy, self.live()), "cuGraphClone")
        cdef Graph graph = created(Graph, GRAPH, copy)
        graph.owners = list(self.owners or ())  # they may hold the kernels and memory that the copy uses
        copy_annotations(self, graph)
        return graph

    def tensor(
        self, array, name=None, uid=None, ragged_offset=None,
        *, dtype=None, block_scale=None, block_shape=None,
    ):
        """Declare an array that the graph uses, and return its record, which has a new ``tid``.

        Names may repeat; a `uid` may not. `dtype` names a type that the array's library lacks, such as
        "float8_e4m3fn" for bytes. `ragged_offset` and `block_scale` are earlier results of this method.
        Each scale covers `block_shape` elements, by default 32 along the last dimension, as in MXFP8.
        The array is not kept alive.
        """
        self.live()
        tensors = annotations_of(self).tensors
        return declare(tensors, describe(array), name, uid, ragged_offset, dtype, block_scale, block_shape)

    def to_document(self):
        """Return a ``GraphDocument`` of the graph as it is now."""
        return export(self)

    def to_json(self):
        """Return the graph's document as JSON text."""
        return self.to_document().to_json()

    def instantiate(self, *, auto_free=False):
        """Return an owned GraphExec, which stays valid when this graph is closed.

        With `auto_free`, each launch first frees what the previous one allocated and did not free.
        """
        return instantiate(self, auto_free, not self.capturing and has_priorities(self.live()))

    def close(self):
        """Destroy the graph if it is owned, or let go of it if it is borrowed. A cache's stays open."""
        if self._is_lent:
            return
        if self.capturing:
            raise CaptureError("This graph is still being captured. Close it after the capture block.")
        if self.owned and self.pointer != NULL and self._sources:
            hand_to_executables(self)
        self.release()

    def __enter__(self):
        self.live()
        return self

    def __exit__(self, *exception):
        self.close()

    def _details(self, bint with_ids):
        count = count_nodes(self.address)
        ids = [f"id={self.id}"] if with_ids else []
        names = [repr(name)] if (name := annotations_of(self).name) else []
        return [*names, *ids, f"nodes={count}", "owned" if self.owned and not self._is_lent else "borrowed"]

    def _edge_records(self):
        """Yield each edge by addresses. Node by node, since cuGraphGetEdges takes quadratic time."""
        cdef Handles nodes = list_nodes(cu.cuGraphGetNodes, self.live(), "cuGraphGetNodes"), sources
        cdef size_t index, edge
        cdef CUgraphEdgeData data
        for index in range(nodes.count):
            self.live()
            sources = list_neighbours(
                cu.cuGraphNodeGetDependencies, nodes.items[index], "cuGraphNodeGetDependencies"
            )
            for edge in range(sources.count):
                data = (<CUgraphEdgeData*><char*>sources.edge_data)[edge]
                yield (
                    <uintptr_t>sources.items[edge], <uintptr_t>nodes.items[index],
                    data.from_port, data.to_port, data.type,
                )

    def _change_edges(self, list removed, list added):
        """Remove and add edges, which are given in the form of `_edge_records`."""
        change_edges(cu.cuGraphRemoveDependencies, self.live(), removed, "cuGraphRemoveDependencies")
        change_edges(cu.cuGraphAddDependencies, self.live(), added, "cuGraphAddDependencies")

    def _passing_nodes(self):
        """Yield each node with its address. Unlike ``nodes``, this never holds all the wrappers at once."""
        cdef Handles handles = list_nodes(cu.cuGraphGetNodes, self.live(), "cuGraphGetNodes")
        cdef size_t index
        for index in range(handles.count):
            self.live()
            yield <uintptr_t>handles.items[index], borrowed(GraphNode, NODE, handles.items[index], self)

    def _fingerprint(self):
        """The top-level nodes' addresses, and their IDs if those can be had without loading CUPTI."""
        cdef Handles handles = list_nodes(cu.cuGraphGetNodes, self.live(), "cuGraphGetNodes")
        addresses = handles.storage[:handles.count * sizeof(CUgraphNode)]
        return addresses, node_ids(handles) if ids_are_loaded() else None

    cdef GraphNode node(self, CUgraphNode handle):
        cdef GraphNode node = borrowed(GraphNode, NODE, handle, self)
        if self.node_references is None:
            self.node_references = {}
        self.node_references[node.address] = PyWeakref_NewRef(node, None)
        return node


@cython.final
cdef class GraphNode(Resource):
    """A ``CUgraphNode``. It keeps its Graph alive, and closes with it."""

    @staticmethod
    def from_handle(address, *, owner=None):
        """Wrap a ``CUgraphNode`` or its address, keeping `owner` alive.

        Before CUDA 13.1, ``containing_graph`` works only if `owner` is the node's Graph.
        """
        cdef GraphNode node = from_foreign(GraphNode, NODE, address, owner, False)
        cdef CUgraph graph
        if isinstance(owner, Graph):
            if node not in owner.nodes:
                raise ValueError("The node is not in this graph. Pass the graph that directly holds it.")
        elif node.parent is None and cu.cuGraphNodeGetContainingGraph != NULL:
            check(cu.cuGraphNodeGetContainingGraph(node.pointer, &graph), "cuGraphNodeGetContainingGraph")
            (<Graph>from_foreign(Graph, GRAPH, <uintptr_t>graph, owner, False)).node(node.pointer)
        return node

    @property
    def local_id(self):
        """The node's number within its graph."""
        cdef unsigned int local_id
        self.identifier()
        read_local_id(self.pointer, &local_id)
        return local_id

    @property
    def tools_id(self):
        """The node's process-wide ID. A profiler shows another, made from the executable's ID."""
        return self.identifier()

    @property
    def containing_graph(self):
        """The Graph that directly holds this node."""
        self.live()
        if self.parent is None:
            raise too_old("Finding the graph of a node that was wrapped without it", 13010, load())
        return self.parent

    @property
    def type(self):
        """The ``NodeType``."""
        cdef int code
        check(cu.cuGraphNodeGetType(self.live(), &code), "cuGraphNodeGetType")
        return NODE_TYPES[code] if code in NODE_TYPES else NodeType(code)

    @property
    def params(self):
        """The parameters of a kernel, copy, fill, memory or conditional node; None for other types."""
        return read_params(self.live(), self.type)

    @property
    def child_graphs(self):
        """A child-graph node's graph or a conditional node's bodies, borrowed from this node."""
        return tuple([
            borrowed(Graph, GRAPH, <void*><uintptr_t>address, self)
            for address in nested_graphs(self.live(), self.type)
        ])

    @property
    def predecessors(self):
        """The nodes that this one waits for."""
        return neighbours(self, cu.cuGraphNodeGetDependencies, "cuGraphNodeGetDependencies")

    @property
    def successors(self):
        """The nodes that wait for this one."""
        return neighbours(self, cu.cuGraphNodeGetDependentNodes, "cuGraphNodeGetDependentNodes")

    @property
    def device_node_update_supported(self):
        """Whether this kernel node's function allows updates from the device. Needs CUDA 13.3."""
        if self.type is not NodeType.KERNEL:
            raise TypeError(f"Only kernel nodes have this attribute, and this is a {self.type.name} node.")
        return supports_device_update(kernel_function(self.pointer))

    def _details(self, bint with_ids):
        ids = [f"local_id={self.local_id}", f"tools_id={self.tools_id}"] if with_ids else []
        name = [short_kernel_name(self.params.name)] if self.type is NodeType.KERNEL else []
        return [*ids, self.type.name.lower(), *name]

    def _attribute(self, int number):
        """The bytes of a kernel's launch attribute, or None if the driver does not have it for nodes."""
        cdef abi.CUkernelNodeAttrValue value
        memset(&value, 0, sizeof(value))
        status = cu.cuGraphKernelNodeGetAttribute(self.live(), number, &value)
        if status in (abi.CUDA_ERROR_INVALID_VALUE, abi.CUDA_ERROR_NOT_SUPPORTED):
            return None
        check(status, "cuGraphKernelNodeGetAttribute")
        return (<char*>&value)[:sizeof(value)]

    def _set_attribute(self, int number, bytes data not None):
        cdef abi.CUkernelNodeAttrValue value
        memset(&value, 0, sizeof(value))
        memcpy(&value, <char*>data, min(<size_t>len(data), sizeof(value)))
        check(cu.cuGraphKernelNodeSetAttribute(self.live(), number, &value), "cuGraphKernelNodeSetAttribute")


cdef int hand_to_executables(Graph graph) except -1:
    """Move a closing graph to a hidden wrapper, because its executables need it to describe themselves."""
    cdef void* pointer = graph.pointer
    owners, graph.owned = graph.owners, False
    graph.release()
    cdef Graph heir = created(Graph, GRAPH, pointer)
    heir.owners, heir._annotations = owners, graph._annotations
    heir._sources, heir._probes = graph._sources, graph._probes
    for source in heir._sources:
        source.graph = heir
    return 0


cdef tuple neighbours(GraphNode node, ListNeighbours function, const char* call):
    cdef Handles handles = list_neighbours(function, node.live(), call)
    if node.parent is None:
        return tuple([from_foreign(GraphNode, NODE, <uintptr_t>handles.items[i], node, False)
                      for i in range(handles.count)])
    return tuple([(<Graph>node.parent).node(handles.items[index]) for index in range(handles.count)])


def open_capture(uintptr_t address):
    """Wrap the graph of a capture that has just begun. The driver owns it until the capture ends."""
    cdef Graph graph = created(Graph, GRAPH, <void*>address)
    graph.owned, graph.capturing = False, True
    return graph


def finish_capture(Graph graph, bint succeeded):
    graph.owned, graph.capturing = succeeded, False
    if not succeeded:
        graph.forget()


def count_nodes(uintptr_t graph):
    cdef size_t count = 0
    check(cu.cuGraphGetNodes(<CUgraph>graph, NULL, &count), "cuGraphGetNodes")
    return count


def id_at(uintptr_t graph):
    cdef uint64_t graph_id
    read_id(GRAPH, <CUgraph>graph, &graph_id)
    return graph_id
