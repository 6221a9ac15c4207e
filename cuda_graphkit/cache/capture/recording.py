"""Runs a function once under stream capture, with every library taking part, and unwinds if that fails."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.streams import Streams
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.graph._capture import OpenCapture
from cuda_graphkit.graph._stream import capturing_graph
from cuda_graphkit.interop.synchronization import defer_synchronization


class Recording:
    """Captures one graph for each segment into `resources`, and calls `on_segment` as each begins."""

    def __init__(self, streams: Streams, resources: GraphResources, on_segment: Callable[[], object]) -> None:
        self.streams, self.resources, self._on_segment = streams, resources, on_segment
        self.stream, self.has_stopped = streams.captured, False
        self._scopes = list(resources.scopes.values())
        self._opened: OpenCapture | None = None
        self._redirections, self._on_captured_stream = ExitStack(), ExitStack()
        self._has_returned = False

    def run(self, body: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Return the function's result or else its exception. Raises Refused if the capture failed."""
        self.streams.enter()
        try:
            with self._on_captured_stream, self._redirections as stack:
                self._on_captured_stream.enter_context(interop.on_stream(self.stream))
                defer_synchronization(
                    stack, [each for one in interop.libraries() for each in one.synchronizers()]
                )
                for scope in self._scopes:
                    scope.redirect(stack)
                    stack.callback(scope.end)
                stack.callback(self._abandon)
                self._begin()
                outcome = self._run_body(body)
                if not self.has_stopped:
                    self._end()
        finally:
            if not self.has_stopped:
                self.streams.external.rerecord_events(self.streams.launch)
        if not self._has_returned:
            self.streams.leave()
        return outcome

    def cut(self, between: Callable[[], object] = lambda: None) -> None:
        """End one segment and begin the next, from inside the function."""
        with calls.relaxed_capture_mode():
            self._end()
            for scope in self._scopes:
                scope.pause()
            between()
            self._begin()

    def stop(self) -> None:
        """End the capture from inside the function, so that the rest of the call runs eagerly."""
        self._end()
        self._redirections.close()
        self.streams.external.rerecord_events(self.streams.launch)
        self.streams.leave()
        self.has_stopped = True

    def return_to_launch_stream(self) -> None:
        """After `stop`, make the launch stream current again. Other captures may then use the spare one."""
        self._on_captured_stream.close()
        self._has_returned = True

    def node_count(self) -> int | None:
        """Return the number of nodes in the open segment, or None if the capture has been invalidated."""
        graph = capturing_graph(self.stream)
        return int(calls.call("cuGraphGetNodes", graph)[-1]) if graph else None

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
        self._on_segment()
        self.streams.begin_segment()

    def _end(self) -> None:
        self.streams.end_segment()
        if self.streams.guard.has_caught:
            raise Refused(failures.ESCAPED)
        opened, self._opened = self._opened, None
        try:
            if opened is None:
                raise CaptureError("The capture failed at a read or a marked function.")
            self.resources.graphs.append(opened.end())
        except CaptureError as error:
            raise Refused(failures.refusal_for_capture(error)) from error

    def _abandon(self) -> None:
        try:
            self.streams.guard.close()
        finally:
            if self._opened is not None:
                self._opened.abandon()

    def _run_body(self, body: Callable[[], Any]) -> tuple[Any, Exception | None]:
        guard = self.streams.guard
        try:
            return body(), None
        except Refused:
            raise
        except Exception as error:
            guard.close()
            is_broken = (
                guard.has_caught or not capturing_graph(self.stream) or failures.is_from_capturing(error)
            )
            if is_broken and not self.has_stopped:
                raise Refused(failures.refusal_for_exception(error, guard.has_caught)) from error
            return None, error
