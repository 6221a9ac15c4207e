"""GraphExec."""

cimport cython
from libc.string cimport memset

from cuda_graphkit._driver cimport api as abi
from cuda_graphkit._driver.api cimport CUgraph, CUgraphExec, CUresult, CUstream, check, cu
from cuda_graphkit.graph._graph cimport Graph, GraphNode
from cuda_graphkit.graph._ids cimport EXECUTABLE
from cuda_graphkit.graph._resource cimport Resource, created, from_foreign
from cuda_graphkit.graph._stream cimport read_stream

from cuda_graphkit.errors import CaptureError, UpdateError
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph.params import NodeType

ctypedef CUresult (*Enqueue)(CUgraphExec, CUstream) noexcept nogil

cdef dict REFUSALS = {
    2: "the topology changed",
    3: "a node's type changed",
    4: "a kernel's function changed",
    5: "a parameter changed that cannot be updated",
    6: "a node's type or configuration does not allow updates",
    7: "a kernel's function changed in an unsupported way",
    8: "a launch attribute changed that cannot be updated",
}


@cython.final
cdef class GraphExec(Resource):
    """A ``CUgraphExec``. There is one live GraphExec per executable."""

    @staticmethod
    def from_handle(address, *, owner=None, take_ownership=False):
        """Wrap a ``CUgraphExec`` or its address, under the ownership rule of ``Graph.from_handle``."""
        return from_foreign(GraphExec, EXECUTABLE, address, owner, take_ownership)

    @property
    def id(self):
        """The driver's ID of this executable. An update keeps it."""
        return self.identifier()

    def launch(self, stream):
        """Enqueue the graph on `stream`."""
        enqueue(self, cu.cuGraphLaunch, stream, "cuGraphLaunch")

    def upload(self, stream):
        """Move the graph to the device without running it, so that the first launch is quick."""
        enqueue(self, cu.cuGraphUpload, stream, "cuGraphUpload")

    def update(self, Graph graph not None):
        """Take over the parameters of `graph` for later launches, or raise UpdateError."""
        cdef abi.CUgraphExecUpdateResultInfo refusal
        memset(&refusal, 0, sizeof(refusal))
        cdef CUresult status = cu.cuGraphExecUpdate(self.live(), complete(graph), &refusal)
        if status == abi.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
            raise update_error(graph, &refusal)
        check(status, "cuGraphExecUpdate")
        runs(self, graph)

    def close(self):
        """Destroy the executable if it is owned, or let go of it. Launches in flight finish."""
        self.release()
        self._graph = self._graph_owners = None

    def __enter__(self):
        self.live()
        return self

    def __exit__(self, *exception):
        self.close()


cdef inline int enqueue(GraphExec executable, Enqueue function, object stream, const char* call) except -1:
    cdef CUstream handle
    cdef CUresult status
    read_stream(stream, &handle)
    cdef void* pointer = executable.pointer
    if pointer == NULL or not executable.owned:
        pointer = executable.live()
    executable.calls_in_progress += 1
    # A full queue blocks here, and a host callback ahead in it may need the GIL.
    with nogil:
        status = function(pointer, handle)
    executable.calls_in_progress -= 1
    return check(status, call)


cdef CUgraph complete(Graph graph) except NULL:
    if graph.capturing:
        raise CaptureError("This graph is still being captured. Use it after the capture block.")
    return graph.live()


cdef int runs(GraphExec executable, Graph graph) except -1:
    # The graph's owners may hold the modules and memory that the executable now uses.
    executable._graph = graph
    annotations_of(graph).executables.add(executable)
    executable._graph_owners = graph.owners
    return 0


def instantiate(Graph graph, bint auto_free):
    cdef CUgraph source = complete(graph)
    cdef CUgraphExec handle
    cdef CUresult status
    cdef unsigned long long flags = abi.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH if auto_free else 0
    graph.calls_in_progress += 1
    with nogil:
        status = cu.cuGraphInstantiateWithFlags(&handle, source, flags)
    graph.calls_in_progress -= 1
    check(status, "cuGraphInstantiate")
    cdef GraphExec executable = created(GraphExec, EXECUTABLE, handle)
    runs(executable, graph)
    return executable


cdef object update_error(Graph graph, abi.CUgraphExecUpdateResultInfo* refusal):
    reason = REFUSALS.get(refusal.result, f"the driver gave reason {refusal.result}")
    node, place = locate(graph, refusal.errorNode)
    where = f" at {place}" if node is not None else ""
    return UpdateError(
        f"The executable cannot be updated: {reason}{where}. Instantiate the new graph instead.", reason, node
    )


cdef tuple locate(Graph graph, void* handle):
    cdef GraphNode node
    for index, node in enumerate(graph.nodes if handle != NULL else ()):
        if node.pointer == handle:
            name = node.params.name if node.type is NodeType.KERNEL else node.type.name.lower()
            return node, f"node {index} ({name})"
        if node.type is NodeType.GRAPH:
            inner, place = locate(node.child_graphs[0], handle)
            if inner is not None:
                return inner, f"{place} inside node {index}"
    return None, ""
