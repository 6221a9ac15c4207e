# cython: boundscheck=False, wraparound=False
"""Reads where a call's work goes by default: the current context and the libraries' current streams."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream, load
from cuda_graphkit.cache.state._arrays cimport ExchangeApi, exchange_table
from cuda_graphkit.graph._stream cimport read_stream

import sys
from functools import partial

from cuda_graphkit import interop
from cuda_graphkit._interrupts import within
from cuda_graphkit.interop.base import Uncacheable


cdef extern from "Python.h":
    object PyObject_CallOneArg(object, object)

cdef enum:
    DLPACK_CUDA = 2
    ANY_DEVICE = -1

cdef dict modules = sys.modules
cdef Py_ssize_t modules_seen = 0
cdef tuple sources = ()
cdef uint64_t source_bits = 0


@cython.final
@cython.internal
cdef class StreamSource:
    """Reads the current stream of one library."""
    cdef uint64_t bit
    cdef object library, current_stream, stream_on_device, reader
    cdef const ExchangeApi* exchange

    cdef int read(self, int device, CUstream* result) except -1:
        if device >= 0 and self.exchange != NULL:
            return -1 if self.exchange.current_stream(DLPACK_CUDA, device, result) != 0 else 0
        if device >= 0 and self.stream_on_device is not None:
            stream = PyObject_CallOneArg(self.stream_on_device, device)
        else:
            stream = self.current_stream()
        if stream is None:
            result[0] = NULL
            return 0
        if self.reader is None:
            self.reader = interop.stream_reader(type(stream)) or int
        return read_stream(self.reader(stream), result)


def library_bit(library):
    return 1 << interop.libraries().index(library)


cdef int find_sources() except -1:
    """List the imported libraries with a current stream. Other threads read the list, so it is replaced."""
    global modules_seen, sources, source_bits
    cdef StreamSource source
    cdef uint64_t bits = 0
    count, found = len(modules), []
    for library in interop.libraries():
        if library.has_current_stream:
            source = StreamSource()
            source.library, source.bit = library, library_bit(library)
            source.current_stream = library.current_stream
            source.stream_on_device = library.stream_on_device
            source.exchange = exchange_table(library.exchange_api)
            found.append(source)
            bits |= source.bit
    if len(found) >= len(sources):
        sources, source_bits, modules_seen = tuple(found), bits, count
    return 0


cdef int current_stream(uint64_t libraries, int device, CUstream* result) except -1:
    """Read the current stream of the `libraries` whose arrays a call uses, or of any if it uses none."""
    cdef StreamSource source
    cdef CUstream stream
    cdef bint found = False
    result[0] = NULL
    if len(modules) != modules_seen:
        find_sources()
    for source in sources:
        if not libraries & source_bits:
            if result[0] == NULL:
                source.read(ANY_DEVICE, result)
        elif libraries & source.bit:
            source.read(device, &stream)
            if found and stream != result[0]:
                raise Uncacheable(
                    "its arrays come from libraries whose current streams differ",
                    "Make one stream current in both, or pass stream=",
                )
            result[0], found = stream, True
    return 0


cdef bint is_current_everywhere(uintptr_t stream) except -1:
    cdef StreamSource source
    if len(modules) != modules_seen:
        find_sources()
    for source in sources:
        if not source.library.is_on_stream(stream):
            return False
    return True


def call_on_stream(uintptr_t stream, function, /, *args):
    """Call `function` while `stream` is the current stream of every library."""
    if is_current_everywhere(stream):
        return function(*args)
    return within(partial(interop.on_stream, stream), function, *args)


def where(stream, uint64_t libraries=0, int device=ANY_DEVICE):
    """Return the current context's ID, or 0, and the stream that a call would be replayed on."""
    cdef CUstream handle
    load()
    if stream is None:
        current_stream(libraries, device, &handle)
    else:
        read_stream(stream, &handle)
    return current_context(), <uintptr_t>handle
