# cython: boundscheck=False, wraparound=False
"""A graph's launch, and the steps around it."""

cimport cython
from cpython.long cimport PyLong_AsSsize_t
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport uint64_t

from cuda_graphkit._driver.api cimport CUresult, CUstream, check, copy_on_stream, cu
from cuda_graphkit.cache.state._arrays cimport ArrayReader
from cuda_graphkit.cache.replay._copies cimport Copies
from cuda_graphkit.cache.replay._inputs cimport InputCopies
from cuda_graphkit.cache.replay._stream_lock cimport StreamLock
from cuda_graphkit.graph._exec cimport is_recording, recorders

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.state._ambient import call_on_stream
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused


cdef extern from "Python.h":
    object PyObject_CallOneArg(object, object)

NOT_LAUNCHED, MISPLACED = object(), object()

# A pure call with this many outputs allocates them after the launch, so that the device does not wait.
cdef Py_ssize_t MANY_OUTPUTS = 8

FREED = Refusal(Kind.FREED, "memory or code that its graph used has been freed")
OVERLAP = Refusal(Kind.MISPLACED, "an array that moves overlaps memory that it uses in place")
UNAVAILABLE = Refusal(Kind.DRIVER, "its graph was evicted or busy before its first launch")


class NotLaunched(Refused):
    """The call has had no effect yet: its graph did not run, or has left nothing behind."""


@cython.final
cdef class Output:
    """A temporary that a replay copies out, into a new array from `allocate`."""
    cdef object allocate
    cdef ArrayReader reader
    cdef uint64_t address, size

    def __cinit__(self, allocate, uint64_t address, uint64_t size):
        self.allocate, self.address, self.size = allocate, address, size


@cython.final
cdef class Program:
    """Runs the Steps of steps.py on the operands that the guards found. It owns the graph's resources."""

    def __cinit__(self, StreamLock lock not None, holder, steps):
        self.lock, self.holder, self.executable = lock, holder, holder.resources.executables[steps.segment]
        self.preconditions, self.before_launch = tuple(steps.preconditions), tuple(steps.before_launch)
        self.inputs = InputCopies(steps.inputs, steps.fixed_memory) if steps.inputs else None
        self.ordering, self.uploads = steps.ordering, tuple(steps.uploads)
        self.written, self.note_writes = tuple(steps.written) or None, steps.note_writes
        self.outputs = tuple([Output(*each) for each in steps.outputs])
        self.finish, self.constant_result = steps.finish, steps.constant_result
        self.returns_its_output = self.finish is None and len(self.outputs) == 1
        self.allocates_late = steps.is_pure and len(self.outputs) >= MANY_OUTPUTS
        self.switches_stream, self.waits = steps.switches_stream, steps.waits
        self.copier.few_kernel, self.copier.many_kernel = steps.copy_kernels
        self.copier.first_node, self.copier.last_node, self.copier.table = steps.copy_nodes
        self.is_plain = not (
            self.preconditions or steps.inputs or self.uploads or self.before_launch
            or self.outputs or self.finish or self.waits or self.ordering
        )

    def launch_first(self, tuple operands):
        """Launch at the end of the capture, which still holds the stream's lock."""
        result = launch(self, operands)
        if result is MISPLACED:
            raise NotLaunched(OVERLAP)
        return result

    def launch(self, tuple operands):
        """Replay on `operands`, and return the result. Raises NotLaunched if nothing ran."""
        result = self.run(operands)
        if result is MISPLACED or result is NOT_LAUNCHED:
            raise NotLaunched(OVERLAP if result is MISPLACED else UNAVAILABLE)
        return result

    def retire(self):
        """Forbid further launches, so that the executable can be updated for another graph."""
        self.is_retired = True

    cdef object run(self, tuple operands):
        """Return the result of a replay, or a sentinel if nothing ran.

        NOT_LAUNCHED means that the program is retired or its stream is being captured. MISPLACED means that
        the arrays do not fit the static inputs.
        """
        cdef int capturing = 0
        self.lock.enter()
        try:
            if self.lock.stream:  # the default stream cannot be captured
                cu.cuStreamIsCapturing(<CUstream>self.lock.stream, &capturing)
            if capturing or self.is_retired:
                return NOT_LAUNCHED
            if self.switches_stream:
                return call_on_stream(self.lock.stream, _check_and_launch, self, operands)
            return check_and_launch(self, operands)
        finally:
            self.lock.leave()

    cdef bint fits(self, tuple operands) except -1:
        """Return whether the arrays to copy in are aligned and overlap as they did in the capture."""
        return self.inputs is None or self.inputs.plan(operands, Copies.__new__(Copies))

    cdef int report_writes(self, tuple operands) except -1:
        cdef Py_ssize_t position
        if len(self.written) == len(operands):
            PyObject_CallOneArg(self.note_writes, operands)
            return 0
        cdef tuple arrays = PyTuple_New(len(self.written))
        for position in range(len(self.written)):
            array = operands[PyLong_AsSsize_t(self.written[position])]
            Py_INCREF(array)
            PyTuple_SET_ITEM(arrays, position, array)
        PyObject_CallOneArg(self.note_writes, arrays)
        return 0


def _check_and_launch(Program program, tuple operands):
    return check_and_launch(program, operands)


cdef object check_and_launch(Program self, tuple operands):
    for still_lives in self.preconditions:
        try:
            is_alive = still_lives()
        except Exception as error:
            raise NotLaunched(Refusal.for_error(error)) from error
        if not is_alive:
            raise NotLaunched(FREED)
    return launch(self, operands)


cdef object launch(Program self, tuple operands):
    cdef Copies copies = Copies.__new__(Copies), for_nodes
    cdef list arrays
    # All that can fail comes first, while the call can still run eagerly instead.
    try:
        if self.inputs is not None and not self.inputs.plan(operands, copies):
            return MISPLACED
        if self.ordering is not None:
            self.ordering.before(operands)
        if not self.allocates_late:
            arrays = allocate_outputs(self, copies)
        if self.uploads:
            upload(self, operands)
        if self.copier.first_node:
            # A repro starts from the static inputs' memory, and has the graph's own idle nodes.
            for_nodes = Copies.__new__(Copies) if is_recording() else copies
            for_nodes.hand_to_nodes(&self.copier, self.executable.pointer)
        copies.enqueue(&self.copier, self.lock.stream, False)
        for prepare in self.before_launch:
            prepare()
        launch_graph(self)
        if self.allocates_late:
            arrays = allocate_outputs(self, copies)
    except NotLaunched:
        raise
    except Exception as error:
        raise NotLaunched(Refusal.for_error(error)) from error

    copies.enqueue(&self.copier, self.lock.stream, True)
    if self.ordering is not None:
        self.ordering.after(operands)
    if self.waits:
        calls.call("cuStreamSynchronize", self.lock.stream)
    if self.written is not None:
        self.report_writes(operands)
    if self.finish is not None:
        return self.finish(operands, arrays)
    return arrays[0] if self.returns_its_output else self.constant_result


cdef int upload(Program self, tuple operands) except -1:
    cdef bint is_pinned = False
    for operand, describe, offset, address, size in self.uploads:
        source = describe(operands[operand]).address + offset
        copy_on_stream(address, source, size, self.lock.stream)
        is_pinned |= <bint>buffer_id(source)
    # The driver has taken pageable bytes by now. Pinned ones it reads later, when they may have changed.
    if is_pinned:
        calls.call("cuStreamSynchronize", self.lock.stream)
    return 0


cdef inline list allocate_outputs(Program self, Copies copies):
    return [allocate_output(<Output>output, copies) for output in self.outputs]


cdef object allocate_output(Output output, Copies copies):
    array = output.allocate()
    if output.size:
        if output.reader is None:
            output.reader = rule_of(array).reader
        copies.add_flat(output.reader.address_of(array), output.address, 0, output.size, 16)
    return array


cdef int launch_graph(Program self) except -1:
    if not is_recording():
        return enqueue_graph(self)
    self.holder.resources.described_graphs()
    with recorders[len(recorders) - 1].launching(self.executable, self.lock.stream):
        enqueue_graph(self)
    return 0


cdef int enqueue_graph(Program self) except -1:
    cdef CUresult status
    cdef void* executable = self.executable.pointer
    cdef CUstream stream = <CUstream>self.lock.stream
    with nogil:
        status = cu.cuGraphLaunch(executable, stream)
    self.executable._launches += status == 0
    return check(status, "cuGraphLaunch")
