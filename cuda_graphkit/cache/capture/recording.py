"""Runs a function once under capture, with every library taking part, and unwinds if that fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.stream_guard import StreamGuard
from cuda_graphkit.cache.memory.leases import Lease
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph._capture import OpenCapture
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.interop.duties import Scope


def record(
    body: Callable[[], Any], stream: int, lease: Lease, guard: StreamGuard, begin_guard: Callable[[], None]
) -> tuple[Any, Exception | None]:
    """Give the lease its graph, and return the function's result or else its exception.

    Raises Refused if the capture failed.
    """
    scopes: Sequence[Scope] = list(lease.scopes.values())
    with ExitStack() as stack:
        stack.enter_context(interop.on_stream(stream))
        for scope in scopes:
            scope.redirect(stack)
            stack.callback(scope.end)
        if not any(scope.begin() for scope in scopes):
            calls.begin_capture(stream)
        opened = _open(stream)
        try:
            outcome = _run_guarded(body, stream, guard, begin_guard)
        except BaseException:
            opened.abandon()
            raise
        try:
            lease.graph = opened.end()
        except CaptureError as error:
            raise Refused(failures.refusal_for_capture(error)) from error
        return outcome


def _open(stream: int) -> OpenCapture:
    try:
        return OpenCapture(stream)
    except BaseException:
        failed, graph = calls.bindings().cuStreamEndCapture(stream)
        if not failed:
            calls.bindings().cuGraphDestroy(graph)
        raise


def _run_guarded(
    body: Callable[[], Any], stream: int, guard: StreamGuard, begin_guard: Callable[[], None]
) -> tuple[Any, Exception | None]:
    try:
        begin_guard()
        try:
            result = body()
        except Exception as error:
            guard.end()
            if guard.has_caught or not capturing_graph(stream) or failures.is_from_capturing(error):
                raise Refused(failures.refusal_for_exception(error, guard.has_caught)) from error
            return None, error
    finally:
        guard.end()
    if guard.has_caught:
        raise Refused(failures.ESCAPED)
    return result, None
