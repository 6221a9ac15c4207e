# cython: boundscheck=False, wraparound=False
"""Reads an array's address and layout as 64-bit words, by the quickest route that its type offers."""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_Clear
from cpython.object cimport Py_TYPE, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from cuda_graphkit._attribute cimport property_of, read_property

from cuda_graphkit.interop.base import HOST, ArrayInfo, Uncacheable
from cuda_graphkit.interop.protocols import dlpack_dtype

cdef enum:
    DLPACK_CUDA = 2

cdef uint64_t DLPACK_DTYPE = 1ULL << 63
cdef dict dtype_numbers = {}
cdef object recent_dtype = None
cdef uint64_t recent_number = 0, recent_itemsize = 0


@cython.final
cdef class ArrayReader:
    """Reads the arrays of one type."""

    def __init__(self, cls, rule):
        self.describe, self.exchange = rule.describe, exchange_table(rule.exchange_api)
        if rule.data_pointer is not None and find_properties(&self.properties, cls, rule):
            self.data_type = rule.data_pointer

    def words(self, array):
        """Return the array's words, and whether they could be read without running any Python code."""
        cdef uint64_t words[MOST_WORDS]
        cdef Py_ssize_t quick = self.read_quickly(array, words), count = quick or self.read(array, words)
        return (<char*>words)[:count * sizeof(uint64_t)], quick != 0

    cdef Py_ssize_t read_quickly(self, object array, uint64_t* words) except -1:
        """Return the number of words, or 0 if only `describe` can read this array."""
        if self.exchange != NULL:
            return read_exchange(self.exchange, array, words)
        return 0 if self.data_type is None else read_properties(self, array, words)

    cdef Py_ssize_t read(self, object array, uint64_t* words) except -1:
        cdef Py_ssize_t count = self.read_quickly(array, words)
        if count:
            return count
        address, shape, strides, dtype, itemsize, device = self.describe(array)
        count = start(words, len(shape), address, dtype_number(dtype), itemsize, device)
        put_shape(words + FIXED_WORDS, shape, itemsize)
        if strides is not None:
            put_strides(words + FIXED_WORDS, len(shape), strides)
        return count

    cpdef bytes layout_of(self, object array):
        """Return the array's words after the address, or None if its memory cannot be described."""
        cdef uint64_t words[MOST_WORDS]
        cdef Py_ssize_t count
        try:
            count = self.read(array, words)
        except Uncacheable:
            return None
        return (<char*>(words + 1))[:(count - 1) * sizeof(uint64_t)]

    cdef uint64_t address_of(self, object array) except? 0:
        cdef uint64_t words[MOST_WORDS]
        self.read(array, words)
        return words[ADDRESS_WORD]


def info_of(bytes data):
    cdef const int64_t* words = <const int64_t*><char*>data
    cdef Py_ssize_t ndim = words[3], axis
    cdef uint64_t dtype = words[1]
    if dtype & DLPACK_DTYPE:
        name = dlpack_dtype(dtype & 0xFF, dtype >> 8 & 0xFF, dtype >> 16 & 0xFFFF)
    else:
        name = list(dtype_numbers)[dtype]
    shape = tuple([words[FIXED_WORDS + axis] for axis in range(ndim)])
    strides = tuple([words[FIXED_WORDS + ndim + axis] for axis in range(ndim)])
    return ArrayInfo(words[0], shape, strides, name, words[2] >> 32, <int><uint32_t>words[2])


def describe_buffer(array):
    cdef Py_buffer view
    cdef Py_ssize_t axis
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    try:
        element = view.format.decode() if view.format != NULL else "B"
        if element == "O":
            raise Uncacheable("a host array holds Python objects", "Keep them in a list")
        shape = tuple([view.shape[axis] for axis in range(view.ndim)])
        strides = None if view.strides == NULL else tuple([view.strides[axis] for axis in range(view.ndim)])
        return ArrayInfo(<uintptr_t>view.buf, shape, strides, element, view.itemsize, HOST)
    finally:
        PyBuffer_Release(&view)


cdef uint64_t dtype_number(object dtype) except? 0:
    return dtype_numbers.setdefault(dtype, len(dtype_numbers))


cdef inline Py_ssize_t start(
    uint64_t* words, Py_ssize_t ndim, uint64_t address, uint64_t dtype, uint64_t itemsize, int device
) except -1:
    if ndim > MOST_AXES:
        raise Uncacheable(f"an array has over {<int>MOST_AXES} axes", "Reshape it")
    words[0], words[1], words[2], words[3] = address, dtype, <uint32_t>device | itemsize << 32, ndim
    return FIXED_WORDS + 2 * ndim


cdef inline Py_ssize_t read_exchange(const ExchangeApi* exchange, object array, uint64_t* words) except -1:
    cdef DLTensor tensor
    cdef Py_ssize_t axis
    if exchange.read_tensor(<void*>array, &tensor) != 0:
        PyErr_Clear()  # `describe` reads more dtypes, and gives a better error for the rest.
        return 0
    if tensor.device_type != DLPACK_CUDA or (tensor.strides == NULL and tensor.ndim):
        return 0
    cdef uint64_t itemsize = (tensor.bits * tensor.lanes + 7) // 8
    cdef Py_ssize_t count = start(
        words, tensor.ndim, <uintptr_t>tensor.data + tensor.byte_offset,
        DLPACK_DTYPE | tensor.code | tensor.bits << 8 | tensor.lanes << 16, itemsize, tensor.device_id,
    )
    for axis in range(tensor.ndim):
        words[FIXED_WORDS + axis] = tensor.shape[axis]
        words[FIXED_WORDS + tensor.ndim + axis] = tensor.strides[axis] * itemsize
    return count


cdef Py_ssize_t read_properties(ArrayReader reader, object array, uint64_t* words) except -1:
    global recent_dtype, recent_number, recent_itemsize
    cdef ArrayProperties* properties = &reader.properties
    memory = read_property(properties.data, array)
    if Py_TYPE(memory) != <PyTypeObject*>reader.data_type:
        return 0
    cdef uint64_t address = read_property(properties.address, memory)
    cdef int device = read_property(properties.device, memory)
    dtype = read_property(properties.dtype, array)
    if dtype is not recent_dtype:
        number, itemsize = dtype_number(dtype), dtype.itemsize
        recent_number, recent_itemsize, recent_dtype = number, itemsize, dtype

    cdef Py_ssize_t ndim, count
    cdef uint64_t stride = recent_itemsize
    cdef uint64_t* sizes = words + FIXED_WORDS
    cdef uint64_t shape[2]
    if read_plain_shape(properties, array, &ndim, shape):
        sizes[0], sizes[ndim - 1] = shape[0], shape[1]
        sizes[ndim] = stride * shape[1]
        sizes[2 * ndim - 1] = stride
        return start(words, ndim, address, recent_number, stride, device)
    cdef tuple extents = read_property(properties.shape, array)
    count = start(words, len(extents), address, recent_number, stride, device)
    if not (put_shape(sizes, extents, stride) and is_row_major(properties, array)):
        put_strides(sizes, len(extents), read_property(properties.strides, array))
    return count


cdef inline bint is_row_major(ArrayProperties* properties, object array) except -1:
    return properties.is_row_major != NULL and read_property(properties.is_row_major, array) is True


cdef inline bint read_plain_shape(
    ArrayProperties* properties, object array, Py_ssize_t* ndim, uint64_t* shape
) except -1:
    """Read the sizes of a row-major vector or matrix, for a third of the cost of its `shape` tuple."""
    if not is_row_major(properties, array):
        return False
    ndim[0] = read_property(properties.ndim, array)
    if not 1 <= ndim[0] <= 2:
        return False
    shape[0] = shape[1] = read_property(properties.size, array)
    if ndim[0] == 2 and shape[0]:
        shape[0] = len(array)
        shape[1] //= shape[0]
    return shape[0] > 1 and shape[1] > 1  # an axis of 0 or 1 can have any stride


cdef inline bint put_shape(uint64_t* sizes, tuple shape, uint64_t stride) except -1:
    """Write the sizes and row-major strides. Return False if an axis of 0 or 1 allows other strides."""
    cdef Py_ssize_t ndim = len(shape), axis
    cdef bint has_unique_strides = True
    for axis in reversed(range(ndim)):
        sizes[axis], sizes[ndim + axis] = <int64_t>shape[axis], stride
        stride *= sizes[axis]
        has_unique_strides &= sizes[axis] > 1
    return has_unique_strides


cdef int put_strides(uint64_t* sizes, Py_ssize_t ndim, tuple strides) except -1:
    if len(strides) != ndim:
        raise ValueError("an array's shape and strides differ in length")
    for axis in range(ndim):
        sizes[ndim + axis] = <int64_t>strides[axis]
    return 0


cdef bint find_properties(ArrayProperties* found, cls, rule) except -1:
    """Find the C getters of an array type's properties. Return False if a subclass overrides one."""
    found.data, found.dtype = property_of(cls, "data"), property_of(cls, "dtype")
    found.shape, found.strides = property_of(cls, "shape"), property_of(cls, "strides")
    found.ndim, found.size = property_of(cls, "ndim"), property_of(cls, "size")
    if found.ndim != NULL and found.size != NULL:
        found.is_row_major = property_of(cls, rule.row_major_flag)
    found.address = property_of(rule.data_pointer, "ptr")
    found.device = property_of(rule.data_pointer, "device_id")
    return NULL not in (found.data, found.dtype, found.shape, found.strides, found.address, found.device)


cdef const ExchangeApi* exchange_table(object capsule) noexcept:
    if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef ExchangeApi* table = <ExchangeApi*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    return table if table.major == 1 and table.read_tensor != NULL else NULL
