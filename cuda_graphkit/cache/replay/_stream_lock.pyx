"""Keeps other threads' work off a stream while it is captured, and between a launch and its copies."""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
)
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache.state._ambient cimport current_stream
from cuda_graphkit.cache.state._call cimport Arguments, Call, invoke
from cuda_graphkit.graph._stream cimport read_stream

import time
import weakref

from cuda_graphkit.graph._stream import PER_THREAD_STREAM

cdef double LONGEST_WAIT = 0.01

cdef object locks = weakref.WeakValueDictionary()
cdef list eager_runs = []  # (stream, thread)
cdef StreamLock claimed = None  # the lock of the capture that is under way


@cython.final
cdef class StreamLock:
    """A reentrant lock. The GIL guards its fields, so only a thread that has to wait takes a real lock."""

    def __cinit__(self, uint64_t stream):
        self.stream, self.turn = stream, PyThread_allocate_lock()
        if self.turn == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.turn, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.turn != NULL:
            PyThread_free_lock(self.turn)

    def __enter__(self):
        """Claim the stream for a capture. Return False if another thread's eager run does not end soon.

        That run may be waiting for this thread, so a longer wait could deadlock.
        """
        global claimed
        self.enter()
        claimed = self
        thread, deadline = PyThread_get_thread_ident(), time.monotonic() + LONGEST_WAIT
        while any([run[0] == self.stream and run[1] != thread for run in eager_runs]):
            if time.monotonic() > deadline:
                return False
            time.sleep(1e-4)
        return True

    def __exit__(self, *exception):
        global claimed
        claimed = None
        self.leave()

    def holding(self, function, /, *args):
        self.enter()
        try:
            return function(*args)
        finally:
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


def lock_for(context, stream):
    """Return the lock of a stream. The caller holds the capture lock."""
    key = context, stream, PyThread_get_thread_ident() if stream == PER_THREAD_STREAM else 0
    return locks.setdefault(key, StreamLock(stream))


cdef object begin_eager_run(PyObject* named):
    """Wait for any capture of the stream, and register the run in `eager_runs`.

    Holding the lock throughout would deadlock a function that waits for another thread's cached calls.
    """
    cdef CUstream stream = NULL
    cdef StreamLock lock
    if named != <PyObject*>None:
        read_stream(<object>named, &stream)
    else:
        try:
            current_stream(0, -1, &stream)
        except Exception:  # an adapter's failure, which also keeps any capture from starting
            return None
    if stream == NULL:  # which is never captured
        return None
    run = <uintptr_t>stream, PyThread_get_thread_ident()
    lock = claimed
    if lock is not None and lock.stream == <uintptr_t>stream:
        lock.enter()
        lock.leave()
    eager_runs.append(run)
    return run


cdef object run_eagerly(object function, Arguments* arguments):
    run = begin_eager_run(arguments.stream)
    try:
        return invoke(function, arguments)
    finally:
        if run is not None:
            eager_runs.remove(run)


def eagerly(Call call, runner=None):
    """Run the call on its stream: directly, or as `runner(function, args, kwargs)`."""
    run = begin_eager_run(<PyObject*>call.stream)
    try:
        return call.through(runner)
    finally:
        if run is not None:
            eager_runs.remove(run)
