cimport cython
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport uint64_t

from cuda_graphkit.cache.state._call cimport Arguments


@cython.final
cdef class StreamLock:
    cdef readonly uint64_t stream
    cdef public object side_stream
    cdef PyThread_type_lock turn
    cdef long holder
    cdef int depth, waiters
    cdef bint turn_is_offered
    cdef object __weakref__

    cdef void enter(self) noexcept
    cdef void leave(self) noexcept


cdef object run_eagerly(object function, Arguments* arguments)
