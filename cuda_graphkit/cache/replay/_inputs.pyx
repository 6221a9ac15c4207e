# cython: boundscheck=False, wraparound=False
"""Plans a replay's copies into its static inputs, and checks that the call's arrays fit them."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint16_t, uint64_t
from libc.stdlib cimport qsort

from cuda_graphkit.cache.state._arrays cimport ArrayReader
from cuda_graphkit.cache.replay._copies cimport Copies, Copy

from cuda_graphkit.cache.replay import steps

cdef uint64_t ALIGNMENT = steps.ALIGNMENT


@cython.final
@cython.internal
cdef class Member:
    """An operand whose address lies `offset` bytes into its group."""
    cdef Py_ssize_t operand
    cdef ArrayReader reader
    cdef uint64_t offset

    def __cinit__(self, Py_ssize_t operand, ArrayReader reader not None, uint64_t offset):
        self.operand, self.reader, self.offset = operand, reader, offset


@cython.final
@cython.internal
cdef class Group:
    """The compiled form of an InputStep: arrays that overlap, and so are copied as one."""
    cdef tuple members
    cdef uint64_t static_address, shadow, rows, width, pitch, alignment
    cdef uint16_t unit

    def __cinit__(self, step):
        self.members = tuple([Member(*each) for each in step.members])
        self.static_address, self.shadow = step.static_address, step.shadow
        self.rows, self.width, self.pitch, self.unit = step.extent
        self.alignment = 1 if step.any_alignment else ALIGNMENT

    cdef inline bint locate(self, tuple operands, Span* span) except -1:
        """Set `span` to the group's memory. Return False if the offsets or the alignment have changed."""
        cdef Member member
        span.first = 0
        for member in self.members:
            first = member.reader.address_of(operands[member.operand]) - member.offset
            if span.first and first != span.first:
                return False
            span.first = first
        span.end = span.first + (self.rows - 1) * self.pitch + self.width
        return (span.first ^ self.static_address) & (self.alignment - 1) == 0

    cdef inline int add_copy(self, uint64_t first, Copies copies) except -1:
        if self.rows == 1:
            return copies.add_flat(first, self.static_address, self.shadow, self.width, self.unit)
        size = self.rows * self.width
        return copies.add(
            Copy(first, self.static_address, self.shadow, size, self.width, self.pitch, 0, self.unit)
        )


@cython.final
cdef class InputCopies:
    """A program's groups of copied arrays. None may overlap another, or memory that the graph uses in place.

    It is not known which arrays the graph writes, and another stream may be filling a part that the call
    leaves alone. So each group has a *shadow*, a second copy of what went in, and only the bytes that differ
    from the shadow are copied back.
    """

    def __cinit__(self, input_steps, fixed_memory):
        regions = list(fixed_memory)
        self.groups = tuple([Group(each) for each in input_steps])
        self.fixed = <Span*>PyMem_Malloc((len(regions) + 1) * sizeof(Span))
        if self.fixed == NULL:
            raise MemoryError
        for first, end in regions:
            self.fixed[self.fixed_count] = Span(first, end)
            self.fixed_count += 1

    def __dealloc__(self):
        PyMem_Free(self.fixed)

    cdef bint plan(self, tuple operands, Copies copies) except -1:
        """Add the copies, or return False if these arrays lie in a way that the graph was not made for."""
        cdef Py_ssize_t index, count = len(self.groups)
        cdef Span* spans = <Span*>PyMem_Malloc(count * sizeof(Span))
        if spans == NULL:
            raise MemoryError
        try:
            for index in range(count):
                group = <Group>self.groups[index]
                if not group.locate(operands, spans + index) or overlaps_fixed(self, spans[index]):
                    return False
                group.add_copy(spans[index].first, copies)
            qsort(spans, count, sizeof(Span), by_address)
            for index in range(1, count):
                if spans[index].first < spans[index - 1].end:
                    return False
            return True
        finally:
            PyMem_Free(spans)


cdef int by_address(const void* one, const void* other) noexcept nogil:
    return ((<Span*>one).first > (<Span*>other).first) - ((<Span*>one).first < (<Span*>other).first)


cdef inline bint overlaps_fixed(InputCopies self, Span span) noexcept:
    """Search the fixed regions, which are sorted and disjoint, for one that overlaps `span`."""
    cdef Py_ssize_t middle, low = 0, high = self.fixed_count
    while low < high:
        middle = (low + high) >> 1
        if self.fixed[middle].end <= span.first:
            low = middle + 1
        else:
            high = middle
    return low < self.fixed_count and self.fixed[low].first < span.end
