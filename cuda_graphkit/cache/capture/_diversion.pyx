"""Hears of one thread's calls of compiled functions, however the caller has got hold of them.

By the vectorcall protocol, each function holds the pointer through which it is called. We put ours there.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uintptr_t


cdef extern from "Python.h":
    """
    #define GK_CALL_OFFSET(function) (Py_TYPE(function)->tp_vectorcall_offset)
    """
    ctypedef object (*vectorcallfunc)(PyObject*, PyObject* const*, size_t, PyObject*)

    Py_ssize_t GK_CALL_OFFSET(object)
    void* PyVectorcall_Function(object)
    Py_ssize_t PyVectorcall_NARGS(size_t)


cdef Diversion active = None  # there is one capture at a time


@cython.final
cdef class Diversion:
    """Between `on` and `off`, `hear(function, args, kwargs)` comes first, and can raise to stop the call."""
    cdef dict originals
    cdef object hear
    cdef long thread

    def __cinit__(self, functions, hear):
        self.originals = {
            each: <uintptr_t>PyVectorcall_Function(each) for each in functions if PyVectorcall_Function(each)
        }
        self.hear, self.thread = hear, PyThread_get_thread_ident()

    def on(self):
        global active
        active = self
        for function in self.originals:
            pointer_of(function)[0] = <void*>diverted

    def off(self):
        global active
        for function, original in self.originals.items():
            pointer_of(function)[0] = <void*><uintptr_t>original
        active = None


cdef void** pointer_of(object function) noexcept:
    return <void**>(<char*><PyObject*>function + GK_CALL_OFFSET(function))


cdef object diverted(PyObject* function, PyObject* const* values, size_t flagged_count, PyObject* names):
    cdef Py_ssize_t index, count = PyVectorcall_NARGS(flagged_count)
    cdef vectorcallfunc original = <vectorcallfunc><uintptr_t>active.originals[<object>function]
    if PyThread_get_thread_ident() == active.thread:
        keywords = () if names == NULL else <tuple>names
        given = [<object>values[index] for index in range(count + len(keywords))]
        active.hear(<object>function, given[:count], dict(zip(keywords, given[count:])))
    return original(function, values, flagged_count, names)
