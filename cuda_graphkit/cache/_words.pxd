cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint64_t
from libc.string cimport memcmp

from cuda_graphkit.cache._layout cimport Layout


# Each item starts with one word: its tag, a count above bit 8, and its layout's serial above bit 32.
cpdef enum Tag:
    ABSENT
    NONE
    WORD        # one word follows
    DOUBLE      # one word follows
    UTF8        # `count` bytes follow
    RAW         # `count` bytes follow
    OBJECT      # its address follows
    REVISIT     # an item that is already being read; `count` says which
    GROUP       # `count` items follow
    PAIRS       # `count` keys and values follow
    TENSOR      # address, dtype, device and item size follow, then `count` sizes and strides, then one item


cpdef enum Role:
    OPAQUE
    ARRAY_IN_PLACE
    ARRAY_STAGED
    NAMED_STREAM


cdef enum:
    MOST_WORDS = 1 << 20
    DEEPEST = 200
    MOST_FUNCTIONS = 512


cdef struct Reference:
    PyObject* value
    Role role
    Py_ssize_t offset
    uint64_t address  # of a staged array, whose words leave it out


@cython.final
cdef class Signature:
    cdef uint64_t* words
    cdef Py_ssize_t size, capacity
    cdef Reference* references
    cdef Py_ssize_t reference_count, reference_capacity
    cdef readonly uint64_t libraries
    cdef readonly int device
    cdef readonly uint64_t stream, context
    cdef bint staging
    cdef int depth, function_count
    cdef PyObject* ancestors[DEEPEST]
    cdef PyObject* functions[2 * MOST_FUNCTIONS]

    cdef int grow(self, Py_ssize_t extra) except -1
    cdef int grow_references(self) except -1
    cdef int put_bytes(self, Tag tag, Layout layout, const void* data, Py_ssize_t length) except -1
    cdef void reset(self) noexcept
    cpdef bytes key(self)
    cpdef tuple values(self)


cdef inline uint64_t head(Tag tag, Py_ssize_t count, uint64_t serial) noexcept:
    return <uint64_t>tag | <uint64_t>count << 8 | serial << 32


cdef inline uint64_t* extend(Signature signature, Py_ssize_t count) except NULL:
    if signature.size + count > signature.capacity:
        signature.grow(count)
    signature.size += count
    return signature.words + signature.size - count


cdef inline int refer(Signature signature, object value, Role role) except -1:
    """Note that the next item describes `value`."""
    if signature.reference_count == signature.reference_capacity:
        signature.grow_references()
    Py_INCREF(value)
    signature.references[signature.reference_count] = Reference(<PyObject*>value, role, signature.size, 0)
    signature.reference_count += 1
    return 0


cdef inline bint equals(Signature signature, bytes key) noexcept:
    cdef Py_ssize_t length = signature.size * sizeof(uint64_t)
    return PyBytes_GET_SIZE(key) == length and memcmp(PyBytes_AS_STRING(key), signature.words, length) == 0
