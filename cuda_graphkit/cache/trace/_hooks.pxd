cdef int tracing_threads

cdef bint is_this_thread_traced() noexcept


cdef inline bint is_tracing() noexcept:
    return tracing_threads != 0 and is_this_thread_traced()
