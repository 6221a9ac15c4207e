cimport cython
from libc.stdint cimport uint16_t, uint32_t, uint64_t


cdef enum Way:
    PLAIN
    INWARD  # to the shadow as well
    BACK    # only the units that differ from the shadow


# As the kernel of copy_kernel.py reads it: `size` bytes in rows of `width`, which lie `pitch` apart.
cdef struct Copy:
    uint64_t destination, source, shadow
    uint32_t size, width, pitch
    uint16_t way, unit


cdef enum:
    LARGEST_COPY = 1 << 30


@cython.final
cdef class Copies:
    cdef Copy* items
    cdef Py_ssize_t count, capacity

    cdef int add(self, Copy copy) except -1
    cdef int add_flat(
        self, uint64_t destination, uint64_t source, uint64_t shadow, uint64_t size, Way way, uint16_t unit
    ) except -1
    cdef int hand_to_node(self, void* executable, uint64_t node, uint64_t kernel) except -1
    cdef int enqueue(self, uint64_t stream, uint64_t kernel) except -1
