cimport cython
from libc.stdint cimport uint64_t

from cuda_graphkit.graph._resource cimport Resource


cdef extern from "Python.h":
    ctypedef struct PyVarObject:
        Py_ssize_t ob_size


@cython.final
cdef class GraphExec(Resource):
    cdef readonly object _first_source, _source
    cdef readonly uint64_t _launches
    cdef object _graph_owners


cdef list recorders


cdef inline bint is_recording() noexcept:
    return (<PyVarObject*>recorders).ob_size != 0
