# cython: cdivision=True
"""The copies into a graph's memory, or out of it."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport uint16_t, uint64_t
from libc.string cimport memset

from cuda_graphkit._driver.api cimport (
    CUDA_KERNEL_NODE_PARAMS,
    CUfunction,
    CUgraphNode,
    CUresult,
    CUstream,
    check,
    copy_on_stream,
    cu,
)

cdef enum:
    BATCH = 32  # what the kernel of copy_kernel.py takes
    THREADS = 256
    BYTES_PER_BLOCK = 4096
    MOST_BLOCKS = 2048
    LARGEST_BATCHED = 1 << 22

cdef Copy NOTHING = Copy(0, 0, 0, 0, 0, 0, PLAIN, 0)


@cython.final
cdef class Copies:
    """Copies that do not depend on each other."""

    def __dealloc__(self):
        PyMem_Free(self.items)

    cdef int add(self, Copy copy) except -1:
        """Its unit is lowered to what its addresses and sizes allow."""
        cdef Copy* larger
        if self.count == self.capacity:
            larger = <Copy*>PyMem_Realloc(self.items, (2 * self.count + 8) * sizeof(Copy))
            if larger == NULL:
                raise MemoryError
            self.items, self.capacity = larger, 2 * self.count + 8
        cdef uint64_t bits = copy.destination | copy.source | copy.shadow
        bits |= copy.width | copy.pitch | copy.unit
        copy.unit = 16 if bits % 16 == 0 else 4 if bits % 4 == 0 else 1
        self.items[self.count] = copy
        self.count += 1
        return 0

    cdef int add_flat(
        self, uint64_t destination, uint64_t source, uint64_t shadow, uint64_t size, Way way, uint16_t unit
    ) except -1:
        cdef uint64_t done = 0, part
        while done < size:
            part = min(size - done, <uint64_t>LARGEST_COPY)
            self.add(Copy(destination + done, source + done, shadow + done, part, part, 0, way, unit))
            done += part
        return 0

    cdef int hand_to_node(self, void* executable, uint64_t node, uint64_t kernel) except -1:
        """Have a node of the next launch make as many as it can, which costs far less than a launch."""
        cdef Copy batch[BATCH]
        cdef CUDA_KERNEL_NODE_PARAMS params
        cdef void* argument = batch
        cdef unsigned int count = take_batch(self, batch)
        if count == 0:
            batch[0], count = NOTHING, 1
        memset(&params, 0, sizeof(params))
        params.func, params.kernelParams = <CUfunction>kernel, &argument
        params.gridDimX, params.gridDimY, params.gridDimZ = blocks_for(batch, count), count, 1
        params.blockDimX, params.blockDimY, params.blockDimZ = THREADS, 1, 1
        status = cu.cuGraphExecKernelNodeSetParams(executable, <CUgraphNode>node, &params)
        return check(status, "cuGraphExecKernelNodeSetParams")

    cdef int enqueue(self, uint64_t stream, uint64_t kernel) except -1:
        cdef Copy copy
        cdef Copy batch[BATCH]
        cdef unsigned int count
        while kernel and self.count and (count := take_batch(self, batch)):
            launch(batch, count, stream, kernel)
        for copy in self.items[:self.count]:
            span = (copy.size // copy.width - 1) * copy.pitch + copy.width
            copy_on_stream(copy.destination, copy.source, span, stream)
        return 0


def add_idle_node(uint64_t stream, uint64_t kernel):
    """To the capture on `stream`. It copies nothing until it is handed something."""
    cdef Copy batch[BATCH]
    memset(batch, 0, sizeof(batch))
    launch(batch, 1, stream, kernel)


cdef unsigned int take_batch(Copies self, Copy* batch) noexcept:
    """Large plain copies are left for the driver."""
    cdef Py_ssize_t index = self.count
    cdef unsigned int count = 0
    while index and count < BATCH:
        index -= 1
        if self.items[index].way != PLAIN or self.items[index].size <= LARGEST_BATCHED:
            self.count -= 1
            batch[count], self.items[index] = self.items[index], self.items[self.count]
            count += 1
    return count


cdef unsigned int blocks_for(Copy* batch, unsigned int count) noexcept:
    cdef unsigned int index, blocks = 1
    for index in range(count):
        blocks = max(blocks, min(1 + batch[index].size // BYTES_PER_BLOCK, <unsigned int>MOST_BLOCKS))
    return blocks


cdef int launch(Copy* batch, unsigned int count, uint64_t stream, uint64_t kernel) except -1:
    cdef CUresult status
    cdef unsigned int blocks = blocks_for(batch, count)
    cdef void* argument = batch
    with nogil:
        status = cu.cuLaunchKernel(
            <CUfunction>kernel, blocks, count, 1, THREADS, 1, 1, 0, <CUstream>stream, &argument, NULL
        )
    return check(status, "cuLaunchKernel")
