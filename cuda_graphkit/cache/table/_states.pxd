cimport cython
from libc.stdint cimport uint64_t

from cuda_graphkit.cache.checks._guards cimport Guards
from cuda_graphkit.cache.replay._program cimport Program


@cython.final
cdef class Variant:
    cdef public Program program
    cdef readonly Guards guards, bypass_guards
    cdef readonly object origin
    cdef public object key, watchers, itinerary, trial
    cdef public uint64_t structure, location, last_used, replays
    cdef public uint64_t libraries
    cdef public int device
    cdef public bint is_bindable, is_on_trial
    cdef object __weakref__


@cython.final
cdef class KeyState:
    cdef readonly uint64_t generation
    cdef readonly Variant bound
    cdef tuple bound_operands
    cdef object bound_objects
    cdef public Variant recent
    cdef readonly dict groups
    cdef public uint64_t unnamed_positions
    cdef public uint64_t rest
    cdef public bint rests_until_a_return
    cdef readonly object history
    cdef public object backoff, submodules

    cpdef void bind(self, uint64_t generation, Variant variant, tuple operands, object objects) noexcept
    cpdef void unbind(self) noexcept


@cython.final
cdef class Table:
    cdef readonly dict states
    cdef object recent_key
    cdef KeyState recent_state
    cdef public uint64_t clock, fruitless
    cdef public uint64_t eager, captures, updates, checked_replays, bypassed_replays
    cdef public uint64_t evictions, failures, audits

    cdef KeyState find(self, object key)
    cdef void remember(self, object key, KeyState state) noexcept
