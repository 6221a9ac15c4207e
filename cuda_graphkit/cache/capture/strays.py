"""Notices the streams that turn up only while the function runs, too late for the guard to cover them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from cuda_graphkit.cache.capture._diversion import Diversion
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.graph._stream import PER_THREAD_STREAM, is_being_captured, stream_handle
from cuda_graphkit.interop.base import Switch
from cuda_graphkit.interop.duties import Library

USES_A_STRAY_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it uses a stream that never joins the captured one, so a replay would lack the work on it",
    remedy="Make that stream wait for the current one, and the current one for it",
)


class StrayStreams:
    """True once the function has used one that has not joined the capture."""

    def __init__(self, known: set[int], hear: Callable[[int, object], object]) -> None:
        """`hear` is told of each use of a stream, with the event that it records or waits for, or None."""
        self._hear = hear
        self._joined, self._seen = {0, PER_THREAD_STREAM, *known}, set[int]()
        self.has_stopped_work = False

    def __bool__(self) -> bool:
        return not self._seen <= self._joined

    def note(self, stream: object) -> None:
        with suppress(RuntimeError, ValueError):  # a closed one
            self._seen.add(handle := stream_handle(stream))
            self._hear(handle, None)
            if is_being_captured(handle):
                self._joined.add(handle)

    def checking(self, libraries: Iterable[Library]) -> Switch:
        """An integer shows itself as a stream only when it is used, so such calls are heard and stopped."""
        enqueuers = {each: where for library in libraries for each, where in library.enqueuers().items()}

        def check(function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
            stream, event = (where and where.among(args, kwargs) for where in enqueuers[function])
            try:
                handle = stream_handle(stream)
            except (RuntimeError, TypeError, ValueError):  # a wrong argument is the library's business
                return
            self._hear(handle, event)
            # The default stream is the guard's.
            if event is None and handle not in (0, PER_THREAD_STREAM) and not is_being_captured(handle):
                self.has_stopped_work = True
                raise Refused(USES_A_STRAY_STREAM)

        diversion = Diversion(enqueuers, check)
        return Switch(diversion.on, diversion.off)
