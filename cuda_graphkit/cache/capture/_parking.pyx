"""Makes other threads call a function before they run their next line of Python."""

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
    #if PY_VERSION_HEX >= 0x030C0000
        PyEval_SetTraceAllThreads(function, argument);
    #else
        GK_FOR_EACH_THREAD(thread) _PyEval_SetTrace(thread, function, argument);
    #endif
        PyEval_SetTrace(NULL, NULL);
    }
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1

    bint gk_is_any_thread_traced()
    void gk_trace_other_threads(Py_tracefunc, PyObject*)


cdef int on_event(PyObject* park, PyFrameObject* frame, int event, PyObject* detail) except -1:
    held = <object>park  # the hook may be removed while this thread waits
    held()
    return 0


def hook_other_threads(park):
    """False if a debugger or a coverage tool has the hook."""
    if gk_is_any_thread_traced():
        return False
    gk_trace_other_threads(on_event, <PyObject*>park)
    return True


def unhook_other_threads():
    gk_trace_other_threads(NULL, NULL)
