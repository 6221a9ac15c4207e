"""Notices any access by the host to some pages, whatever code makes it, by forbidding them for a while."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t


cdef extern from "cache/capture/seals.h":
    ctypedef struct Seal:
        char* first
        size_t size
        const char* contents
        size_t contents_size
        int faults

    int gk_seal(Seal*, size_t)
    void gk_unseal()


@cython.final
cdef class Seals:
    """Each of `ranges` is (address, size, source, source's size), and takes whole pages.

    Pages that are touched get the bytes of `source`, unless that is 0, and the access goes on.
    Only one can be entered at a time, which the capture lock sees to.
    """
    cdef Seal* seals
    cdef size_t count

    def __cinit__(self, list ranges):
        self.seals = <Seal*>PyMem_Malloc((len(ranges) + 1) * sizeof(Seal))
        if self.seals == NULL:
            raise MemoryError
        for address, size, source, source_size in ranges:
            self.seals[self.count] = Seal(
                <char*><uintptr_t>address, size, <char*><uintptr_t>source, source_size, 0
            )
            self.count += 1

    def __dealloc__(self):
        PyMem_Free(self.seals)

    def __enter__(self):
        if gk_seal(self.seals, self.count) != 0:
            PyErr_SetFromErrno(OSError)

    def __exit__(self, *exception):
        gk_unseal()

    def faults(self):
        """For each range 0 if it is untouched. A small one that has no source has 1 if it was only read."""
        return [self.seals[index].faults for index in range(self.count)]
