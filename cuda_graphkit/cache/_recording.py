"""Runs a function once under capture, with every library taking part, and unwinds if that fails."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._gc import collector_paused
from cuda_graphkit.cache._dispatch import set_capturing_thread
from cuda_graphkit.cache._guard import guard_streams
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph import Graph
from cuda_graphkit.graph._capture import OpenCapture
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.interop.base import Scope

GPU_WORDS = re.compile(r"captur|cuda|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|out of memory", re.I)


def may_come_from_capturing(error: Exception) -> bool:
    """Libraries refuse many things under capture, without the driver hearing of it."""
    if isinstance(error, RuntimeError | MemoryError):
        return bool(GPU_WORDS.search(f"{type(error).__module__} {error}"))
    return bool(GPU_WORDS.search(type(error).__module__))


def record(
    body: Callable[[], Any], stream: int, scopes: list[Scope], guarded: set[int] | None
) -> tuple[Graph, Any, Exception | None]:
    """Return the graph, with the function's result or else its own exception. Raise if the capture failed."""
    with ExitStack() as stack:
        # A finaliser that frees device memory would invalidate the capture.
        stack.enter_context(collector_paused())
        stack.callback(set_capturing_thread, False)
        set_capturing_thread(True)
        stack.enter_context(interop.on_stream(stream))
        for scope in scopes:
            scope.redirect(stack)
            stack.callback(scope.end)
        if not any(scope.begin() for scope in scopes):
            calls.begin_capture(stream)
        return _run_captured(body, OpenCapture(stream), guarded)


def _run_captured(
    body: Callable[[], Any], opened: OpenCapture, guarded: set[int] | None
) -> tuple[Graph, Any, Exception | None]:
    result, raised = None, None
    try:
        if guarded is not None:
            guard_streams(opened.stream, guarded)
        try:
            result = body()
        except Exception as error:
            if may_come_from_capturing(error) or not capturing_graph(opened.stream):
                reason = str(error).partition("\n")[0]
                raise CaptureError(f"under capture it raised {type(error).__name__}: {reason}") from error
            raised = error
    except BaseException:
        opened.abandon()
        raise
    return opened.end(), result, raised
