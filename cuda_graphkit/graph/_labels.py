"""Labels: names for the nodes that a stretch of code adds to a capture."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

from cuda_graphkit import interop
from cuda_graphkit.graph._marking import Span, enter_label, leave_label

P = ParamSpec("P")
R = TypeVar("R")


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
        enter_label(self, sys._getframe(1))

    def __exit__(self, *exception: object) -> None:
        leave_label()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        marker = self  # a cell named "self" would be taken for the function's bound object

        @functools.wraps(function)
        def labelled(*args: P.args, **kwargs: P.kwargs) -> R:
            enter_label(marker, (*args, *kwargs.values()))
            try:
                return function(*args, **kwargs)
            finally:
                leave_label()

        return labelled


def label_modules(model: object) -> ExitStack:
    """Label each submodule's work with its path, until the result is closed or its block ends.

    The kernels of its backward pass get the path and the word "backward".
    """
    for library in interop.libraries():
        if (undo := library.label_modules(model, label, Span)) is not None:
            return undo
    raise TypeError(f"label_modules takes a torch.nn.Module, not a {type(model).__name__}.")
