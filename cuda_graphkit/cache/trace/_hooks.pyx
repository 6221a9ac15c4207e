"""Runs a function under Python's hooks, and reports the code and the compiled functions that it calls.

The profile hook gives the Python frames. `sys.monitoring` gives the other calls and the exceptions, and
before Python 3.12 the trace hook does. Most events repeat an earlier one, and those end here, in C.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uintptr_t

import sys
from time import perf_counter
from types import MethodDescriptorType, MethodWrapperType, WrapperDescriptorType

from cuda_graphkit.cache.state.accessors import ABSENT


cdef extern from "cache/trace/calls.h":
    """
    #define GK_PROFILER (PyThreadState_Get()->c_profilefunc)
    #define GK_PROFILER_OBJECT (PyThreadState_Get()->c_profileobj)
    #define GK_TRACER (PyThreadState_Get()->c_tracefunc)
    #define GK_TRACER_OBJECT (PyThreadState_Get()->c_traceobj)
    #define GK_IS_INSIDE_A_HOOK (PyThreadState_Get()->tracing)
    #define GK_DEFINITION(function) ((uintptr_t)((PyCFunctionObject *)(function))->m_ml)
    #define GK_METHOD_DEFINITION(method) ((uintptr_t)((PyMethodDescrObject *)(method))->d_method)
    #define GK_CODE(frame) ((PyObject *)PyFrame_GetCode(frame))
    """
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) except -1

    enum:
        PyTrace_CALL
        PyTrace_RETURN
        PyTrace_EXCEPTION
        PyTrace_OPCODE

    bint GK_HAS_MONITORING, GK_IS_INSIDE_A_HOOK
    Py_tracefunc GK_PROFILER, GK_TRACER
    PyObject* GK_PROFILER_OBJECT
    PyObject* GK_TRACER_OBJECT
    uintptr_t GK_DEFINITION(object)
    uintptr_t GK_METHOD_DEFINITION(object)
    object GK_CODE(PyFrameObject*)
    int gk_report_opcodes(PyFrameObject*, bint)
    PyObject* gk_next_call(PyFrameObject*, PyObject**)
    PyFrameObject* PyEval_GetFrame()
    bint PyCFunction_Check(object)
    bint PyFunction_Check(object)
    bint PyMethod_Check(object)
    bint PyInstanceMethod_Check(object)
    bint PyType_Check(object)
    void PyEval_SetProfile(Py_tracefunc, PyObject*)
    void PyEval_SetTrace(Py_tracefunc, PyObject*)


cpdef enum Interest:
    ONCE  # report no more frames of this code
    EVERY_FRAME  # report the start and the end of each frame
    NOTHING_BELOW  # report nothing that happens inside its frames
    ONLY_ITS_START  # report the start of each frame, and nothing inside


cpdef enum Repeat:
    NEVER  # report no more calls of this function
    ELSEWHERE  # report its calls, except those that this instruction makes
    ALWAYS
    WITH_RETURN  # report its calls, and also the end of this one


tracing_threads = 0
cdef int tool = -1  # our ID with sys.monitoring, while any thread is traced


cdef bint is_this_thread_traced() noexcept:
    return GK_PROFILER == on_profile_event


def is_inside_a_cached_call():
    return is_this_thread_traced()


@cython.final
cdef class Hooks:
    """Installs the hooks for one call, and passes events to a listener with the libraries' modes disabled.

    - `on_code(frame, code)` when a code object first runs. It returns an Interest.
    - `on_frame(frame, result)` when a frame starts or ends, if its code's Interest asks for that.
    - `on_result(result, code)` when a Python function returns to code given to `report_results_to`.
    - `on_call(frame, function, first_argument)` before a call of compiled code. It returns a Repeat.
    - `on_return(frame, has_raised)` after a call for which `on_call` returned WITH_RETURN.

    `capture_errors` lists the globals, file, line and text for each frame that a capture error passes
    through. `was_displaced` is set if a profiler or a debugger kept the hooks from seeing the whole call.
    """
    cdef object listener
    cdef list mode_switches, kept, open_calls
    cdef dict interests
    cdef set unreported, result_receivers
    cdef Py_ssize_t hidden_depth
    cdef bint are_modes_disabled
    cdef Py_tracefunc previous_profiler, previous_tracer
    cdef object previous_profiler_object, previous_tracer_object
    cdef readonly list capture_errors
    cdef readonly double function_seconds
    cdef readonly bint was_displaced

    def __cinit__(self, mode_switches):
        self.mode_switches = list(mode_switches)
        self.kept = []  # objects whose addresses are keys below, and so must not be reused
        self.interests = {}
        self.unreported, self.result_receivers = set(), set()
        self.open_calls, self.capture_errors = [], []

    def is_inside_an_extension(self):
        return bool(self.open_calls)

    def report_frames_of(self, code):
        self.kept.append(code)
        self.interests[id(code)] = Interest.EVERY_FRAME

    def report_results_to(self, code):
        self.kept.append(code)
        self.result_receivers.add(id(code))

    def run(self, listener, function, tuple args, dict kwargs, list switches):
        cdef double started = perf_counter()
        cdef list switched_on = []
        self.listener = listener
        try:
            for switch in switches:
                switch.on()
                switched_on.append(switch)
            self.install()
            try:
                return function(*args, **kwargs)
            finally:
                self.uninstall()
        finally:
            self.listener = None  # The listener refers to these hooks, which would make a cycle.
            self.function_seconds += perf_counter() - started
            for switch in reversed(switched_on):
                switch.off()

    def without_modes(self, function, /, *args):
        """Call `function` with the libraries' modes disabled, so that no user's hook sees what it reads."""
        cdef list disabled = []
        if self.are_modes_disabled:  # A switch remembers only one state to go back to.
            return function(*args)
        try:
            self.are_modes_disabled = True
            for disable, restore in self.mode_switches:
                disabled.append((restore, disable()))
            return function(*args)
        finally:
            self.are_modes_disabled = False
            for restore, token in reversed(disabled):
                restore(token)

    cdef int install(self) except -1:
        global tracing_threads
        self.previous_profiler, self.previous_profiler_object = GK_PROFILER, or_none(GK_PROFILER_OBJECT)
        self.previous_tracer, self.previous_tracer_object = GK_TRACER, or_none(GK_TRACER_OBJECT)
        if not GK_HAS_MONITORING:
            PyEval_SetTrace(on_trace_event, <PyObject*>self)
        elif tool < 0:
            begin_monitoring()
        tracing_threads += 1
        PyEval_SetProfile(on_profile_event, <PyObject*>self)
        return 0

    cdef int uninstall(self) except -1:
        global tracing_threads
        cdef bint saw_calls = tool >= 0 if GK_HAS_MONITORING else GK_TRACER == on_trace_event
        self.was_displaced = GK_PROFILER != on_profile_event or GK_IS_INSIDE_A_HOOK or not saw_calls
        if GK_PROFILER == on_profile_event:
            PyEval_SetProfile(self.previous_profiler, or_null(self.previous_profiler_object))
        if GK_TRACER == on_trace_event:
            PyEval_SetTrace(self.previous_tracer, or_null(self.previous_tracer_object))
        tracing_threads -= 1
        if tool >= 0 and not tracing_threads:
            end_monitoring()
        del self.open_calls[:]
        return 0

    cdef object notify(self, tuple method_and_args):
        cdef double started = perf_counter()
        try:
            return self.without_modes(*method_and_args)
        finally:
            self.function_seconds -= <double>perf_counter() - started

    cdef int enter(self, PyFrameObject* frame) except -1:
        code = GK_CODE(frame)
        interest = self.interests.get(<uintptr_t><void*>code)
        if interest is None:
            self.kept.append(code)
            interest = self.notify((self.listener.on_code, <object>frame, code))
            self.interests[<uintptr_t><void*>code] = interest
        if <int>interest == NOTHING_BELOW or <int>interest == ONLY_ITS_START:
            self.hidden_depth = 1
        if <int>interest == EVERY_FRAME or <int>interest == ONLY_ITS_START:
            self.notify((self.listener.on_frame, <object>frame, None))
        return 0

    cdef int leave(self, PyFrameObject* frame, object result) except -1:
        code = GK_CODE(frame)
        if <int>self.interests.get(<uintptr_t><void*>code, 0) == EVERY_FRAME:
            self.notify((self.listener.on_frame, <object>frame, result))
        if self.result_receivers and result is not None:
            caller = (<object>frame).f_back
            if caller is not None and id(caller.f_code) in self.result_receivers:
                self.notify((self.listener.on_result, result, caller.f_code))
        return 0

    cdef int begin_call(self, object frame, object function, object first) except -1:
        if self.hidden_depth or PyFunction_Check(function):
            return 0
        if PyMethod_Check(function):
            return self.begin_call(frame, function.__func__, function.__self__)
        if PyInstanceMethod_Check(function):
            return self.begin_call(frame, function.__func__, first)
        key, owner = identify(function)
        if key in self.unreported or (site := (key, id(frame.f_code), frame.f_lasti)) in self.unreported:
            return 0
        if type(function) is MethodDescriptorType and issubclass(type(first), function.__objclass__):
            function = function.__get__(first, type(first))
        cdef int repeat = self.notify((self.listener.on_call, frame, function, first))
        if repeat == WITH_RETURN:
            self.open_calls.append(frame)
        elif repeat != ALWAYS:
            self.kept.append(owner)
            self.unreported.add(key if repeat == NEVER else site)
        return 0

    cdef int end_call(self, object frame, bint has_raised) except -1:
        if self.open_calls and self.open_calls[-1] is frame:
            self.notify((self.listener.on_return, self.open_calls.pop(), has_raised))
        return 0

    cdef int note_error(self, object frame, object error) except -1:
        # No Python code may run here, because torch.compile would compile it as part of the function.
        if isinstance(error, RuntimeError) and "captur" in (text := BaseException.__str__(error)).lower():
            self.capture_errors.append((frame.f_globals, frame.f_code.co_filename, frame.f_lineno, text))
        return self.end_call(frame, True)


cdef tuple identify(object function):
    """Return a key that all calls of the same compiled code share, and the object whose address it uses."""
    cls = type(function)
    if PyCFunction_Check(function):
        return GK_DEFINITION(function), None
    if cls is MethodDescriptorType:
        return GK_METHOD_DEFINITION(function), None
    if cls is WrapperDescriptorType or cls is MethodWrapperType:
        return (id(function.__objclass__), function.__name__), None
    if PyType_Check(function) or "cython_function" in cls.__name__:
        return id(function), function
    return -id(cls), cls


cdef inline object or_none(PyObject* value):
    return None if value == NULL else <object>value


cdef inline PyObject* or_null(object value) noexcept:
    return NULL if value is None else <PyObject*>value


cdef int on_profile_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* detail) except -1:
    cdef Hooks hooks = <Hooks>owner
    if hooks.previous_profiler != NULL:
        hooks.previous_profiler(<PyObject*>hooks.previous_profiler_object, frame, event, detail)
    if hooks.hidden_depth:
        hooks.hidden_depth += (event == PyTrace_CALL) - (event == PyTrace_RETURN)
    elif event == PyTrace_CALL:
        hooks.enter(frame)
        gk_report_opcodes(frame, not hooks.hidden_depth)
    elif event == PyTrace_RETURN:
        gk_report_opcodes(frame, False)
        hooks.leave(frame, or_none(detail))
    return 0


cdef int on_trace_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* detail) except -1:
    cdef Hooks hooks = <Hooks>owner
    cdef PyObject* first = NULL
    cdef PyObject* function
    if event == PyTrace_OPCODE:
        hooks.end_call(<object>frame, False)
        function = gk_next_call(frame, &first)
        if function != NULL:
            hooks.begin_call(<object>frame, <object>function, ABSENT if first == NULL else <object>first)
        return 0
    if event == PyTrace_EXCEPTION:
        hooks.note_error(<object>frame, (<tuple>detail)[1])
    if hooks.previous_tracer != NULL:
        return hooks.previous_tracer(<PyObject*>hooks.previous_tracer_object, frame, event, detail)
    return 0


def _on_call(code, offset, function, first):
    if is_this_thread_traced():
        first = ABSENT if first is sys.monitoring.MISSING else first
        (<Hooks>GK_PROFILER_OBJECT).begin_call(<object>PyEval_GetFrame(), function, first)


def _on_return(code, offset, function, first):
    if is_this_thread_traced():
        (<Hooks>GK_PROFILER_OBJECT).end_call(<object>PyEval_GetFrame(), False)


def _on_raise(code, offset, error):
    if is_this_thread_traced():
        (<Hooks>GK_PROFILER_OBJECT).note_error(<object>PyEval_GetFrame(), error)


cdef dict callbacks():
    events = sys.monitoring.events
    return {events.CALL: _on_call, events.C_RETURN: _on_return, events.RAISE: _on_raise}


cdef int begin_monitoring() except -1:
    """Register with `sys.monitoring` under one of the two unreserved tool IDs, if either is free."""
    global tool
    monitoring = sys.monitoring
    for number in (3, 4):
        if tool < 0 and monitoring.get_tool(number) is None:
            monitoring.use_tool_id(number, "cuda_graphkit")
            tool = number
            for event, callback in callbacks().items():
                monitoring.register_callback(tool, event, callback)
            monitoring.set_events(tool, monitoring.events.CALL | monitoring.events.RAISE)
    return 0


cdef int end_monitoring() except -1:
    global tool
    number, tool = tool, -1
    sys.monitoring.set_events(number, 0)
    for event in callbacks():
        sys.monitoring.register_callback(number, event, None)
    sys.monitoring.free_tool_id(number)
    return 0
