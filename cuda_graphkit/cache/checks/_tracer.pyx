"""Runs a function under a profile hook, and reports the code and the builtins that it really calls.

Most events are of code that has been heard of already, and those end here, in C.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit.cache.checks._operators cimport count_frame
from cuda_graphkit.cache.checks._taps cimport Access, close_taps, open_taps, tap, tap_foreign

from time import perf_counter
from types import ModuleType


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
    PyFrameObject* PyEval_GetFrame()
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
    What the taps hear goes to `use(frame, (access, subject, name))`, once for each code. The look-up of one
    of `dull_names` in an instance does not.
    """
    cdef object listener
    cdef list blinds, codes
    cdef dict interests, tapped, foreign
    cdef set dull_builtins, dull_names, hiding_classes, uses
    cdef frozenset notable_names
    cdef Py_ssize_t hidden_depth
    cdef bint is_blinded
    cdef Py_tracefunc previous
    cdef object previous_object
    cdef readonly uint64_t events
    cdef readonly double function_seconds
    cdef readonly bint was_displaced, was_deaf

    def __cinit__(self, blinds, set dull_names, frozenset notable_names):
        """`dull_names` may grow. `notable_names` never count among them."""
        self.blinds, self.dull_names, self.notable_names = list(blinds), dull_names, notable_names
        self.interests, self.codes, self.dull_builtins = {}, [], set()
        self.tapped, self.foreign, self.hiding_classes, self.uses = {}, {}, set(), set()

    def tap(self, owner, bint hides_state):
        """Hear of a builtin's calls, or of the uses of a class's instances: of all, if they hide state."""
        if id(owner) not in self.tapped:
            self.tapped[id(owner)] = owner
            if hides_state:
                self.hiding_classes.add(id(owner))
            if self.listener is not None:
                self.was_deaf |= not tap(owner, hides_state)

    def tap_foreign(self, owner):
        """Hear of all that is handed to a compiled function, or to a class, its methods or its instances."""
        self.foreign[id(owner)] = owner
        if self.listener is not None:
            self.was_deaf |= not tap_foreign(owner)

    def ask_again(self, code):
        """The listener's interest in it has changed."""
        self.interests.pop(id(code), None)

    def run(self, listener, function, tuple args, dict kwargs, list switches):
        global watching_threads
        cdef double started = perf_counter()
        self.listener, self.previous = listener, GK_PROFILER
        self.previous_object = None if GK_PROFILER_OBJECT == NULL else <object>GK_PROFILER_OBJECT
        for switch in switches:
            switch.on()
        watching_threads += 1
        try:
            open_taps(is_this_thread_watched, on_use)
            for owner in self.tapped.values():
                self.was_deaf |= not tap(owner, id(owner) in self.hiding_classes)
            for owner in self.foreign.values():
                self.was_deaf |= not tap_foreign(owner)
            PyEval_SetProfile(on_event, <PyObject*>self)
            return function(*args, **kwargs)
        finally:
            close_taps()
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

    cdef int use(self, Access access, object subject, str name) except -1:
        if self.hidden_depth or (access == Access.LOOKUP and self.is_dull(subject, name)):
            return 0
        cdef PyFrameObject* frame = PyEval_GetFrame()
        if access == Access.CALL:
            return self.call_builtin(frame, <PyObject*>subject) if id(subject) in self.tapped else 0
        use = id(GK_CODE(frame)), <int>access, id(subject), name
        if use not in self.uses or access == Access.HANDOVER:  # which may be of a new container each time
            self.uses.add(use)
            self.tell(self.listener.use, <object>frame, (access, subject, name))
        return 0

    cdef bint is_dull(self, object holder, str name) except -1:
        if name not in self.dull_names or name in self.notable_names:
            return False
        return not (issubclass(type(holder), (type, ModuleType)) or id(type(holder)) in self.hiding_classes)


cdef int on_use(Access access, object subject, str name) except -1:
    cdef Tracer tracer = <Tracer>GK_PROFILER_OBJECT
    tracer.use(access, subject, name)
    while tracer.previous == on_event:  # one watch inside another
        tracer = <Tracer>tracer.previous_object
        tracer.use(access, subject, name)
    return 0


cdef int on_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* detail) except -1:
    cdef Tracer tracer = <Tracer>owner
    tracer.events += 1
    count_frame((event == PyTrace_CALL) - (event == PyTrace_RETURN))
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
