"""Waits for a value that a graph copies to the host."""

cimport cython
from libc.stdint cimport uint64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from cuda_graphkit._driver import calls

cdef long LONGEST_POLL_NS = 200_000


cdef inline long now_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


@cython.final
cdef class ReadBuffer:
    """The pinned memory at `address`, to which a segment copies a value that is usually `expected`.

    Watching that memory takes half as long as synchronising the stream. Each byte is first made to differ
    from the expected one, so that finding them all means that the copy has finished.
    """
    cdef volatile unsigned char* memory
    cdef bytes expected

    def __cinit__(self, uint64_t address, bytes expected not None):
        self.memory, self.expected = <unsigned char*>address, expected

    def clear(self):
        """Prepare for a launch."""
        cdef const unsigned char* expected = self.expected
        for index in range(len(self.expected)):
            self.memory[index] = ~expected[index]

    def wait(self, uint64_t stream):
        """Return the bytes, once they have arrived."""
        cdef const unsigned char* expected = self.expected
        cdef Py_ssize_t index = 0, size = len(self.expected)
        cdef unsigned char found
        cdef long deadline = now_ns() + LONGEST_POLL_NS
        with nogil:
            while index < size:
                found = self.memory[index]
                if found == expected[index]:
                    index += 1
                elif found != <unsigned char>~expected[index] or now_ns() > deadline:
                    break
        if index == size:
            return self.expected
        calls.call("cuStreamSynchronize", stream)
        return (<char*>self.memory)[:size]
