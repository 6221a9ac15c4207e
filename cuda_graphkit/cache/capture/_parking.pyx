"""Makes the threads that exist now call a function before they run their next line of Python."""

import sys
from threading import get_ident

cimport cython
from cpython.object cimport PyObject


cdef extern from "Python.h":
    """
    #include <frameobject.h>
    #define GK_FOR_EACH_THREAD(thread) \
        for (PyThreadState *thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get()); thread; \
             thread = PyThreadState_Next(thread))

    static int gk_is_any_thread_traced(void) {
        GK_FOR_EACH_THREAD(thread) if (thread->c_tracefunc) return 1;
        return 0;
    }

    static void gk_trace_other_threads(Py_tracefunc function, PyObject *argument) {
    #if PY_VERSION_HEX < 0x030C0000
        GK_FOR_EACH_THREAD(thread) _PyEval_SetTrace(thread, function, argument);
        PyEval_SetTrace(NULL, NULL);
    #endif
    }
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1

    bint gk_is_any_thread_traced()
    void gk_trace_other_threads(Py_tracefunc, PyObject*)

# From Python 3.12 on. PyEval_SetTraceAllThreads can crash on 3.14, while a thread is leaving a frame.
cdef object monitoring = getattr(sys, "monitoring", None)
cdef int TOOL = 4  # one that Python has not set aside
cdef tuple EVENTS = ("LINE", "JUMP", "PY_START", "PY_RESUME", "PY_RETURN")


cdef int on_event(PyObject* park, PyFrameObject* frame, int event, PyObject* detail) except -1:
    held = <object>park  # the hook may be removed while this thread waits
    held()
    return 0


@cython.internal
cdef class Monitor:
    """Hears the events of every thread, and parks the others."""

    cdef object park
    cdef set others

    def __init__(self, park):
        self.park, self.others = park, sys._current_frames().keys() - {get_ident()}

    def __call__(self, *details):
        if get_ident() in self.others:
            self.park()


cdef int monitor_with(Monitor monitor) except -1:
    events = [getattr(monitoring.events, name) for name in EVENTS]
    for event in events:
        monitoring.register_callback(TOOL, event, monitor)
    monitoring.set_events(TOOL, 0 if monitor is None else sum(events))
    return 0


def hook_other_threads(park):
    """False if a debugger or a coverage tool has the hook."""
    if gk_is_any_thread_traced() or (monitoring is not None and monitoring.get_tool(TOOL) is not None):
        return False
    if monitoring is None:
        gk_trace_other_threads(on_event, <PyObject*>park)
    else:
        monitoring.use_tool_id(TOOL, "cuda_graphkit")
        monitor_with(Monitor(park))
    return True


def unhook_other_threads():
    if monitoring is None:
        gk_trace_other_threads(NULL, NULL)
    else:
        monitor_with(None)
        monitoring.free_tool_id(TOOL)
