from libc.stdint cimport uint64_t

cdef enum HandleKind:
    GRAPH
    EXECUTABLE
    NODE

cdef bint ids_are_loaded() noexcept
cdef int read_id(HandleKind kind, void* handle, uint64_t* result) except -1
cdef int read_local_id(void* node, unsigned int* result) except -1
