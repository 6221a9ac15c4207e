cimport cython
from cpython.object cimport Py_TYPE, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t, uintptr_t

from cuda_graphkit._attribute cimport Property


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
    cdef Property* flag
    cdef object extra, data_type
    cdef ArrayProperties properties
    cdef object subject
    cdef tuple global_names, attribute_names
    cdef Py_ssize_t self_cell
    cdef bint installed, takes_self
    cdef object __weakref__


cdef enum:
    TABLE_BITS = 11


# A direct-mapped table in front of the dicts, from a type or a code object to its layout.
cdef struct Known:
    PyObject* subject
    PyObject* layout


cdef Known table[1 << TABLE_BITS]

cdef const ExchangeApi* exchange_table(object capsule) noexcept
cdef Layout find_layout(object value)
cdef Layout find_plan(PyObject* code)


cdef inline Py_ssize_t table_index(void* subject) noexcept:
    return (<uint64_t><uintptr_t>subject * 0x9E3779B97F4A7C15ULL) >> (64 - TABLE_BITS)


cdef inline Layout quick_layout_of(object value):
    cdef Known* known = &table[table_index(Py_TYPE(value))]
    if known.subject == <PyObject*>Py_TYPE(value):
        return <Layout>known.layout
    return find_layout(value)


cdef inline Layout quick_plan_of(PyObject* code):
    cdef Known* known = &table[table_index(code)]
    if known.subject == code:
        return <Layout>known.layout
    return find_plan(code)
