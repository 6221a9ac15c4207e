"""Labels: names for the nodes that a stretch of code adds to a capture."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

from cuda_graphkit import interop
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph._annotations import Mark, annotations_of, foreign_marks
from cuda_graphkit.graph._graph import count_nodes, id_at
from cuda_graphkit.graph._stream import capturing_graph, is_being_captured, stream_handle

P = ParamSpec("P")
R = TypeVar("R")


class Entered:
    """One entry into a label."""

    __slots__ = ("label", "marks", "streams")

    def __init__(self, label: label, streams: list[int]) -> None:
        self.label, self.streams = label, streams
        self.marks: dict[int, tuple[list[Mark], Mark]] = {}  # by id() of the graph's list of marks

    def mark(self, marks: list[Mark], start: int) -> None:
        if id(marks) not in self.marks:
            marks.append(Mark(self.label.name, self.label.metadata, start))
            self.marks[id(marks)] = marks, marks[-1]


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.labels: list[Entered] = []
        self.captures: dict[int, Any] = {}  # our own open captures: graph address -> OpenCapture


state = ThreadState()


def _capturing_graphs(streams: list[int]) -> dict[int, list[Mark]]:
    # The driver may already have dropped the graph of an invalidated capture.
    own = {address: each for address, each in state.captures.items() if capturing_graph(each.stream)}
    found = {address: annotations_of(each.graph).marks for address, each in own.items()}
    for stream in streams:
        if (address := capturing_graph(stream)) and address not in found:
            try:
                found[address] = foreign_marks(id_at(address))
            except UnavailableError as error:  # a missing label is no reason to break a capture
                warnings.warn(
                    f"Another library's graph stays unlabelled. {error}", RuntimeWarning, stacklevel=1
                )
    return found


def _capturing_streams(candidates: Iterable[object]) -> list[int]:
    return [handle for each in candidates if (handle := stream_handle(each)) and is_being_captured(handle)]


def inherit_labels(graph: Any) -> None:
    """A capture that begins inside labels lies wholly under them."""
    for entered in state.labels:
        entered.mark(annotations_of(graph).marks, 0)


class label:
    """Mark the nodes captured inside, as a context manager or a decorator. Labels nest.

    It finds our own captures, those on PyTorch's or CuPy's current stream, and those of a cuda.core
    builder or stream in a local variable or argument. For any other, pass `stream`.
    """

    __slots__ = ("metadata", "name", "stream")

    def __init__(self, name: str, /, *, stream: object = None, **metadata: object) -> None:
        if not isinstance(name, str):
            raise TypeError(
                f"A label's name is a str, not a {type(name).__name__}. For modules, see label_modules."
            )
        self.name, self.stream, self.metadata = name, stream, metadata

    def __enter__(self) -> None:
        frame = sys._getframe(1)
        self._enter(lambda: frame.f_locals.values())

    def _enter(self, nearby: Callable[[], Iterable[object]]) -> None:
        labels = state.labels
        streams = _capturing_streams(interop.likely_streams(nearby) if self.stream is None else [self.stream])
        if labels and labels[-1].streams:
            streams = list({*streams, *labels[-1].streams})
        entered = Entered(self, streams)
        if streams or state.captures:
            for address, marks in _capturing_graphs(streams).items():
                for outer in labels:
                    outer.mark(marks, 0)
                entered.mark(marks, count_nodes(address))
        labels.append(entered)

    def __exit__(self, *exception: object) -> None:
        entered = state.labels.pop()
        if entered.marks:
            for address, marks in _capturing_graphs(entered.streams).items():
                if id(marks) in entered.marks:
                    entered.marks[id(marks)][1].stop = count_nodes(address)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        marker = self  # a cell named "self" would be taken for the function's bound object

        @functools.wraps(function)
        def labelled(*args: P.args, **kwargs: P.kwargs) -> R:
            marker._enter(lambda: (*args, *kwargs.values()))
            try:
                return function(*args, **kwargs)
            finally:
                marker.__exit__()

        return labelled


def label_modules(model: object) -> ExitStack:
    """Label each submodule's forward pass with its path, until the result is closed or its block ends."""
    for library in interop.libraries():
        if (undo := library.label_modules(model, label)) is not None:
            return undo
    raise TypeError(f"label_modules takes a torch.nn.Module, not a {type(model).__name__}.")
