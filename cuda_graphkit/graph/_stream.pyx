"""Turns any library's stream into a driver handle."""

from cpython.long cimport PyLong_AsUnsignedLong, PyLong_CheckExact
from cpython.object cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uintptr_t

from cuda_graphkit._attribute cimport Property, property_of
from cuda_graphkit._driver.api cimport CU_STREAM_CAPTURE_STATUS_ACTIVE, CUgraph, CUstream, cu, load
from cuda_graphkit.graph._resource cimport LOWEST_ADDRESS

from cuda_graphkit import interop

cdef enum:
    LEGACY_STREAM = 1

# Programs stay with one stream type, so one remembered reader saves nearly every look-up.
cdef object known_type = None
cdef object known_reader = None
cdef Property* known_closed_flag = NULL
cdef object recent_reference = None


cdef int ask_stream(object stream, CUstream* result) except -1:
    global known_type, known_reader, known_closed_flag, recent, recent_reference
    original = stream
    if not PyLong_CheckExact(stream):
        if type(stream) is not known_type:
            reader = interop.stream_reader(type(stream))
            if reader is None:
                raise TypeError(
                    f"Expected a stream, not {type(stream).__name__}. Pass an object with __cuda_stream__, "
                    "a cuda.bindings handle, a CuPy or PyTorch stream, or a handle as an int."
                )
            flag = property_of(type(stream), interop.closed_flag(type(stream)))
            known_type, known_reader, known_closed_flag = type(stream), reader, flag
        stream = known_reader(stream)
        if type(stream) is tuple:
            stream = protocol_handle(<tuple>stream)

    cdef uintptr_t handle
    try:
        handle = PyLong_AsUnsignedLong(stream)
    except OverflowError:
        raise not_a_handle(stream) from None
    if PER_THREAD_STREAM < handle < LOWEST_ADDRESS:
        raise not_a_handle(stream)
    result[0] = NULL if handle == LEGACY_STREAM else <CUstream>handle
    if known_closed_flag != NULL and type(original) is known_type:
        flag = known_closed_flag
        recent_reference = PyWeakref_NewRef(original, None)
        recent = RecentStream(<PyObject*>recent_reference, flag, result[0])
    return 0


cdef object protocol_handle(tuple reply):
    if len(reply) != 2 or reply[0] != 0:
        raise TypeError(f"__cuda_stream__ must give (0, handle), not {reply!r}.")
    return int(reply[1])


cdef object not_a_handle(value):
    return ValueError(f"{value} is not a stream handle. Pass the stream itself, or 0 for the default stream.")


def stream_handle(stream):
    cdef CUstream handle
    read_stream(stream, &handle)
    return <uintptr_t>handle


cpdef bint is_being_captured(uintptr_t stream) except -1:
    cdef int status = 0
    load()
    cu.cuStreamIsCapturing(<CUstream>stream, &status)
    return status != 0


def capturing_graph(uintptr_t stream):
    """The address of the graph that `stream` is being captured into; 0 if none, or after invalidation."""
    cdef int status = 0
    cdef CUgraph graph = NULL
    load()
    cu.cuStreamGetCaptureInfo(<CUstream>stream, &status, NULL, &graph, NULL, NULL, NULL)
    return <uintptr_t>graph if status == CU_STREAM_CAPTURE_STATUS_ACTIVE else 0
