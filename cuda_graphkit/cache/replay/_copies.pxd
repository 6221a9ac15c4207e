cimport cython
from libc.stdint cimport uint16_t, uint32_t, uint64_t


# As the kernels of copy_kernel.py read it: `size` bytes in rows of `width`, which lie `pitch` apart.
cdef struct Copy:
    uint64_t array, inside  # the caller's memory, and the graph's
    uint64_t shadow         # 0 for a result, which only goes out
    uint32_t size, width, pitch
    uint16_t unit_in, unit_out


# One program's means of copying. Without kernels the driver copies, and without nodes they are launched.
cdef struct Copier:
    uint64_t few_kernel, many_kernel
    uint64_t first_node, last_node, table
    unsigned int last_rows, last_blocks  # the grid that the last node has now


@cython.final
cdef class Copies:
    cdef Copy* items
    cdef Py_ssize_t count, capacity

    cdef int add(self, Copy copy) except -1
    cdef int add_flat(
        self, uint64_t array, uint64_t inside, uint64_t shadow, uint64_t size, uint16_t unit
    ) except -1
    cdef int hand_to_nodes(self, Copier* copier, void* executable) except -1
    cdef int enqueue(self, Copier* copier, uint64_t stream, bint is_after) except -1
