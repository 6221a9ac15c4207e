"""Reads a C++ library's state through its exported symbols, which costs far less than its Python getters."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport uint64_t
from libc.string cimport memcmp


cdef extern from "Python.h":
    uint64_t current_thread "PyThreadState_GetID(PyThreadState_Get())"


cdef extern from "dlfcn.h":
    enum:
        RTLD_LAZY
        RTLD_NOLOAD

    void* dlopen(const char*, int)
    void* dlsym(void*, const char*)

# A method that takes fewer enumerations ignores the others, and a bool or an enumeration fills the low byte.
ctypedef unsigned char (*Method)(void* receiver, int first, int second) noexcept nogil
ctypedef void* (*Singleton)() noexcept nogil

cdef enum:
    MOST_GETTERS = 32


cdef void* find(bytes library, bytes symbol) except NULL:
    cdef void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD)
    cdef void* address = NULL if handle == NULL else dlsym(handle, symbol)
    if address == NULL:
        raise LookupError(f"{library.decode()} is not loaded, or lacks {symbol.decode()}")
    return address


@cython.final
cdef class NativeGetters:
    """Methods of the object that the function `singleton` returns. A missing symbol is a LookupError."""
    cdef void* receiver
    cdef Method methods[MOST_GETTERS]
    cdef int arguments[MOST_GETTERS][2]
    cdef bytes library, latest

    def __cinit__(self, bytes library not None, bytes singleton not None):
        self.library, self.latest, self.receiver = library, b"", (<Singleton>find(library, singleton))()

    def add(self, bytes symbol not None, int first=0, int second=0):
        cdef Py_ssize_t index = len(self.latest)
        if index == MOST_GETTERS:
            raise LookupError(f"there is no room for {symbol.decode()}")
        self.methods[index] = <Method>find(self.library, symbol)
        self.arguments[index][0], self.arguments[index][1] = first, second
        self.latest += b"\0"

    @cython.always_allow_keywords(False)
    def read(self):
        """A byte for each. While they are unchanged, it is the same object."""
        cdef unsigned char values[MOST_GETTERS]
        cdef int* arguments
        cdef Py_ssize_t index, count = len(self.latest)
        for index in range(count):
            arguments = self.arguments[index]
            values[index] = self.methods[index](self.receiver, arguments[0], arguments[1])
        if memcmp(values, PyBytes_AS_STRING(self.latest), count) != 0:
            self.latest = (<char*>values)[:count]
        return self.latest


@cython.final
cdef class ThreadMemory:
    """The first `size` bytes of an exported variable. Raises LookupError if no loaded library has it."""
    cdef bytes library, symbol, latest
    cdef const char* address
    cdef uint64_t thread

    def __cinit__(self, bytes library not None, bytes symbol not None, Py_ssize_t size):
        find(library, symbol)
        self.library, self.symbol, self.latest = library, symbol, bytes(size)

    @cython.always_allow_keywords(False)
    def read(self):
        """The calling thread's."""
        cdef Py_ssize_t size = len(self.latest)
        if self.address == NULL or self.thread != current_thread:
            self.address, self.thread = <const char*>find(self.library, self.symbol), current_thread
        if memcmp(self.address, PyBytes_AS_STRING(self.latest), size) != 0:
            self.latest = self.address[:size]
        return self.latest
