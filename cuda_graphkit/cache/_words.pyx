"""A signature: all that a check compares, flattened to words so that comparing is one memcmp."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.ref cimport Py_XDECREF
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from cuda_graphkit.cache._layout cimport Layout

from cuda_graphkit.interop.base import Uncacheable


@cython.final
cdef class Signature:
    """The words, and the arrays, streams and opaque objects that were met while writing them."""

    def __dealloc__(self):
        self.reset()
        PyMem_Free(self.words)
        PyMem_Free(self.references)

    cdef int grow(self, Py_ssize_t extra) except -1:
        if self.size + extra > MOST_WORDS:
            raise Uncacheable(
                "its arguments and the variables that it names hold over 8 MiB to compare. "
                "Keep large containers inside an object, which is compared by identity"
            )
        cdef Py_ssize_t capacity = min(max(2 * (self.size + extra), 128), MOST_WORDS)
        cdef void* words = PyMem_Realloc(self.words, capacity * sizeof(uint64_t))
        if words == NULL:
            raise MemoryError
        self.words, self.capacity = <uint64_t*>words, capacity
        return 0

    cdef int grow_references(self) except -1:
        cdef Py_ssize_t capacity = 2 * self.reference_count + 16
        cdef void* references = PyMem_Realloc(self.references, capacity * sizeof(Reference))
        if references == NULL:
            raise MemoryError
        self.references, self.reference_capacity = <Reference*>references, capacity
        return 0

    cdef int put_bytes(self, Tag tag, Layout layout, const void* data, Py_ssize_t length) except -1:
        cdef Py_ssize_t count = (length + 7) // 8
        cdef uint64_t* words = extend(self, 1 + count)
        words[count] = 0
        words[0] = head(tag, length, layout.serial)
        memcpy(words + 1, data, length)
        return 0

    cdef void reset(self) noexcept:
        while self.reference_count:
            self.reference_count -= 1
            Py_XDECREF(self.references[self.reference_count].value)
        self.size = self.libraries = self.depth = self.function_count = self.staging = self.device = 0

    cpdef bytes key(self):
        return PyBytes_FromStringAndSize(<char*>self.words, self.size * sizeof(uint64_t))

    cpdef tuple values(self):
        return tuple([<object>self.references[index].value for index in range(self.reference_count)])

    def find(self, Role role):
        """List (index in `values`, offset in words, object) for each reference with this role."""
        return [
            (index, self.references[index].offset, <object>self.references[index].value)
            for index in range(self.reference_count)
            if self.references[index].role == role
        ]
