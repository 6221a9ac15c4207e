cimport cython
from libc.stdint cimport uint16_t, uint32_t, uint64_t


# One copy, as copy_kernel.py reads it: `size` bytes in rows of `width`, which lie `pitch` apart.
cdef struct Copy:
    uint64_t array, inside  # the caller's memory, and the graph's
    uint64_t shadow         # see InputCopies. It is 0 for a result, which is only copied out
    uint32_t size, width, pitch
    uint16_t unit_in, unit_out  # the bytes that a thread moves at once, in each direction


# One program's copy kernels and copy nodes. If the nodes are 0, the kernels are launched beside the graph,
# and if the kernels are 0, the driver makes each copy.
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
