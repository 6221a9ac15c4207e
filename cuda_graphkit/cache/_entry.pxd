cimport cython
from cpython.pythread cimport PyThread_type_lock
from libc.stdint cimport uint64_t

from cuda_graphkit._driver.api cimport CUstream, cu
from cuda_graphkit.cache._words cimport Signature
from cuda_graphkit.graph._exec cimport GraphExec, is_recording


@cython.final
cdef class Lane:
    cdef readonly uint64_t stream
    cdef public object side_stream
    cdef readonly list eager_threads
    cdef PyThread_type_lock turn
    cdef long holder
    cdef int depth, waiters
    cdef bint turn_is_offered
    cdef object __weakref__

    cdef void enter(self) noexcept
    cdef void leave(self) noexcept


@cython.final
cdef class Entry:
    cdef public bytes key, staged_key
    cdef public Lane lane
    cdef public GraphExec executable
    cdef public object slot_key, watchers
    cdef public bint alive
    cdef public uint64_t last_used, replays, libraries, size
    cdef public int device

    # What a launch involves besides the graph.
    cdef public object before_launch, on_written, constant_result, build_result
    cdef public tuple written, staged, other_arrays, rebound_offsets
    cdef public bint result_uses_inputs, switches_stream

    # Last, because fields are cleared in order and the results above lie in its memory.
    cdef public object holdings
    cdef object __weakref__

    cdef object launch(self, Signature signature, tuple bound_values)
    cdef object launch_with_extras(self, Signature signature, tuple bound_values)


@cython.final
cdef class Slot:
    cdef readonly uint64_t generation
    cdef readonly Entry bound
    cdef tuple bound_values
    cdef object bound_call
    cdef public Entry recent
    cdef readonly dict entries
    cdef public uint64_t staged_positions
    cdef public frozenset staged_names
    cdef public tuple rebinding
    cdef public object history

    cpdef void bind(self, uint64_t generation, Entry entry, Signature signature, object call) noexcept
    cpdef void unbind(self) noexcept


cdef object NOT_LAUNCHED

cdef int note_writes(Entry entry, Signature signature, tuple bound_values) except -1


cdef inline bint launch_plainly(Entry entry) noexcept:
    """Launch an entry that needs no other work enqueued, if nothing is in the way. False: nothing ran."""
    cdef CUstream stream = <CUstream>entry.lane.stream
    cdef int capturing = 0
    if (
        entry.staged is not None or entry.before_launch is not None or entry.build_result is not None
        or entry.lane.depth or not entry.alive or is_recording()
    ):
        return False
    if stream != NULL:
        cu.cuStreamIsCapturing(stream, &capturing)
    if capturing:
        return False
    entry.lane.depth, entry.lane.holder = 1, 0
    cdef void* executable = entry.executable.pointer
    with nogil:
        status = cu.cuGraphLaunch(executable, stream)
    entry.executable._launches += status == 0
    if entry.lane.waiters:
        entry.lane.leave()
    else:
        entry.lane.depth = 0
    return status == 0
