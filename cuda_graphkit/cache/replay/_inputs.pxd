cimport cython
from libc.stdint cimport uint64_t

from cuda_graphkit.cache.replay._copies cimport Copies


cdef struct Span:
    uint64_t first, end


@cython.final
cdef class InputCopies:
    cdef tuple groups
    cdef Span* fixed
    cdef Py_ssize_t fixed_count

    cdef bint plan(self, tuple operands, Copies copies) except -1
