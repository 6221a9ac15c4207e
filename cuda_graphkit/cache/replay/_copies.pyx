"""The copies into a graph's memory, or out of it."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint64_t

from cuda_graphkit._driver.api cimport CUfunction, CUresult, CUstream, check, copy_on_stream, cu

cdef enum:
    BATCH = 32  # what the kernel of copy_kernel.py takes
    THREADS = 256
    BYTES_PER_BLOCK = 8192
    LARGEST_BATCHED = 1 << 22


@cython.final
cdef class Copies:
    """Up to `capacity` copies that do not depend on each other."""

    def __cinit__(self, Py_ssize_t capacity):
        self.items = <Copy*>PyMem_Malloc(capacity * sizeof(Copy))
        if self.items == NULL:
            raise MemoryError

    def __dealloc__(self):
        PyMem_Free(self.items)

    cdef void add(self, uint64_t destination, uint64_t source, uint64_t size) noexcept:
        self.items[self.count] = Copy(destination, source, size)
        self.count += 1

    cdef bint reads(self, uint64_t address, uint64_t size) noexcept:
        cdef Copy copy
        for copy in self.items[:self.count]:
            if address < copy.source + copy.size and copy.source < address + size:
                return True
        return False

    cdef int enqueue(self, uint64_t stream, uint64_t kernel) except -1:
        cdef Copy copy
        cdef Copy batch[BATCH]
        cdef unsigned int batched = 0
        for copy in self.items[:self.count]:
            if kernel == 0 or self.count == 1 or copy.size > LARGEST_BATCHED:
                copy_on_stream(copy.destination, copy.source, copy.size, stream)
                continue
            batch[batched] = copy
            batched += 1
            if batched == BATCH:
                launch(batch, batched, stream, kernel)
                batched = 0
        return launch(batch, batched, stream, kernel) if batched else 0


cdef int launch(Copy* batch, unsigned int count, uint64_t stream, uint64_t kernel) except -1:
    cdef CUresult status
    cdef unsigned int index, blocks = 1
    cdef void* argument = batch
    for index in range(count):
        blocks = max(blocks, 1 + batch[index].size // BYTES_PER_BLOCK)
    with nogil:
        status = cu.cuLaunchKernel(
            <CUfunction>kernel, blocks, count, 1, THREADS, 1, 1, 0, <CUstream>stream, &argument, NULL
        )
    return check(status, "cuLaunchKernel")
