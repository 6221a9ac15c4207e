cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from cuda_graphkit.cache._entry cimport Slot
from cuda_graphkit.cache._words cimport Signature


# A call as Python hands it over: positional values, then one value for each keyword.
cdef struct Arguments:
    PyObject** values
    Py_ssize_t count
    PyObject* keywords
    Py_ssize_t keyword_count, generation_at, stream_at
    uint64_t generation
    PyObject* stream


@cython.final
cdef class Call:
    cdef readonly object key, function, stream
    cdef readonly uint64_t generation
    cdef readonly tuple args
    cdef readonly dict kwargs
    cdef tuple vector, keywords


cdef int parse(Arguments* arguments, PyObject** values, Py_ssize_t count, PyObject* keywords) except -1
cdef Call make_call(object key, object function, Arguments* arguments)
cdef int read_call(Signature signature, object function, Arguments* arguments, Slot slot) except -1
cdef int read_staged(Signature signature, Arguments* arguments, Slot slot) except -1
