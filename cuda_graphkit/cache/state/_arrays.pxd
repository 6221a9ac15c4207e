cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t

from cuda_graphkit._attribute cimport Property


cdef enum:
    MOST_AXES = 64
    # An array as words: address, dtype, device and item size, the number of axes, then sizes and strides.
    ADDRESS_WORD = 0
    FIXED_WORDS = 4
    MOST_WORDS = FIXED_WORDS + 2 * MOST_AXES


cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


# DLPack's C exchange table, major version 1.
cdef struct ExchangeApi:
    int32_t major, minor
    void* unused[4]
    int (*read_tensor)(void* array, DLTensor* result) noexcept
    int (*current_stream)(int device_type, int32_t device_id, void** result) noexcept


# NumPy-like attributes. The last two are those of `data`.
cdef struct ArrayProperties:
    Property* data
    Property* dtype
    Property* shape
    Property* strides
    Property* is_row_major
    Property* ndim
    Property* size
    Property* address
    Property* device


@cython.final
cdef class ArrayReader:
    cdef readonly object describe
    cdef const ExchangeApi* exchange
    cdef object data_type
    cdef ArrayProperties properties

    cdef Py_ssize_t read_quickly(self, object array, uint64_t* words) except -1
    cdef Py_ssize_t read(self, object array, uint64_t* words) except -1
    cpdef bytes layout_of(self, object array)
    cdef uint64_t address_of(self, object array) except? 0


cdef const ExchangeApi* exchange_table(object capsule) noexcept
