"""Reads a call's arguments where Python left them, without building a tuple or a dict."""

cimport cython
from cpython.long cimport PyLong_AsUnsignedLong
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from cpython.unicode cimport PyUnicode_Compare
from libc.stdint cimport uint64_t

from cuda_graphkit._driver.api cimport load
from cuda_graphkit.cache cimport _words as tags
from cuda_graphkit.cache._ambient cimport put_ambient
from cuda_graphkit.cache._entry cimport Slot
from cuda_graphkit.cache._walk cimport put_callable, put_value
from cuda_graphkit.cache._words cimport Signature, extend, head

import sys
from contextlib import suppress

from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.interop.base import Uncacheable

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
    # Not a subclass's instance, whose release could run code that reads another generation.
    recent_generation = value if type(value) is int else recent_generation_value
    return 0


cdef PyObject* our_spelling(PyObject* keyword) noexcept:
    """A keyword that was put together at run time equals ours without being the same object."""
    if PyUnicode_Compare(<object>keyword, STREAM) == 0:
        return <PyObject*>STREAM
    return <PyObject*>GENERATION if PyUnicode_Compare(<object>keyword, GENERATION) == 0 else NULL


cdef inline bint is_ours(Arguments* arguments, Py_ssize_t keyword) noexcept:
    return keyword == arguments.generation_at or keyword == arguments.stream_at


cdef int put_arguments(Signature signature, Arguments* arguments, Slot slot, bint staged_only) except -1:
    cdef Py_ssize_t index
    cdef uint64_t positions = 0 if slot is None else slot.staged_positions
    extend(signature, 1)[0] = head(tags.GROUP, arguments.count, 0)
    for index in range(arguments.count):
        signature.staging = index < 64 and positions >> index & 1
        if signature.staging or not staged_only:
            put_value(signature, <object>arguments.values[index])
    extend(signature, 1)[0] = head(
        tags.PAIRS, arguments.keyword_count - (arguments.generation_at >= 0) - (arguments.stream_at >= 0), 0
    )
    for index in range(arguments.keyword_count):
        if not is_ours(arguments, index):
            name = <object>PyTuple_GET_ITEM(arguments.keywords, index)
            signature.staging = slot is not None and name in (slot.staged_names or ())
            if signature.staging or not staged_only:
                put_value(signature, name)
                put_value(signature, <object>arguments.values[arguments.count + index])
    signature.staging = False
    return 0


cdef int read_call(Signature signature, object function, Arguments* arguments, Slot slot) except -1:
    try:
        put_callable(signature, function, <object>arguments.values[0] if arguments.count else None)
        put_arguments(signature, arguments, slot, False)
        return put_ambient(signature, <object>arguments.stream)
    except Uncacheable:
        raise
    except Exception as error:  # from another library, about a value that the function may never touch
        raise Uncacheable(f"one of its inputs could not be read ({type(error).__name__}: {error})") from error


cdef int read_staged(Signature signature, Arguments* arguments, Slot slot) except -1:
    """Even a bypass has to find the arrays that it copies, and must not copy a wrong number of bytes."""
    return put_arguments(signature, arguments, slot, True)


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


@cython.final
cdef class Call:
    """A call that left the hit path."""

    def read(self, Slot slot, bint staged_only=False):
        cdef Signature signature = Signature()
        cdef Arguments arguments
        parse(&arguments, PySequence_Fast_ITEMS(self.vector), len(self.args), <PyObject*>self.keywords)
        arguments.stream = <PyObject*>self.stream  # it may be the decorator's rather than a keyword
        if staged_only:
            read_staged(signature, &arguments, slot)
        else:
            read_call(signature, self.function, &arguments, slot)
        return signature

    def read_place(self):
        """Only the context and the stream, which are 0 where they cannot be had."""
        cdef Signature signature = Signature()
        with suppress(Uncacheable, UnavailableError):
            load()
            put_ambient(signature, self.stream)
        return signature
