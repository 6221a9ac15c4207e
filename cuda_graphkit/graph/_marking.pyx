"""Finds the captures that a label lies in, and marks their nodes. Outside a capture it has to be quick."""

cimport cython
from libc.stdint cimport uintptr_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.graph._stream cimport is_being_captured, read_stream

import sys
import threading
import warnings

from cuda_graphkit import interop
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph._annotations import Mark, annotations_of, foreign_marks
from cuda_graphkit.graph._graph import count_nodes, id_at
from cuda_graphkit.graph._stream import capturing_graph


class ThreadState(threading.local):
    def __init__(self):
        self.labels = []
        self.captures = {}  # our own open captures: graph address -> OpenCapture


state = ThreadState()
captures_anywhere = {}
cdef dict modules = sys.modules
cdef Py_ssize_t modules_seen = 0
cdef tuple current_streams = (), passed_types = ()


@cython.final
@cython.internal
cdef class Entered:
    """A label that is open, with the marks that it has put on each graph."""
    cdef object label
    cdef list streams
    cdef dict marks  # by id() of the graph's list of marks

    cdef int mark(self, list marks, start) except -1:
        if self.marks is None:
            self.marks = {}
        if id(marks) not in self.marks:
            marks.append(Mark(self.label.name, self.label.metadata, start))
            self.marks[id(marks)] = marks, marks[-1]
        return 0


def enter_label(label, nearby):
    """Open a label. Streams are looked for in `nearby`, which is a frame or a tuple of arguments."""
    cdef list labels = state.labels
    cdef Entered entered = Entered.__new__(Entered)
    entered.label = label
    entered.streams = list((<Entered>labels[-1]).streams) if labels else []
    if label.stream is None:
        add_likely_streams(entered.streams, nearby)
    else:
        add_if_capturing(entered.streams, label.stream)
    if entered.streams or state.captures:
        for address, marks in capturing_graphs(entered.streams).items():
            for outer in labels:
                (<Entered>outer).mark(marks, 0)
            entered.mark(marks, count_nodes(address))
    labels.append(entered)


def leave_label():
    cdef Entered entered = (<list>state.labels).pop()
    if entered.marks is not None:
        for address, marks in capturing_graphs(entered.streams).items():
            if id(marks) in entered.marks:
                entered.marks[id(marks)][1].stop = count_nodes(address)


@cython.final
cdef class Span:
    """Labels the nodes that are captured between its creation and `end`, or none if `end` is not called."""
    cdef list streams, marks

    def __cinit__(self, labels):
        self.streams, self.marks = [], []
        add_likely_streams(self.streams, ())
        for address, marks in capturing_graphs(self.streams).items() if self.streams else ():
            start = count_nodes(address)
            own = [Mark(label.name, label.metadata, start, start) for label in labels]
            marks += own
            self.marks.append((address, own))

    def end(self):
        capturing = [capturing_graph(stream) for stream in self.streams]
        for address, marks in self.marks:
            if address in capturing:
                stop = count_nodes(address)
                for mark in marks:
                    mark.stop = stop


def inherit_labels(graph):
    """A capture that begins inside labels lies wholly under them."""
    for entered in state.labels:
        (<Entered>entered).mark(annotations_of(graph).marks, 0)


cdef int notice_imports() except -1:
    global modules_seen, current_streams, passed_types
    count, libraries = len(modules), interop.libraries()
    current_streams = tuple([library.current_stream for library in libraries if library.has_current_stream])
    passed_types = tuple([cls for library in libraries for cls in library.passed_stream_types])
    modules_seen = count
    return 0


cdef int add_likely_streams(list streams, nearby) except -1:
    if len(modules) != modules_seen:
        notice_imports()
    for current_stream in current_streams:
        if (stream := current_stream()) is not None:
            add_if_capturing(streams, stream)
    if passed_types:
        for value in nearby if type(nearby) is tuple else list(nearby.f_locals.values()):
            if is_one_of(type(value), passed_types) and not getattr(value, "is_closed", False):
                add_if_capturing(streams, value)
    return 0


cdef inline bint is_one_of(cls, tuple types) noexcept:
    for each in types:
        if each is cls:
            return True
    return False


cdef int add_if_capturing(list streams, stream) except -1:
    cdef CUstream handle
    read_stream(stream, &handle)
    if handle != NULL and is_being_captured(<uintptr_t>handle) and <uintptr_t>handle not in streams:
        streams.append(<uintptr_t>handle)
    return 0


cdef dict capturing_graphs(list streams):
    """The marks of each graph that is being captured, by its address."""
    # The driver may already have dropped the graph of an invalidated capture.
    found = {
        address: annotations_of(opened.graph).marks
        for address, opened in state.captures.items() if capturing_graph(opened.stream)
    }
    for stream in streams:
        if (address := capturing_graph(stream)) in captures_anywhere:  # autograd has threads of its own
            found[address] = annotations_of(captures_anywhere[address].graph).marks
        elif address and address not in found:
            try:
                found[address] = foreign_marks(id_at(address))
            except UnavailableError as error:  # a missing label is no reason to break a capture
                warnings.warn(f"Another library's graph stays unlabelled. {error}", RuntimeWarning)
    return found
