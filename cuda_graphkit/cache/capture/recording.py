"""Runs a function once under capture, with every library taking part, and unwinds if that fails."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.stream_guard import StreamGuard
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph._capture import OpenCapture
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.interop.synchronization import defer_synchronization


class Recording:
    """Gives the resources a graph for each segment."""

    def __init__(self, stream: int, resources: GraphResources, guard: StreamGuard) -> None:
        self.stream, self.resources, self.guard = stream, resources, guard
        self._scopes = list(resources.scopes.values())
        self._opened: OpenCapture | None = None

    def run(self, body: Callable[[], Any], begin_guard: Callable[[], None]) -> tuple[Any, Exception | None]:
        """The function's result or else its exception. Raises Refused if the capture failed."""
        with ExitStack() as stack:
            defer_synchronization(
                stack, [each for one in interop.libraries() for each in one.synchronizers()]
            )
            stack.enter_context(interop.on_stream(self.stream))
            for scope in self._scopes:
                scope.redirect(stack)
                stack.callback(scope.end)
            self._begin()
            try:
                outcome = self._run_guarded(body, begin_guard)
            except BaseException:
                if self._opened is not None:
                    self._opened.abandon()
                raise
            self._end()
            return outcome

    def cut(self, add_first_node: Callable[[], None]) -> None:
        """From inside the function: end one segment, and begin the next."""
        with calls.relaxed_capture_mode():
            self._end()
            self.guard.pause()
            for scope in self._scopes:
                scope.pause()
            self._begin()
            add_first_node()
            self.guard.resume(self.stream)

    def _begin(self) -> None:
        if not any(scope.begin() for scope in self._scopes):
            calls.begin_capture(self.stream)
        try:
            self._opened = OpenCapture(self.stream)
        except BaseException:
            failed, graph = calls.bindings().cuStreamEndCapture(self.stream)
            if not failed:
                calls.bindings().cuGraphDestroy(graph)
            raise

    def _end(self) -> None:
        opened, self._opened = self._opened, None
        try:
            if opened is None:
                raise CaptureError("The capture failed at a marked function.")
            self.resources.graphs.append(opened.end())
        except CaptureError as error:
            raise Refused(failures.refusal_for_capture(error)) from error

    def _run_guarded(
        self, body: Callable[[], Any], begin_guard: Callable[[], None]
    ) -> tuple[Any, Exception | None]:
        guard = self.guard
        try:
            begin_guard()
            try:
                result = body()
            except Refused:
                raise
            except Exception as error:
                guard.end()
                if guard.has_caught or not capturing_graph(self.stream) or failures.is_from_capturing(error):
                    raise Refused(failures.refusal_for_exception(error, guard.has_caught)) from error
                return None, error
        finally:
            guard.end()
        if guard.has_caught:
            raise Refused(failures.ESCAPED)
        return result, None
