"""GraphExec."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memset

from cuda_graphkit._driver cimport api as abi
from cuda_graphkit._driver.api cimport CUgraph, CUgraphExec, CUresult, CUstream, check, cu
from cuda_graphkit.graph._ids cimport EXECUTABLE, GRAPH, NODE
from cuda_graphkit.graph._resource cimport Resource, created, from_foreign
from cuda_graphkit.graph._stream cimport read_stream

from cuda_graphkit._tools_id import join_tools_id, split_tools_id
from cuda_graphkit.errors import CaptureError, UpdateError
from cuda_graphkit.graph._numbering import Source, node_numbers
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

# Each is told `started(executable)` when one takes on a graph, and `ending(executable)` before it drops it.
observers = []
# The latest one's `launching(executable, stream)` is entered around each launch.
recorders = []


def launch_recorders():
    return recorders


@cython.final
cdef class GraphExec(Resource):
    """A ``CUgraphExec``. There is one live GraphExec per executable."""

    @staticmethod
    def from_handle(address, *, owner=None, take_ownership=False, Resource graph=None):
        """Wrap a ``CUgraphExec`` or its address, under the ownership rule of ``Graph.from_handle``.

        `graph` is the Graph that it was instantiated from, which profiles and repros need.
        """
        cdef GraphExec executable = from_foreign(GraphExec, EXECUTABLE, address, owner, take_ownership)
        if graph is not None and executable._source is None:
            complete(graph)
            runs(executable, graph, Source(graph))
        return executable

    @property
    def id(self):
        """The driver's ID of this executable. An update keeps it."""
        return self.identifier()

    def launch(self, stream):
        """Enqueue the graph on `stream`."""
        if is_recording():
            launch_recorded(self, stream)
        else:
            enqueue(self, cu.cuGraphLaunch, stream, "cuGraphLaunch")
        self._launches += 1

    def tools_id_of(self, Resource node not None):
        """The ID that a profiler shows for `node`, which is in the graph that this runs now, at any depth."""
        if node.kind != NODE:
            raise TypeError(f"Expected a GraphNode, not a {type(node).__name__}.")
        node.live()
        number = node_numbers(self).get(node.tools_id)
        if number is None:
            raise ValueError(
                "This executable does not run the node, or its number cannot be worked out. Pass a node that "
                "its graph had when it was instantiated or last updated; nested ones may need CUDA 13.2."
            )
        return join_tools_id(self.id, number)

    def node_of(self, tools_id):
        """The node behind an ID that a profiler shows. The reverse of ``tools_id_of``."""
        owner, wanted = split_tools_id(tools_id)
        numbers = node_numbers(self)
        # Listed afresh, since a node that was remembered could have been removed behind our back.
        for node in self._source.nodes() if owner == self.id else ():
            if numbers.get(node.tools_id) == wanted:
                return node
        raise ValueError(f"{tools_id:#x} names no known node of executable {self.id}.")

    def upload(self, stream):
        """Move the graph to the device without running it, so that the first launch is quick."""
        enqueue(self, cu.cuGraphUpload, stream, "cuGraphUpload")

    def update(self, Resource graph not None):
        """Take over the parameters of `graph` for later launches, or raise UpdateError."""
        cdef abi.CUgraphExecUpdateResultInfo refusal
        memset(&refusal, 0, sizeof(refusal))
        cdef CUgraph replacement = complete(graph)
        source = Source(graph)
        self.live()
        for observer in observers:
            observer.ending(self)
        cdef CUresult status = cu.cuGraphExecUpdate(self.live(), replacement, &refusal)
        if status == abi.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
            raise update_error(graph, &refusal)
        check(status, "cuGraphExecUpdate")
        if self._source is None:  # a foreign executable, whose first node numbers nobody knows
            self._first_source = False
        runs(self, graph, source)

    def close(self):
        """Destroy the executable if it is owned, or let go of it. Launches in flight finish."""
        for observer in observers:
            observer.ending(self)
        self.release()
        self._first_source = self._source = self._graph_owners = None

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


cdef CUgraph complete(Resource graph) except NULL:
    if graph.kind != GRAPH:
        raise TypeError(f"Expected a Graph, not a {type(graph).__name__}.")
    if graph.capturing:
        raise CaptureError("This graph is still being captured. Use it after the capture block.")
    return graph.live()


cdef int runs(GraphExec executable, Resource graph, object source) except -1:
    source.adopt(executable)
    executable._source = source
    if executable._first_source is None:
        executable._first_source = source
    # The graph's owners may hold the modules and memory that the executable now uses.
    executable._graph_owners = graph.owners
    for observer in observers:
        observer.started(executable)
    return 0


cdef int launch_recorded(GraphExec executable, object stream) except -1:
    cdef CUstream handle
    read_stream(stream, &handle)
    executable.live()
    with recorders[len(recorders) - 1].launching(executable, <uintptr_t>handle):
        return enqueue(executable, cu.cuGraphLaunch, stream, "cuGraphLaunch")


def instantiate(Resource graph, bint auto_free, bint has_priorities):
    cdef CUgraph definition = complete(graph)
    source = Source(graph)
    cdef CUgraphExec handle
    cdef CUresult status
    cdef unsigned long long flags = abi.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH if auto_free else 0
    if has_priorities:  # otherwise the launching stream's is the better one
        flags |= abi.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
    graph.calls_in_progress += 1
    with nogil:
        status = cu.cuGraphInstantiateWithFlags(&handle, definition, flags)
    graph.calls_in_progress -= 1
    check(status, "cuGraphInstantiate")
    cdef GraphExec executable = created(GraphExec, EXECUTABLE, handle)
    runs(executable, graph, source)
    return executable


cdef object update_error(Resource graph, abi.CUgraphExecUpdateResultInfo* refusal):
    reason = REFUSALS.get(refusal.result, f"the driver gave reason {refusal.result}")
    node, place = locate(graph, refusal.errorNode)
    where = f" at {place}" if node is not None else ""
    return UpdateError(
        f"The executable cannot be updated: {reason}{where}. Instantiate the new graph instead.", reason, node
    )


cdef tuple locate(Resource graph, void* handle):
    cdef Resource node
    for index, node in enumerate(graph.nodes if handle != NULL else ()):
        if node.pointer == handle:
            name = node.params.name if node.type is NodeType.KERNEL else node.type.name.lower()
            return node, f"node {index} ({name})"
        if node.type is NodeType.GRAPH:
            inner, place = locate(node.child_graphs[0], handle)
            if inner is not None:
                return inner, f"{place} inside node {index}"
    return None, ""
