"""Reads a call's arguments where Python left them, without building a tuple or a dict."""

cimport cython
from cpython.long cimport PyLong_AsUnsignedLong
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.unicode cimport PyUnicode_Compare
from libc.stdint cimport uintptr_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache.state._ambient cimport is_current_everywhere
from cuda_graphkit.graph._stream cimport read_stream

import sys

from cuda_graphkit.cache.state._ambient import call_on_stream
from cuda_graphkit.cache.state.convention import convention_of


cdef extern from "Python.h":
    object PyObject_Vectorcall(object, PyObject**, size_t, PyObject*)

GENERATION = sys.intern("generation")
STREAM = sys.intern("stream")
recent_generation = 0


cdef int read_generation(object value) except -1:
    global recent_generation, recent_generation_value
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(
            f"generation must be an int, not {type(value).__name__}. Use next_generation(), or 0."
        )
    try:
        recent_generation_value = PyLong_AsUnsignedLong(value)
    except OverflowError:
        raise ValueError(
            "generation must be from 0 to 2**64-1. Take one from next_generation(), or use 0."
        ) from None
    # An instance of a subclass is not kept, since its finaliser could read another generation.
    recent_generation = value if type(value) is int else recent_generation_value
    return 0


cdef PyObject* our_spelling(PyObject* keyword) noexcept:
    """Return our interned keyword that equals `keyword`, or NULL. One built at run time is not interned."""
    if PyUnicode_Compare(<object>keyword, STREAM) == 0:
        return <PyObject*>STREAM
    return <PyObject*>GENERATION if PyUnicode_Compare(<object>keyword, GENERATION) == 0 else NULL


cdef object invoke(object function, Arguments* arguments):
    """Call the function as its caller meant: without our keywords, and on the stream that it named."""
    if arguments.stream == <PyObject*>None and arguments.generation_at < 0 and arguments.stream_at < 0:
        return PyObject_Vectorcall(function, arguments.values, arguments.count, arguments.keywords)
    return make_call(None, function, arguments).through(None)


cdef Call make_call(object key, object function, Arguments* arguments):
    cdef Py_ssize_t index
    cdef Call call = Call.__new__(Call)
    call.key, call.function = key, function
    call.generation, call.stream = arguments.generation, <object>arguments.stream
    call.keywords = <tuple>arguments.keywords if arguments.keyword_count else ()
    call.vector = tuple([
        <object>arguments.values[index] for index in range(arguments.count + arguments.keyword_count)
    ])
    call.args = call.vector[:arguments.count]
    call.kwargs = {
        call.keywords[index]: call.vector[arguments.count + index]
        for index in range(arguments.keyword_count) if not is_ours(arguments, index)
    }
    return call


cdef inline object apply(runner, function, tuple args, dict kwargs):
    return function(*args, **kwargs) if runner is None else runner(function, args, kwargs)


def _apply(runner, function, tuple args, dict kwargs):
    return apply(runner, function, args, kwargs)


@cython.final
cdef class Call:
    """A call's function and arguments as Python objects, made only when a call leaves the hit path."""

    @staticmethod
    def of(key, function, tuple args, dict kwargs, stream, generation=0):
        cdef Call call = Call.__new__(Call)
        call.key, call.function, call.args, call.kwargs = key, function, args, kwargs
        call.stream, call.generation = stream, generation
        keywords = {**kwargs, GENERATION: generation} if generation else kwargs
        call.keywords, call.vector = tuple(keywords), (*args, *keywords.values())
        return call

    def values(self):
        """Return the values of the positional arguments, and then those of the keyword arguments."""
        return (*self.args, *self.kwargs.values())

    def with_values(self, values, generation):
        args, others = tuple(values[:len(self.args)]), values[len(self.args):]
        kwargs = dict(zip(self.kwargs, others, strict=True))
        return Call.of(self.key, self.function, args, kwargs, self.stream, generation)

    cpdef dict with_stream(self, dict kwargs):
        """Return `kwargs` with the named stream added, if the function has a `stream` parameter."""
        if self.stream is not None and convention_of(self.function).wants_stream(len(self.args)):
            return {**kwargs, STREAM: self.stream}
        return kwargs

    cdef object through(self, runner):
        """Make the call on its stream: directly, or as `runner(function, args, kwargs)`."""
        cdef CUstream stream
        kwargs = self.with_stream(self.kwargs)
        if self.stream is not None:
            read_stream(self.stream, &stream)
            if not is_current_everywhere(<uintptr_t>stream):
                return call_on_stream(<uintptr_t>stream, _apply, runner, self.function, self.args, kwargs)
        return apply(runner, self.function, self.args, kwargs)

    cdef int unpack(self, Arguments* arguments) except -1:
        keywords = <PyObject*>self.keywords if self.keywords else NULL
        parse(arguments, PySequence_Fast_ITEMS(self.vector), len(self.args), keywords)
        arguments.stream = <PyObject*>self.stream  # It may come from the decorator rather than a keyword.
        return 0
