# cython: boundscheck=False, wraparound=False
"""A cached graph and its launch, the state of one key, and the lock of one stream."""

cimport cython
from cpython.long cimport PyLong_AsSsize_t
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t

from cuda_graphkit._driver.api cimport CUresult, CUstream, copy_on_stream, cu, error_for
from cuda_graphkit.cache._words cimport ARRAY_STAGED, Signature
from cuda_graphkit.graph._exec cimport is_recording, recorders

from cuda_graphkit import interop
from cuda_graphkit.interop.base import Uncacheable


cdef extern from "Python.h":
    object PyObject_CallOneArg(object, object)

NOT_LAUNCHED = object()


class LaunchFailed(Exception):
    """The graph did not run, so the call has had no effect yet. ``__cause__`` is the driver's error."""


@cython.final
cdef class Lane:
    """A stream's reentrant lock: no thread's work may land inside another's capture or copy of results.

    The GIL guards its fields, so only a thread that has to wait pays for a real lock.
    """

    def __cinit__(self, uint64_t stream):
        self.stream, self.turn, self.eager_threads = stream, PyThread_allocate_lock(), []
        if self.turn == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.turn, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.turn != NULL:
            PyThread_free_lock(self.turn)

    def __enter__(self):
        self.enter()

    def __exit__(self, *exception):
        self.leave()

    cdef void enter(self) noexcept:
        cdef long thread = PyThread_get_thread_ident()
        while self.depth and self.holder != thread:
            self.waiters += 1
            with nogil:
                PyThread_acquire_lock(self.turn, WAIT_LOCK)
            self.waiters -= 1
            self.turn_is_offered = False
        self.holder = thread
        self.depth += 1

    cdef void leave(self) noexcept:
        self.depth -= 1
        if self.depth == 0 and self.waiters and not self.turn_is_offered:
            self.turn_is_offered = True
            PyThread_release_lock(self.turn)


@cython.final
cdef class Entry:
    """One variant of one key."""

    def launch_first(self, Signature signature):
        """The launch that follows the capture. The caller holds the lane."""
        return self.launch_with_extras(signature, None)

    cdef object launch(self, Signature signature, tuple bound_values):
        """Replay and return the result, or NOT_LAUNCHED if the entry is gone or its stream is capturing.

        Under a bound generation, `bound_values` stands in for the signature's values.
        """
        cdef int capturing = 0
        self.lane.enter()
        try:
            if self.lane.stream:  # the default stream cannot be captured
                cu.cuStreamIsCapturing(<CUstream>self.lane.stream, &capturing)
            if capturing or not self.alive:
                return NOT_LAUNCHED
            if self.switches_stream:
                with interop.on_stream(self.lane.stream):
                    return self.launch_with_extras(signature, bound_values)
            return self.launch_with_extras(signature, bound_values)
        finally:
            self.lane.leave()

    cdef object launch_with_extras(self, Signature signature, tuple bound_values):
        cdef CUstream stream = <CUstream>self.lane.stream
        cdef void* executable = self.executable.pointer
        if self.staged is not None:
            addresses = staged_addresses(self, signature)
            if bound_values is not None:
                bound_values = with_staged_values(self, signature, bound_values)
            copy_staged(self, addresses, True)
        if self.before_launch is not None:
            self.before_launch()

        if is_recording():
            self.holdings.remains.declare_tensors()
            with recorders[len(recorders) - 1].launching(self.executable, self.lane.stream):
                launch_graph(executable, stream)
        else:
            launch_graph(executable, stream)
        self.executable._launches += 1

        if self.staged is not None:
            # Nothing tells us whether a kernel wrote to its input.
            copy_staged(self, addresses, False)
        if self.written is not None:
            note_writes(self, signature, bound_values)
        if self.build_result is None:
            return self.constant_result
        if not self.result_uses_inputs:
            return self.build_result()
        return self.build_result(signature.values() if bound_values is None else bound_values)


cdef inline int launch_graph(void* executable, CUstream stream) except -1:
    cdef CUresult status
    with nogil:
        status = cu.cuGraphLaunch(executable, stream)
    if status != 0:
        raise LaunchFailed from error_for(status, "cuGraphLaunch")
    return 0


cdef int note_writes(Entry entry, Signature signature, tuple bound_values) except -1:
    cdef Py_ssize_t position, index
    cdef tuple written = entry.written, arrays = PyTuple_New(len(written))
    for position in range(len(written)):
        index = PyLong_AsSsize_t(written[position])
        array = <object>signature.references[index].value if bound_values is None else bound_values[index]
        Py_INCREF(array)
        PyTuple_SET_ITEM(arrays, position, array)
    PyObject_CallOneArg(entry.on_written, arrays)
    return 0


cdef list staged_addresses(Entry entry, Signature signature):
    cdef list addresses = []
    cdef list taken = list(entry.other_arrays)
    cdef uint64_t address, size, first, end
    for index in range(signature.reference_count):
        if signature.references[index].role == ARRAY_STAGED:
            address, size = signature.references[index].address, entry.staged[len(addresses)][2]
            for first, end in taken:
                if address < end and first < address + size:
                    raise Uncacheable("an array named in copy_inputs overlaps another array. Pass a copy")
            taken.append((address, address + size))
            addresses.append(address)
    return addresses


cdef tuple with_staged_values(Entry entry, Signature signature, tuple bound_values):
    cdef list values = list(bound_values)
    # As an int: whether Cython can convert another module's enum depends on the order of the build.
    for (index, _, _), (_, _, array) in zip(entry.staged, signature.find(<int>ARRAY_STAGED)):
        values[index] = array
    return tuple(values)


cdef int copy_staged(Entry entry, list addresses, bint inward) except -1:
    cdef uint64_t outer, inner, size
    for position in range(len(addresses)):
        outer = addresses[position]
        _, inner, size = entry.staged[position]
        copy_on_stream(inner if inward else outer, outer if inward else inner, size, entry.lane.stream)
    return 0


@cython.final
cdef class Slot:
    """One key: its variants, and the generation that is bound to one of them."""

    def __cinit__(self):
        self.entries, self.rebinding = {}, ()

    cpdef void bind(self, uint64_t generation, Entry entry, Signature signature, object call) noexcept:
        # A bypass looks at nothing, so all that the graph uses must outlive the promise.
        released = self.bound_values, self.bound_call
        values = signature.values()
        if entry.alive:
            self.generation, self.bound, self.bound_values, self.bound_call = generation, entry, values, call
        del released  # last, since it can run any code

    cpdef void unbind(self) noexcept:
        self.generation = 0
        self.bound = self.bound_values = self.bound_call = None
