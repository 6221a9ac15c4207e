from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream, cu


cdef int current_stream(uint64_t libraries, int device, CUstream* result) except -1
cdef bint is_current_everywhere(uintptr_t stream) except -1


cdef inline uint64_t current_context() noexcept:
    """Return a nonzero ID of the current context, or 0 if this thread has none yet."""
    cdef unsigned long long context = 0
    return context + 1 if cu.cuCtxGetId(NULL, &context) == 0 else 0
