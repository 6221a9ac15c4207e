from cpython.object cimport PyObject
from cpython.weakref cimport PyWeakref_GET_OBJECT

from cuda_graphkit._attribute cimport read_through
from cuda_graphkit._driver.api cimport CUstream


# Programs mostly stay with one stream. Some keep their handle until they close, which is quicker to ask.
cdef object recent, recent_is_closed
cdef CUstream recent_handle

cdef int ask_stream(object stream, CUstream* result) except -1


cdef inline int read_stream(object stream, CUstream* result) except -1:
    if recent is not None and PyWeakref_GET_OBJECT(recent) == <PyObject*>stream and stream is not None:
        result[0] = recent_handle
        if read_through(recent_is_closed, stream) is False:
            return 0
    return ask_stream(stream, result)
