cimport cython

from cuda_graphkit._driver.api cimport CUstream, cu
from cuda_graphkit.cache.replay._copies cimport Copier
from cuda_graphkit.cache.replay._inputs cimport InputCopies
from cuda_graphkit.cache.replay._stream_lock cimport StreamLock
from cuda_graphkit.graph._exec cimport GraphExec, is_recording


@cython.final
cdef class Program:
    cdef readonly StreamLock lock
    cdef GraphExec executable
    cdef readonly bint is_retired
    cdef bint is_plain, switches_stream, waits, returns_its_output, allocates_late
    cdef Copier copier
    cdef tuple preconditions, uploads, before_launch, written, outputs
    cdef InputCopies inputs
    cdef object ordering, note_writes, finish, constant_result
    # Last, because fields are cleared in order and borrowed results lie in its memory.
    cdef readonly object holder

    cdef object run(self, tuple operands)
    cdef bint fits(self, tuple operands) except -1
    cdef int report_writes(self, tuple operands) except -1


cdef object NOT_LAUNCHED, MISPLACED


cdef inline bint launch_plainly(Program program) noexcept:
    """The fast path, for a program that is only a launch on a free stream. Return False if nothing ran."""
    cdef CUstream stream = <CUstream>program.lock.stream
    cdef int capturing = 0
    if not program.is_plain or program.lock.depth or program.is_retired or is_recording():
        return False
    if stream != NULL:
        cu.cuStreamIsCapturing(stream, &capturing)
    if capturing:
        return False
    program.lock.depth, program.lock.holder = 1, 0
    cdef void* executable = program.executable.pointer
    with nogil:
        status = cu.cuGraphLaunch(executable, stream)
    program.executable._launches += status == 0
    if program.lock.waiters:
        program.lock.leave()
    else:
        program.lock.depth = 0
    return status == 0


cdef inline object run_program(Program program, tuple operands):
    if not launch_plainly(program):
        return program.run(operands)
    if program.written is not None:
        program.report_writes(operands)
    return program.constant_result
