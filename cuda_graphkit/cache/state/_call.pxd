cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t


# Declared on bare pointers, which Cython does not count references for.
cdef extern from "Python.h":
    Py_ssize_t PyTuple_GET_SIZE(PyObject*)
    PyObject* PyTuple_GET_ITEM(PyObject*, Py_ssize_t)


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

    cpdef dict with_stream(self, dict kwargs)
    cdef object through(self, runner)
    cdef int unpack(self, Arguments* arguments) except -1


cdef str GENERATION, STREAM
# A program passes the same int call after call, and converting it shows in the cost of a bypass.
cdef object recent_generation
cdef uint64_t recent_generation_value

cdef int read_generation(object value) except -1
cdef PyObject* our_spelling(PyObject* keyword) noexcept
cdef Call make_call(object key, object function, Arguments* arguments)
cdef object invoke(object function, Arguments* arguments)


cdef inline bint is_ours(Arguments* arguments, Py_ssize_t keyword) noexcept:
    return keyword == arguments.generation_at or keyword == arguments.stream_at


cdef inline int parse(
    Arguments* arguments, PyObject** values, Py_ssize_t count, PyObject* keywords
) except -1:
    cdef Py_ssize_t index
    arguments.values, arguments.count, arguments.keywords = values, count, keywords
    arguments.keyword_count = 0 if keywords == NULL else PyTuple_GET_SIZE(keywords)
    arguments.generation_at = arguments.stream_at = -1
    arguments.generation, arguments.stream = 0, <PyObject*>None
    for index in range(arguments.keyword_count):
        name = PyTuple_GET_ITEM(keywords, index)
        if name != <PyObject*>STREAM and name != <PyObject*>GENERATION:
            name = our_spelling(name)
        if name == <PyObject*>STREAM:
            arguments.stream_at, arguments.stream = index, values[count + index]
        elif name == <PyObject*>GENERATION:
            if values[count + index] != <PyObject*>recent_generation:
                read_generation(<object>values[count + index])
            arguments.generation_at, arguments.generation = index, recent_generation_value
    return 0
