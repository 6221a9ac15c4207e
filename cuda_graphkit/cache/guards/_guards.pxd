cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint64_t, uintptr_t

from cuda_graphkit.cache.state._call cimport Arguments
from cuda_graphkit.cache.guards._kinds cimport Edge, Guard
from cuda_graphkit.cache.guards._shortcuts cimport Shortcuts


cpdef enum Fault:
    NONE
    BUSY        # another thread is in the middle of these guards
    CONTEXT
    STREAM
    SIGNATURE
    CLASS
    SIZE
    VALUE
    NEW_NAME
    ORDER
    OBJECT
    ALIAS
    UNREADABLE


@cython.final
cdef class Guards:
    cdef Guard* guards
    cdef Edge* edges
    cdef PyObject** registers
    cdef int32_t* group_of
    cdef Shortcuts shortcuts
    cdef Py_ssize_t guard_count, edge_count, register_count, argument_count, operand_count
    cdef tuple keywords, must_not_alias, operands
    cdef list roots, held, deferred, everything, objects
    cdef dict seen_keys  # owns each guard's `seen_keys`
    cdef set reloaded_groups
    cdef readonly frozenset names
    cdef object mode_switches
    cdef bint is_busy, is_diagnosing
    cdef public bint checks_place
    cdef public uint64_t context, libraries, thread
    cdef public uintptr_t stream
    cdef public int device
    cdef readonly Fault fault
    cdef Py_ssize_t failed_guard, failed_edge
    cdef object found
    cdef readonly object listing

    cdef tuple check(self, object function, Arguments* arguments, list everything)
    cdef bint is_in_place(self, Arguments* arguments) except -1
