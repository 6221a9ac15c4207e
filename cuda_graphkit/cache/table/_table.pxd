cimport cython
from libc.stdint cimport uint64_t

from cuda_graphkit.cache.guards._guards cimport Guards
from cuda_graphkit.cache.replay._program cimport Program


@cython.final
cdef class Entry:
    cdef public Program program
    cdef readonly Guards guards, bypass_guards
    cdef readonly object info
    cdef public object key, weak_references, segmented, trial
    cdef public uint64_t structure, location, last_used, replays
    cdef public uint64_t libraries
    cdef public int device
    cdef public bint is_bindable, is_on_trial
    cdef object __weakref__


@cython.final
cdef class KeyState:
    cdef readonly uint64_t generation
    cdef readonly Entry bound
    cdef tuple bound_operands
    cdef object bound_objects
    cdef public Entry recent
    cdef readonly dict groups
    cdef public uint64_t unnamed_positions
    cdef public uint64_t skips_left
    cdef public bint skips_until_success
    cdef readonly object history
    cdef public object backoff, submodules

    cpdef void bind(self, uint64_t generation, Entry entry, tuple operands, object objects) noexcept
    cpdef void unbind(self) noexcept


@cython.final
cdef class Table:
    cdef readonly dict states
    cdef object recent_key
    cdef KeyState recent_state
    cdef public uint64_t clock, misses_since_progress
    cdef public uint64_t eager, captures, updates, checked_replays, bypassed_replays
    cdef public uint64_t evictions, failures, audits

    cdef KeyState find(self, object key)
    cdef void remember(self, object key, KeyState state) noexcept
