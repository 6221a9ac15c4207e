from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit.graph._ids cimport HandleKind

cdef enum:
    LOWEST_ADDRESS = 0x10000


cdef class Resource:
    cdef void* pointer
    cdef uintptr_t address
    cdef HandleKind kind
    cdef bint owned
    cdef public bint _is_lent  # by a cache, which alone may close it
    cdef bint capturing  # of a graph: the driver is still adding to it
    cdef bint stamped
    cdef uint64_t stamp
    cdef int calls_in_progress
    cdef Resource parent
    cdef list owners
    cdef object still_held
    cdef object __weakref__

    cdef void* live(self) except NULL
    cdef bint is_live(self) except -1
    cdef object identifier(self)
    cdef int forget(self) except -1
    cdef int release(self) except -1


cdef Resource created(type cls, HandleKind kind, void* pointer)
cdef Resource borrowed(type cls, HandleKind kind, void* pointer, Resource parent)
cdef Resource from_foreign(type cls, HandleKind kind, object address, object owner, bint take_ownership)
