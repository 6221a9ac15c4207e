# cython: boundscheck=False, wraparound=False
"""Writes an array's properties into a signature, by the quickest route that its type offers."""

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_Clear
from cpython.object cimport Py_TYPE, PyTypeObject
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from cuda_graphkit._attribute cimport read_property
from cuda_graphkit.cache._layout cimport ArrayProperties, DLTensor, Layout
from cuda_graphkit.cache._words cimport (
    ARRAY_IN_PLACE, ARRAY_STAGED, NONE, RAW, TENSOR, Signature, extend, head, refer,
)

from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.protocols import dlpack_dtype

cdef enum:
    HOST = -1
    DLPACK_CUDA = 2
    DLPACK_COMPLEX = 5
    MOST_HOST_BYTES = 65536

cdef uint64_t DLPACK_DTYPE = 1ULL << 63
cdef dict dtype_numbers = {}
cdef object recent_dtype = None
cdef uint64_t recent_number = 0, recent_itemsize = 0


cdef uint64_t dtype_number(object dtype) except? 0:
    return dtype_numbers.setdefault(dtype, len(dtype_numbers))


def dtype_name(uint64_t number):
    if number & DLPACK_DTYPE:
        return dlpack_dtype(number & 0xFF, number >> 8 & 0xFF, number >> 16 & 0xFFFF)
    return str(list(dtype_numbers)[number])


cdef inline uint64_t* start_item(
    Signature signature, Layout layout, Py_ssize_t ndim, uint64_t address, uint64_t dtype, uint64_t itemsize,
    int device,
) except NULL:
    """Return where the sizes go; the strides follow them."""
    cdef uint64_t* item = extend(signature, 4 + 2 * ndim)
    item[0] = head(TENSOR, ndim, layout.serial)
    item[1], item[2], item[3] = address, dtype, <uint32_t>device | itemsize << 32
    return item + 4


cdef bint put_array(Signature signature, object array, Layout layout) except -1:
    """Write all but the item that ends an array, and return True if `layout.extra` has to supply it."""
    cdef Py_ssize_t offset = signature.size, ndim, axis
    cdef DLTensor tensor
    cdef uint64_t* sizes
    cdef uint64_t itemsize
    cdef bint unusual = True
    refer(signature, array, ARRAY_IN_PLACE)

    if layout.exchange != NULL and read_exchange(array, layout, &tensor):
        ndim, itemsize = tensor.ndim, (tensor.bits * tensor.lanes + 7) // 8
        sizes = start_item(
            signature, layout, ndim, <uintptr_t>tensor.data + tensor.byte_offset,
            DLPACK_DTYPE | tensor.code | tensor.bits << 8 | tensor.lanes << 16, itemsize, tensor.device_id,
        )
        for axis in range(ndim):
            sizes[axis], sizes[ndim + axis] = tensor.shape[axis], tensor.strides[axis] * itemsize
        # DLPack cannot show a lazy conjugate, or the lazily negated imaginary part of one.
        unusual = tensor.code == DLPACK_COMPLEX or (ndim > 0 and tensor.strides[ndim - 1] != 1)
    elif layout.data_type is None or not put_properties(signature, array, layout):
        put_described(signature, array, layout)

    cdef int device = <int><uint32_t>signature.words[offset + 3]
    if device == HOST:
        return put_contents(signature, offset, layout)
    signature.libraries |= layout.library_bit
    if device >= 0:
        signature.device = device
    if layout.extra is not None and (unusual or layout.flag == NULL or read_property(layout.flag, array)):
        return True
    if signature.staging and layout.library_bit and dense_size(signature.words + offset):
        signature.references[signature.reference_count - 1].role = ARRAY_STAGED
        signature.references[signature.reference_count - 1].address = signature.words[offset + 1]
        signature.words[offset + 1] = 0
    extend(signature, 1)[0] = NONE
    return False


cdef inline bint read_exchange(object array, Layout layout, DLTensor* tensor) noexcept:
    if layout.exchange.read_tensor(<void*>array, tensor) != 0:
        PyErr_Clear()  # the slower route reads more types, and explains the rest
        return False
    return tensor.device_type == DLPACK_CUDA and (tensor.strides != NULL or tensor.ndim == 0)


cdef bint put_properties(Signature signature, object array, Layout layout) except -1:
    global recent_dtype, recent_number, recent_itemsize
    cdef ArrayProperties* properties = &layout.properties
    memory = read_property(properties.data, array)
    if Py_TYPE(memory) != <PyTypeObject*>layout.data_type:
        return False
    cdef uint64_t address = read_property(properties.address, memory)
    cdef int device = read_property(properties.device, memory)
    dtype = read_property(properties.dtype, array)
    if dtype is not recent_dtype:
        number, itemsize = dtype_number(dtype), dtype.itemsize
        recent_number, recent_itemsize, recent_dtype = number, itemsize, dtype

    cdef Py_ssize_t ndim
    cdef uint64_t dtype_word = recent_number, stride = recent_itemsize
    cdef uint64_t* sizes
    cdef uint64_t shape[2]
    if read_plain_shape(properties, array, &ndim, shape):
        sizes = start_item(signature, layout, ndim, address, dtype_word, stride, device)
        sizes[0], sizes[ndim - 1] = shape[0], shape[1]
        sizes[ndim] = stride * shape[1]
        sizes[2 * ndim - 1] = stride
        return True
    cdef tuple extents = read_property(properties.shape, array)
    sizes = start_item(signature, layout, len(extents), address, dtype_word, stride, device)
    if not (put_shape(sizes, extents, stride) and is_row_major(properties, array)):
        put_strides(sizes, len(extents), read_property(properties.strides, array))
    return True


cdef inline bint is_row_major(ArrayProperties* properties, object array) except -1:
    return properties.is_row_major != NULL and read_property(properties.is_row_major, array) is True


cdef inline bint read_plain_shape(
    ArrayProperties* properties, object array, Py_ssize_t* ndim, uint64_t* shape
) except -1:
    """The first and last size of a row-major vector or matrix, for a third of what its tuple costs."""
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


cdef int put_described(Signature signature, object array, Layout layout) except -1:
    address, shape, strides, dtype, itemsize, device = layout.getter(array)
    cdef uint64_t* sizes = start_item(
        signature, layout, len(shape), address, dtype_number(dtype), itemsize, device
    )
    put_shape(sizes, shape, itemsize)
    return 0 if strides is None else put_strides(sizes, len(shape), strides)


cdef inline bint put_shape(uint64_t* sizes, tuple shape, uint64_t stride) except -1:
    """Write row-major strides too. False if an array could count as row-major with other ones."""
    cdef Py_ssize_t ndim = len(shape), axis
    cdef bint is_settled = True
    for axis in reversed(range(ndim)):
        sizes[axis], sizes[ndim + axis] = <int64_t>shape[axis], stride
        stride *= sizes[axis]
        is_settled &= sizes[axis] > 1
    return is_settled


cdef int put_strides(uint64_t* sizes, Py_ssize_t ndim, tuple strides) except -1:
    if len(strides) != ndim:
        raise ValueError("an array's shape and strides differ in length")
    for axis in range(ndim):
        sizes[ndim + axis] = <int64_t>strides[axis]
    return 0


cdef int put_buffer(Signature signature, object array, Layout layout) except -1:
    cdef Py_buffer view
    cdef Py_ssize_t offset = signature.size, axis
    cdef uint64_t* sizes
    cdef int64_t row_major
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    try:
        element = view.format.decode() if view.format != NULL else "B"
        if element == "O":
            raise Uncacheable("a host array holds Python objects. Pass them in a list")
        if view.ndim == 0:  # a scalar counts by type and bits, wherever it lies
            tagged = scalar_bytes(&view, element)
            return signature.put_bytes(RAW, layout, <char*>tagged, len(tagged))
        refer(signature, array, ARRAY_IN_PLACE)
        sizes = start_item(
            signature, layout, view.ndim, <uintptr_t>view.buf, dtype_number(element), view.itemsize, HOST
        )
        row_major = view.itemsize
        for axis in reversed(range(view.ndim)):
            sizes[axis] = view.shape[axis]
            sizes[view.ndim + axis] = row_major if view.strides == NULL else view.strides[axis]
            row_major *= view.shape[axis]
        return put_contents(signature, offset, layout)
    finally:
        PyBuffer_Release(&view)


cdef bytes scalar_bytes(Py_buffer* view, str element):
    return element.encode() + b"\0" + (<char*>view.buf)[:view.len]


cdef void find_span(const uint64_t* item, int64_t* first, int64_t* end) noexcept:
    """The lowest byte of the array and one past its highest, relative to its address."""
    cdef Py_ssize_t ndim = item[0] >> 8 & 0xFFFFFF, axis
    cdef int64_t reach
    first[0], end[0] = 0, item[3] >> 32
    for axis in range(ndim):
        if item[4 + axis] == 0:
            first[0] = end[0] = 0
            return
        reach = (<int64_t>item[4 + axis] - 1) * <int64_t>item[4 + ndim + axis]
        (first if reach < 0 else end)[0] += reach


def locate_array(Signature signature, Py_ssize_t offset):
    """Return the first address, the end and the device of the array at `offset`."""
    cdef int64_t first, end
    cdef uint64_t* item = signature.words + offset
    find_span(item, &first, &end)
    return item[1] + first, item[1] + end, <int><uint32_t>item[3]


cdef uint64_t dense_size(const uint64_t* item) noexcept:
    """The array's bytes if one flat copy from its address moves exactly its elements, else 0."""
    cdef Py_ssize_t ndim = item[0] >> 8 & 0xFFFFFF, axis
    cdef uint64_t covered = item[3] >> 32
    cdef int pending = 0
    for axis in range(ndim):
        if item[4 + axis] == 0:
            return 0
        pending += item[4 + axis] > 1
    for _ in range(pending):
        for axis in range(ndim):
            if item[4 + axis] > 1 and item[4 + ndim + axis] == covered:
                covered *= item[4 + axis]
                break
        else:
            return 0
    return covered


cdef bint put_contents(Signature signature, Py_ssize_t offset, Layout layout) except -1:
    cdef int64_t first, end
    find_span(signature.words + offset, &first, &end)
    if end - first > MOST_HOST_BYTES:
        raise Uncacheable(
            f"it uses a host array of {end - first} bytes, and contents are compared only up to "
            f"{<int>MOST_HOST_BYTES}. Copy the array to the device first"
        )
    signature.put_bytes(RAW, layout, <char*>signature.words[offset + 1] + first, end - first)
    return False
