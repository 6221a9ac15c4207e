"""Runs a function under a profile hook, and reports the code and the builtins that it really calls.

Most events are of code that has been heard of already, and those end here, in C.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t, uintptr_t

from time import perf_counter


cdef extern from "Python.h":
    """
    #include <frameobject.h>
    #define GK_PROFILER (PyThreadState_Get()->c_profilefunc)
    #define GK_PROFILER_OBJECT (PyThreadState_Get()->c_profileobj)
    #define GK_IS_INSIDE_A_HOOK (PyThreadState_Get()->tracing)
    #define GK_DEFINITION(function) ((uintptr_t)((PyCFunctionObject *)(function))->m_ml)
    #define GK_CODE(frame) ((PyObject *)PyFrame_GetCode(frame))
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1

    enum:
        PyTrace_CALL
        PyTrace_RETURN
        PyTrace_C_CALL

    Py_tracefunc GK_PROFILER
    PyObject* GK_PROFILER_OBJECT
    bint GK_IS_INSIDE_A_HOOK
    uintptr_t GK_DEFINITION(PyObject*)
    object GK_CODE(PyFrameObject*)
    bint PyCFunction_Check(PyObject*)
    void PyEval_SetProfile(Py_tracefunc, PyObject*)


cpdef enum Interest:
    ONCE
    EVERY_FRAME
    NOTHING_BELOW
    ONLY_ITS_START  # of every frame, and nothing below


watching_threads = 0


cdef bint is_this_thread_watched() noexcept:
    return GK_PROFILER == on_event


def is_inside_a_cached_call():
    return is_this_thread_watched()


@cython.final
cdef class Tracer:
    """Tells a listener of `first_entry(frame)`, `every_frame(frame, result)` and `builtin(frame, function)`.

    The first returns an Interest, and the last whether it wants to hear of that builtin again.
    """
    cdef object listener
    cdef list blinds, codes
    cdef dict interests
    cdef set dull_builtins
    cdef Py_ssize_t hidden_depth
    cdef bint is_blinded
    cdef Py_tracefunc previous
    cdef object previous_object
    cdef readonly uint64_t events
    cdef readonly double function_seconds
    cdef readonly bint was_displaced

    def __cinit__(self, blinds):
        self.blinds = list(blinds)
        self.interests, self.codes, self.dull_builtins = {}, [], set()

    def run(self, listener, function, tuple args, dict kwargs, list switches):
        global watching_threads
        cdef double started = perf_counter()
        self.listener, self.previous = listener, GK_PROFILER
        self.previous_object = None if GK_PROFILER_OBJECT == NULL else <object>GK_PROFILER_OBJECT
        for switch in switches:
            switch.on()
        watching_threads += 1
        PyEval_SetProfile(on_event, <PyObject*>self)
        try:
            return function(*args, **kwargs)
        finally:
            self.was_displaced = GK_PROFILER != on_event or GK_IS_INSIDE_A_HOOK
            if GK_PROFILER == on_event:
                PyEval_SetProfile(self.previous, <PyObject*>self.previous_object if self.previous else NULL)
            watching_threads -= 1
            self.listener = None  # which refers to this tracer
            self.function_seconds += perf_counter() - started
            for switch in switches:
                switch.off()

    def unseen(self, function, /, *args):
        """Call `function` where no library's hooks see what it reads."""
        cdef list hidden = []
        if self.is_blinded:  # a blind remembers only one state to go back to
            return function(*args)
        try:
            self.is_blinded = True
            for hide, reveal in self.blinds:
                hidden.append((reveal, hide()))
            return function(*args)
        finally:
            self.is_blinded = False
            for reveal, token in reversed(hidden):
                reveal(token)

    cdef object tell(self, method, frame, detail):
        cdef double started = perf_counter()
        answer = self.unseen(method, frame, detail)
        self.function_seconds -= <double>perf_counter() - started
        return answer

    cdef int enter(self, PyFrameObject* frame) except -1:
        code = GK_CODE(frame)
        interest = self.interests.get(<uintptr_t><void*>code)
        if interest is None:
            self.codes.append(code)  # so that no other takes its address
            interest = self.tell(self.listener.first_entry, <object>frame, code)
            self.interests[<uintptr_t><void*>code] = interest
        if <int>interest == NOTHING_BELOW or <int>interest == ONLY_ITS_START:
            self.hidden_depth = 1
        if <int>interest == EVERY_FRAME or <int>interest == ONLY_ITS_START:
            self.tell(self.listener.every_frame, <object>frame, None)
        return 0

    cdef int leave(self, PyFrameObject* frame, PyObject* result) except -1:
        code = GK_CODE(frame)
        if <int>self.interests.get(<uintptr_t><void*>code, 0) == EVERY_FRAME:
            self.tell(self.listener.every_frame, <object>frame, None if result == NULL else <object>result)
        return 0

    cdef int call_builtin(self, PyFrameObject* frame, PyObject* function) except -1:
        if PyCFunction_Check(function) and GK_DEFINITION(function) not in self.dull_builtins:
            if not self.tell(self.listener.builtin, <object>frame, <object>function):
                self.dull_builtins.add(GK_DEFINITION(function))
        return 0


cdef int on_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* detail) except -1:
    cdef Tracer tracer = <Tracer>owner
    tracer.events += 1
    if tracer.previous != NULL:
        tracer.previous(<PyObject*>tracer.previous_object, frame, event, detail)
    if tracer.hidden_depth:
        tracer.hidden_depth += (event == PyTrace_CALL) - (event == PyTrace_RETURN)
    elif event == PyTrace_CALL:
        tracer.enter(frame)
    elif event == PyTrace_RETURN:
        tracer.leave(frame, detail)
    elif event == PyTrace_C_CALL:
        tracer.call_builtin(frame, detail)
    return 0
