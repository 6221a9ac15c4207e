cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t


cpdef enum Kind:
    IDENTITY
    INTEGER
    FLOAT
    TEXT
    BUFFER
    SEQUENCE
    MAPPING
    FIELDS
    VALUE
    STATE
    FUNCTION
    METHOD
    STREAM
    ARRAY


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


@cython.final
cdef class Layout:
    cdef readonly Kind kind
    cdef readonly uint64_t serial
    cdef readonly str name
    cdef readonly tuple labels
    cdef readonly object library
    cdef readonly object getter
    cdef public object method
    cdef public bint is_wrapper
    cdef uint64_t library_bit
    cdef const ExchangeApi* exchange
    cdef object flag, extra
    cdef tuple readers
    cdef object subject
    cdef tuple global_names, attribute_names
    cdef Py_ssize_t self_cell
    cdef bint installed, takes_self
    cdef object __weakref__


cdef const ExchangeApi* exchange_table(object capsule) noexcept
cpdef Layout layout_of(object value)
cdef Layout plan_of(object code)
