from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

from cuda_graphkit._attribute cimport Property, read_property
from cuda_graphkit._driver.api cimport CUstream


cdef extern from "_weak.h":
    PyObject* gk_referent(PyObject*)


cpdef enum:
    PER_THREAD_STREAM = 2


# Programs mostly stay with one stream. Some keep their handle until they close, which is quicker to ask.
cdef struct RecentStream:
    PyObject* reference
    Property* is_closed
    CUstream handle


cdef RecentStream recent

cdef int ask_stream(object stream, CUstream* result) except -1
cpdef bint is_being_captured(uintptr_t stream) except -1


cdef inline int read_stream(object stream, CUstream* result) except -1:
    if recent.reference != NULL and gk_referent(recent.reference) == <PyObject*>stream:
        result[0] = recent.handle
        if stream is not None and read_property(recent.is_closed, stream) is False:
            return 0
    return ask_stream(stream, result)
