# cython: cdivision=True
"""Copies inputs into a graph's memory before a launch, and results and changed inputs out of it afterwards.

A copy by the driver costs twice as much host time as the launch, so copies are batched into the kernels of
copy_kernel.py. Up to FEW are made by the graph's own first and last node, whose parameters are patched.
"""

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
    FEW = 8  # the copies that each of the two kernels takes
    MANY = 96
    THREADS = 256
    BYTES_PER_BLOCK = 4096
    MOST_BLOCKS = 2048  # for one copy
    CHEAP_BLOCKS = 8192  # in a launch, even if they find nothing to do
    LARGEST_BATCHED_RESULT = 1 << 22
    LARGEST_AMONG_MANY = 1 << 24  # these run side by side, where the driver's copies would take turns
    LARGEST_COPY = 1 << 30


# The kernels' one parameter.
cdef struct Batch:
    uint64_t table, is_after
    Copy copies[MANY]


cdef inline uint16_t widest_unit(uint64_t bits) noexcept:
    return 16 if bits % 16 == 0 else 4 if bits % 4 == 0 else 1


cdef inline bint suits_a_kernel(Copy* copy, bint is_among_many=False) noexcept:
    """Only a kernel can compare an input with its shadow, but the driver is faster on large results."""
    cdef uint64_t largest = LARGEST_AMONG_MANY if is_among_many else LARGEST_BATCHED_RESULT
    return copy.shadow != 0 or copy.size <= largest


@cython.final
cdef class Copies:
    """The copies that go with one launch. They are independent, so their order does not matter."""

    def __dealloc__(self):
        PyMem_Free(self.items)

    cdef int add(self, Copy copy) except -1:
        """Add a copy, in the widest units that its addresses and sizes allow."""
        cdef Copy* larger
        if self.count == self.capacity:
            larger = <Copy*>PyMem_Realloc(self.items, (2 * self.count + FEW) * sizeof(Copy))
            if larger == NULL:
                raise MemoryError
            self.items, self.capacity = larger, 2 * self.count + FEW
        cdef uint64_t bits = copy.array | copy.inside | copy.shadow | copy.width | copy.pitch
        copy.unit_in, copy.unit_out = widest_unit(bits), widest_unit(bits | copy.unit_out)
        self.items[self.count] = copy
        self.count += 1
        return 0

    cdef int add_flat(
        self, uint64_t array, uint64_t inside, uint64_t shadow, uint64_t size, uint16_t unit
    ) except -1:
        """Add a contiguous copy, in parts whose sizes fit the kernels' 32 bits."""
        cdef uint64_t done = 0, part, kept
        while done < size:
            part = min(size - done, <uint64_t>LARGEST_COPY)
            kept = shadow + done if shadow else 0
            self.add(Copy(array + done, inside + done, kept, part, part, 0, 0, unit))
            done += part
        return 0

    cdef int hand_to_nodes(self, Copier* copier, void* executable) except -1:
        """Move up to FEW copies to the graph's own copy nodes, for its next launch.

        The first node passes them to the last through a table on the device, so the last is patched only when
        its grid changes.
        """
        cdef Batch batch
        cdef Py_ssize_t index = self.count
        cdef unsigned int rows = 0
        memset(batch.copies, 0, FEW * sizeof(Copy))
        while index and rows < FEW:
            index -= 1
            if suits_a_kernel(self.items + index):
                self.count -= 1
                batch.copies[rows] = self.items[index]
                self.items[index] = self.items[self.count]
                rows += 1
        rows = max(rows, 1)
        batch.table, batch.is_after = copier.table, False
        patch(executable, copier.first_node, copier.few_kernel, &batch, rows)
        batch.is_after = True
        cdef unsigned int blocks = blocks_for(&batch, rows)
        if rows != copier.last_rows or blocks != copier.last_blocks:
            patch(executable, copier.last_node, copier.few_kernel, &batch, rows)
            copier.last_rows, copier.last_blocks = rows, blocks
        return 0

    cdef int enqueue(self, Copier* copier, uint64_t stream, bint is_after) except -1:
        """Enqueue the copies that precede the launch, or with `is_after` those that follow it."""
        cdef Batch batch
        cdef Copy copy
        cdef unsigned int rows = 0
        batch.table, batch.is_after = 0, is_after
        for copy in self.items[:self.count]:
            if not (is_after or copy.shadow):
                continue
            if copier.few_kernel == 0 or not suits_a_kernel(&copy, self.count > FEW):
                copy_by_driver(copy, stream, is_after)
                continue
            batch.copies[rows] = copy
            rows += 1
            if rows == MANY:
                launch(copier.many_kernel, &batch, rows, stream)
                rows = 0
        if rows:
            launch(copier.few_kernel if rows <= FEW else copier.many_kernel, &batch, rows, stream)
        return 0


def copy_many(copies, kernels, uint64_t stream):
    """Enqueue `copies`, each a (destination, source, size), with the `kernels` of `copy_kernels`."""
    cdef Copier copier
    cdef Copies batch = Copies.__new__(Copies)
    copier.few_kernel, copier.many_kernel = kernels
    for destination, source, size in copies:
        batch.add_flat(destination, source, 0, size, 16)
    batch.enqueue(&copier, stream, True)


def add_idle_node(uint64_t stream, uint64_t few_kernel):
    """Add a copy node to the capture on `stream`. It copies nothing until `hand_to_nodes` patches it."""
    cdef Batch batch
    memset(&batch, 0, sizeof(batch))
    launch(few_kernel, &batch, 1, stream)


cdef int copy_by_driver(Copy copy, uint64_t stream, bint is_after) except -1:
    cdef uint64_t span = <uint64_t>(copy.size // copy.width - 1) * copy.pitch + copy.width
    if is_after:
        return copy_on_stream(copy.array, copy.inside, span, stream)
    return copy_on_stream(copy.inside, copy.array, span, stream)


cdef unsigned int blocks_for(Batch* batch, unsigned int rows) noexcept:
    """The grid's width. All copies share it, so a large one among many small ones is held back."""
    cdef unsigned int row
    cdef uint64_t largest = 0, total = 0
    for row in range(rows):
        if batch.is_after or batch.copies[row].shadow:
            largest = max(largest, batch.copies[row].size)
            total += batch.copies[row].size
    cdef uint64_t share = max(total // BYTES_PER_BLOCK, <uint64_t>CHEAP_BLOCKS) // rows
    return min(1 + largest // BYTES_PER_BLOCK, share, <uint64_t>MOST_BLOCKS)


cdef int patch(void* executable, uint64_t node, uint64_t kernel, Batch* batch, unsigned int rows) except -1:
    cdef CUDA_KERNEL_NODE_PARAMS params
    cdef void* argument = batch
    memset(&params, 0, sizeof(params))
    params.func, params.kernelParams = <CUfunction>kernel, &argument
    params.gridDimX, params.gridDimY, params.gridDimZ = blocks_for(batch, rows), rows, 1
    params.blockDimX, params.blockDimY, params.blockDimZ = THREADS, 1, 1
    status = cu.cuGraphExecKernelNodeSetParams(executable, <CUgraphNode>node, &params)
    return check(status, "cuGraphExecKernelNodeSetParams")


cdef int launch(uint64_t kernel, Batch* batch, unsigned int rows, uint64_t stream) except -1:
    cdef CUresult status
    cdef unsigned int blocks = blocks_for(batch, rows)
    cdef void* argument = batch
    with nogil:
        status = cu.cuLaunchKernel(
            <CUfunction>kernel, blocks, rows, 1, THREADS, 1, 1, 0, <CUstream>stream, &argument, NULL
        )
    return check(status, "cuLaunchKernel")
