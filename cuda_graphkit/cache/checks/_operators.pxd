from cpython.object cimport PyObject

ctypedef int (*OperandHearer)(PyObject* first, PyObject* second, PyObject* third) except -1

cdef bint tap_operators(object cls, OperandHearer hearer) except -1
cdef int untap_operators() except -1
cdef bint finds_own_attributes(object cls) except -1
cdef void count_frame(int change) noexcept
