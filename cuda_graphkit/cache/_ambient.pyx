# cython: boundscheck=False, wraparound=False
"""What a call depends on without naming it: the context, the stream and the libraries' settings."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream, cu
from cuda_graphkit.cache cimport _words as tags
from cuda_graphkit.cache._layout cimport INTEGER, ExchangeApi, Layout, exchange_table
from cuda_graphkit.cache._walk cimport put_value
from cuda_graphkit.cache._words cimport Signature, extend, head
from cuda_graphkit.graph._stream cimport PER_THREAD_STREAM, read_stream

import sys

from cuda_graphkit import interop
from cuda_graphkit.interop.base import Uncacheable


cdef extern from "Python.h":
    object PyObject_Vectorcall(object, void*, size_t, void*)
    object PyObject_CallOneArg(object, object)

cdef enum:
    DLPACK_CUDA = 2
    ANY_DEVICE = -1

cdef list layouts = []  # explanations find them by serial number, so they must live


cdef uint64_t serial_for(str name) except 0:
    layouts.append(Layout(<int>INTEGER, name))
    return layouts[len(layouts) - 1].serial


cdef uint64_t CONTEXT = serial_for("the CUDA context")
cdef uint64_t STREAM = serial_for("the stream")
cdef uint64_t THREAD = serial_for("the thread")

cdef dict modules = sys.modules
cdef Py_ssize_t modules_seen = 0, libraries_seen = 0
cdef list followers = []
cdef list switches = []
cdef uint64_t follower_bits = 0


@cython.final
@cython.internal
cdef class Follower:
    """A library that has a current stream."""
    cdef uint64_t bit
    cdef object current_stream, stream_on_device, reader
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


@cython.final
@cython.internal
cdef class Switch:
    cdef uint64_t serial
    cdef object is_on, detail


cdef int notice_imports() except -1:
    global modules_seen, libraries_seen, follower_bits
    cdef Follower follower
    cdef Switch switch
    count = len(modules)
    libraries = interop.libraries()
    while libraries_seen < len(libraries):
        library = libraries[libraries_seen]
        libraries_seen += 1
        if library.has_current_stream:
            follower = Follower()
            follower.bit, follower.current_stream = 1 << (libraries_seen - 1), library.current_stream
            follower.exchange = exchange_table(library.exchange_api)
            follower.stream_on_device = library.stream_on_device
            followers.append(follower)
            follower_bits |= follower.bit
        for setting in library.settings:
            switch = Switch()
            switch.serial = serial_for(setting.name)
            switch.is_on, switch.detail = setting.is_on, setting.detail
            switches.append(switch)
    modules_seen = count
    return 0


cdef int current_stream(uint64_t libraries, int device, CUstream* result) except -1:
    """The current stream of the libraries whose arrays a call uses; without arrays, of any library."""
    cdef Follower follower
    cdef CUstream stream
    cdef bint found = False
    result[0] = NULL
    for index in range(len(followers)):
        follower = <Follower>followers[index]
        if not libraries & follower_bits:
            if result[0] == NULL:
                follower.read(ANY_DEVICE, result)
        elif libraries & follower.bit:
            follower.read(device, &stream)
            if found and stream != result[0]:
                raise Uncacheable(
                    "its arrays come from libraries whose current streams differ. "
                    "Make one stream current in both, or pass stream="
                )
            result[0], found = stream, True
    return 0


cdef inline int put_word(Signature signature, uint64_t serial, uint64_t value) except -1:
    cdef uint64_t* item = extend(signature, 2)
    item[0], item[1] = head(tags.WORD, 0, serial), value
    return 0


cdef int put_ambient(Signature signature, object stream) except -1:
    cdef CUstream handle
    cdef unsigned long long context = 0
    cdef Switch switch
    if len(modules) != modules_seen:
        notice_imports()
    if stream is None:
        current_stream(signature.libraries, signature.device, &handle)
    else:
        read_stream(stream, &handle)
    if cu.cuCtxGetId(NULL, &context) == 0:
        signature.context = context + 1
    else:  # no context yet in this thread, in which case the eager run makes one current
        signature.context = 0
    signature.stream = <uintptr_t>handle
    put_word(signature, CONTEXT, signature.context)
    put_word(signature, STREAM, signature.stream)
    if signature.stream == PER_THREAD_STREAM:
        put_word(signature, THREAD, <uint64_t>PyThread_get_thread_ident())
    for index in range(len(switches)):
        switch = <Switch>switches[index]
        if not PyObject_Vectorcall(switch.is_on, NULL, 0, NULL):
            put_word(signature, switch.serial, False)
        elif switch.detail is None:
            put_word(signature, switch.serial, True)
        else:
            extend(signature, 1)[0] = head(tags.GROUP, 1, switch.serial)
            put_value(signature, switch.detail())
    return 0
