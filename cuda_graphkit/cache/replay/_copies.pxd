cimport cython
from libc.stdint cimport uint64_t


cdef struct Copy:
    uint64_t destination, source, size


@cython.final
cdef class Copies:
    cdef Copy* items
    cdef Py_ssize_t count

    cdef void add(self, uint64_t destination, uint64_t source, uint64_t size) noexcept
    cdef bint reads(self, uint64_t address, uint64_t size) noexcept
    cdef int enqueue(self, uint64_t stream, uint64_t kernel) except -1
