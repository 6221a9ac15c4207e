"""Hears the errors with which libraries refuse a call under capture, also those that the function catches.

It runs no Python code of its own, which torch.compile would take for the function's.
"""

import sys

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident


cdef extern from "Python.h":
    """
    #include <frameobject.h>
    #define GK_TRACER (PyThreadState_Get()->c_tracefunc)
    #define GK_TRACER_OBJECT (PyThreadState_Get()->c_traceobj)
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1

    enum:
        PyTrace_EXCEPTION

    Py_tracefunc GK_TRACER
    PyObject* GK_TRACER_OBJECT
    void PyEval_SetTrace(Py_tracefunc, PyObject*)

cdef object monitoring = getattr(sys, "monitoring", None)  # from Python 3.12 on
cdef int TOOL = 3  # one that Python has not set aside


@cython.final
cdef class Complaints:
    """From `on` to `off`, `heard` gets the globals, file, line and text for each frame that one reaches."""
    cdef readonly list heard
    cdef long thread
    cdef bint is_monitoring
    cdef Py_tracefunc previous
    cdef object previous_object

    def __cinit__(self):
        self.heard, self.thread = [], PyThread_get_thread_ident()

    def on(self):
        self.is_monitoring = monitoring is not None and monitoring.get_tool(TOOL) is None
        if self.is_monitoring:
            monitoring.use_tool_id(TOOL, "cuda_graphkit")
            monitoring.register_callback(TOOL, monitoring.events.RAISE, self)
            monitoring.set_events(TOOL, monitoring.events.RAISE)
        else:
            self.previous = GK_TRACER
            self.previous_object = None if GK_TRACER_OBJECT == NULL else <object>GK_TRACER_OBJECT
            PyEval_SetTrace(on_event, <PyObject*>self)

    def off(self):
        if self.is_monitoring:
            monitoring.set_events(TOOL, 0)
            monitoring.register_callback(TOOL, monitoring.events.RAISE, None)
            monitoring.free_tool_id(TOOL)
        elif GK_TRACER == on_event:
            PyEval_SetTrace(self.previous, <PyObject*>self.previous_object if self.previous else NULL)

    def __call__(self, code, offset, error):
        if PyThread_get_thread_ident() == self.thread:
            self.hear(sys._getframe(), error)

    cdef int hear(self, frame, error) except -1:
        if isinstance(error, RuntimeError) and "captur" in (text := BaseException.__str__(error)).lower():
            self.heard.append((frame.f_globals, frame.f_code.co_filename, frame.f_lineno, text))
        return 0


cdef int on_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* detail) except -1:
    cdef Complaints complaints = <Complaints>owner
    if event == PyTrace_EXCEPTION:
        complaints.hear(<object>frame, (<tuple>detail)[1])
    if complaints.previous != NULL:
        return complaints.previous(<PyObject*>complaints.previous_object, frame, event, detail)
    return 0
