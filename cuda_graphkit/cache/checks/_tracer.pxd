cdef int watching_threads

cdef bint is_this_thread_watched() noexcept


cdef inline bint is_watched() noexcept:
    return watching_threads != 0 and is_this_thread_watched()
