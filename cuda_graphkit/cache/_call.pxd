cimport cython
from cpython.object cimport PyObject
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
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


cdef str GENERATION, STREAM

cdef uint64_t read_generation(object value) except? 0xFFFFFFFFFFFFFFFF
cdef Call make_call(object key, object function, Arguments* arguments)
cdef int read_call(Signature signature, object function, Arguments* arguments, Slot slot) except -1
cdef int read_staged(Signature signature, Arguments* arguments, Slot slot) except -1


cdef inline int parse(
    Arguments* arguments, PyObject** values, Py_ssize_t count, PyObject* keywords
) except -1:
    cdef Py_ssize_t index
    arguments.values, arguments.count, arguments.keywords = values, count, keywords
    arguments.keyword_count = 0 if keywords == NULL else PyTuple_GET_SIZE(<object>keywords)
    arguments.generation_at = arguments.stream_at = -1
    arguments.generation, arguments.stream = 0, <PyObject*>None
    for index in range(arguments.keyword_count):
        name = <str>PyTuple_GET_ITEM(<object>keywords, index)
        if name is STREAM or (name is not GENERATION and name == STREAM):
            arguments.stream_at, arguments.stream = index, values[count + index]
        elif name is GENERATION or name == GENERATION:
            arguments.generation_at = index
            arguments.generation = read_generation(<object>values[count + index])
    return 0
