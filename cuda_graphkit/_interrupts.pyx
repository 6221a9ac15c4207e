"""Defers signal handlers while a stream, an allocator or a lock is half-way between two states.

Python runs a handler between any two bytecodes, so no `try` block written in Python is safe from one.
Compiled code has no such gaps, which is why the garbage collector is also paused from here.
"""

cimport cython
from posix.signal cimport sigaction, sigaction_t
from posix.unistd cimport getpid

import _signal
import gc
import os
import sys
import threading

cdef tuple SIGNALS = tuple(map(int, _signal.valid_signals()))
cdef object pause = None  # a token of the call that has paused the collector


def without_collector(function, /, *args):
    """Call `function` with the garbage collector paused. An interrupt cannot leave it paused."""
    global pause
    mine = object()
    if gc.isenabled():
        pause = mine
        gc.disable()
    try:
        return function(*args)
    finally:
        if pause is mine:
            resume_collector()


cpdef resume_collector():
    """End the pause early. User code that queries or sets the collector must see its true state."""
    global pause
    if pause is not None:
        pause = None
        gc.enable()


os.register_at_fork(after_in_child=resume_collector)  # The thread that paused it may not exist there.


def handler_of(int number):
    """Return the program's own Python handler for a signal, even while signals are deferred."""
    handler = _signal.getsignal(number)
    while type(handler) is InterruptsDeferred:
        handler = (<InterruptsDeferred>handler).handlers[number]
    return handler


cdef int swap_handler(int number, object handler) except -1:
    """Replace only the Python handler. `signal.signal` alone would drop a native handler and SA_RESTART."""
    cdef sigaction_t action
    sigaction(number, NULL, &action)
    try:
        _signal.signal(number, handler)
    finally:
        sigaction(number, &action, NULL)
    return 0


def within(enter, function, /, *args):
    """Call `function` inside the ExitStack that `enter` returns. An interrupt cannot leave it open."""
    stack = None
    try:
        with InterruptsDeferred():
            stack = enter()
        return function(*args)
    finally:
        if stack is not None:
            try:
                with InterruptsDeferred():
                    stack.close()
            except BaseException:  # A signal may have arrived just before the handlers were swapped.
                stack.close()
                raise


@cython.final
cdef class InterruptsDeferred:
    """A block in which Python's signal handlers run only within `allow`. Deferred ones run at its end."""
    cdef dict handlers
    cdef list pending
    cdef bint is_open
    cdef int process

    def __cinit__(self):
        self.handlers, self.pending, self.process = {}, [], getpid()

    def __enter__(self):
        if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
            return self
        try:
            for number in SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler):
                    self.handlers[number] = handler
                    swap_handler(number, self)
        except BaseException:  # raised by a handler that was not yet swapped
            self.restore(list(self.handlers))
            raise
        return self

    def __exit__(self, *exception):
        try:
            self.restore(list(self.handlers))
        finally:
            self.is_open = True  # Other code may have saved this handler, and may reinstall it later.
            self.deliver()

    def __call__(self, number, frame):
        if self.is_open or getpid() != self.process:  # In a forked child, the block may never end.
            return self.handlers[number](number, frame)
        self.pending.append(number)

    def allow(self, function, /, *args):
        """Call `function`, which can be interrupted as usual. Earlier signals wait for the block to end."""
        self.is_open = True
        try:
            return function(*args)
        finally:
            self.is_open = False

    cdef int restore(self, list numbers) except -1:
        if not numbers:
            return 0
        number = numbers.pop()
        try:
            if _signal.getsignal(number) is self:
                swap_handler(number, self.handlers[number])
        finally:
            self.restore(numbers)
        return 0

    cdef int deliver(self) except -1:
        while self.pending:
            number = self.pending.pop(0)
            self.handlers[number](number, sys._getframe())
        return 0
