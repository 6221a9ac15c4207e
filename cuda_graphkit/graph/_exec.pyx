"""GraphExec: launching, updating and identifying an instantiated graph."""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memset

from cuda_graphkit._driver cimport api as abi
from cuda_graphkit._driver.api cimport CUgraph, CUgraphExec, CUresult, CUstream, check, cu
from cuda_graphkit.graph._ids cimport EXECUTABLE, GRAPH, NODE, HandleKind
from cuda_graphkit.graph._resource cimport Resource, created, from_foreign
from cuda_graphkit.graph._stream cimport read_stream

from cuda_graphkit._tools_id import join_tools_id, split_tools_id
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph import _updates
from cuda_graphkit.graph._export import export_executable
from cuda_graphkit.graph._numbering import Source, node_numbers

ctypedef CUresult (*Enqueue)(CUgraphExec, CUstream) noexcept nogil

# Profiles. They get `started(executable)` after it takes on a graph, and `changing(executable)` before it
# is updated or closed.
observers = []
# Repros. The latest one's `launching(executable, stream)` is entered around each launch.
recorders = []
cdef object wrap


def accept_foreign_objects(wrapper):
    """Set the function that wraps other libraries' graphs and nodes. Its module imports this one."""
    global wrap
    wrap = wrapper


def launch_recorders():
    return recorders


@cython.final
cdef class GraphExec(Resource):
    """A ``CUgraphExec``. There is one live GraphExec per executable."""

    @staticmethod
    def from_handle(address, *, owner=None, take_ownership=False, graph=None):
        """Wrap a ``CUgraphExec`` or its address, under the ownership rule of ``Graph.from_handle``.

        `graph` is the Graph that it was instantiated from, which profiles and repros need.
        """
        cdef GraphExec executable = from_foreign(GraphExec, EXECUTABLE, address, owner, take_ownership)
        if graph is not None and executable._source is None:
            graph = finished_graph(graph)
            runs(executable, graph, Source(graph, executable))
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

    def tools_id_of(self, node):
        """The ID that a profiler shows for `node`, which is in the graph that this runs now, at any depth."""
        number = node_numbers(self).get(wrapped(node, NODE).tools_id)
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
        # Listed afresh, since a node that was remembered could have been removed through its handle.
        for node in self._source.nodes() if owner == self.id else ():
            if numbers.get(node.tools_id) == wanted:
                return node
        raise ValueError(f"{tools_id:#x} names no known node of executable {self.id}.")

    def upload(self, stream):
        """Move the graph to the device without running it, so that the first launch is quick."""
        enqueue(self, cu.cuGraphUpload, stream, "cuGraphUpload")

    def update(self, graph):
        """Take over the parameters of `graph`, which is anything that ``wrap`` takes, for later launches.

        Disabled nodes stay disabled. Raises UpdateError if the driver refuses.
        """
        cdef abi.CUgraphExecUpdateResultInfo refusal
        memset(&refusal, 0, sizeof(refusal))
        cdef Resource new = finished_graph(graph)
        if self._is_lent:
            raise _updates.UpdateError("This executable belongs to a cache. Instantiate the graph instead.")
        source = Source(new, self)
        about_to_change(self)
        cdef CUresult status = cu.cuGraphExecUpdate(self.live(), new.live(), &refusal)
        if status == abi.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE:
            raise _updates.graph_refusal(new, refusal.result, <uintptr_t>refusal.errorNode)
        check(status, "cuGraphExecUpdate")
        if self._source is None:  # a foreign executable, whose first node numbers nobody knows
            self._first_source = False
        runs(self, new, source)

    def update_node(self, node, /, **params):
        """Change fields of a kernel, copy or fill node's ``params`` for later launches of this executable.

        Other fields keep their last values, and the graph and ``node.params`` stay as they are. `arguments`
        holds bytes, or NumPy or ctypes scalars: all of them, or some in a dict by position. The memory that
        they point to is not kept alive. Raises UpdateError if the driver refuses.
        """
        about_to_change(self)
        _updates.update_node(self, wrapped(node, NODE), params)

    def set_enabled(self, node, enabled):
        """Switch a kernel, copy or fill node on or off for later launches. When off, it is an empty node."""
        about_to_change(self)
        if observers:  # CUPTI can lose the times of a node that is disabled while an earlier launch runs.
            _updates.wait_for_launches(self)
        _updates.set_enabled(self, wrapped(node, NODE), enabled)

    def to_document(self):
        """Return a ``GraphDocument`` of its graph, with updated parameters, and disabled nodes as empty ones.

        Changes that were made through another library do not show.
        """
        return export_executable(self)

    def close(self):
        """Destroy the executable if it is owned, or let go of it. A cache's stays open.

        Launches in flight finish.
        """
        if self._is_lent:
            return
        about_to_change(self)
        self.release()
        self._first_source = self._source = self._graph_owners = None

    def __enter__(self):
        self.live()
        return self

    def __exit__(self, *exception):
        self.close()

    def _details(self, bint with_ids):
        ids = [f"id={self.id}"] if with_ids else []
        if with_ids and self._source is not None and not self._source.graph.closed:
            ids.append(f"graph={self._source.graph.id}")
        return [*ids, "owned" if self.owned and not self._is_lent else "borrowed"]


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


cdef Resource wrapped(object value, HandleKind kind):
    cdef Resource resource = wrap(value)
    if resource.kind != kind:
        wanted = "GraphNode" if kind == NODE else "graph's definition"
        raise TypeError(f"Expected a {wanted}, not a {type(resource).__name__}.")
    resource.live()
    return resource


cdef Resource finished_graph(object value):
    cdef Resource graph = wrapped(value, GRAPH)
    if graph.capturing:
        raise CaptureError("This graph is still being captured. Use it after the capture block.")
    return graph


cdef int about_to_change(GraphExec executable) except -1:
    for observer in observers:
        observer.changing(executable)
    return 0


cdef int runs(GraphExec executable, Resource graph, object source) except -1:
    graph._sources.add(source)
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
    cdef CUgraph definition = finished_graph(graph).live()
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
    runs(executable, graph, Source(graph, executable))
    return executable
