"""Reads a library's thread-local variable, for a tenth of what its getters cost."""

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


@cython.final
cdef class ThreadMemory:
    """The first `size` bytes of an exported variable. Raises LookupError if no loaded library has it."""
    cdef void* library
    cdef bytes symbol, latest
    cdef const char* address
    cdef uint64_t thread

    def __cinit__(self, bytes library not None, bytes symbol not None, Py_ssize_t size):
        self.library, self.symbol, self.latest = dlopen(library, RTLD_LAZY | RTLD_NOLOAD), symbol, bytes(size)
        if self.library == NULL or dlsym(self.library, symbol) == NULL:
            raise LookupError(f"{library.decode()} is not loaded, or lacks {symbol.decode()}")

    @cython.always_allow_keywords(False)
    def read(self):
        """The calling thread's."""
        cdef Py_ssize_t size = len(self.latest)
        if self.address == NULL or self.thread != current_thread:
            self.address, self.thread = <const char*>dlsym(self.library, self.symbol), current_thread
        if memcmp(self.address, PyBytes_AS_STRING(self.latest), size) != 0:
            self.latest = self.address[:size]
        return self.latest
