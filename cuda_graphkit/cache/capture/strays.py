"""Notices the streams that turn up only while the function runs, too late for the guard to cover them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from cuda_graphkit.cache.capture.feeds import Holding, can_put
from cuda_graphkit.cache.checks.rules import are_scalars
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.graph._stream import PER_THREAD_STREAM, is_being_captured, stream_handle
from cuda_graphkit.interop.base import StreamArgument

USES_A_STRAY_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it uses a stream that never joins the captured one, so a replay would lack the work on it",
    remedy="Make that stream wait for the current one, and the current one for it",
)


class StrayStreams:
    """True once the function has used one that has not joined the capture."""

    def __init__(self, known: set[int]) -> None:
        self._joined, self._seen = {0, PER_THREAD_STREAM, *known}, set[int]()
        self._thread: int | None = threading.get_ident()
        self.has_stopped_work = False

    def __bool__(self) -> bool:
        return not self._seen <= self._joined

    def note(self, stream: object) -> None:
        with suppress(RuntimeError, ValueError):  # a closed one
            self._seen.add(handle := stream_handle(stream))
            if is_being_captured(handle):
                self._joined.add(handle)

    def checkpoints(self, watch: Watch) -> Iterator[tuple[Holding, Callable[..., Any]]]:
        """An integer shows itself as a stream only when it is used. These go where its users are held."""
        known = {
            id(each): where for library in watch.libraries for each, where in library.enqueuers().items()
        }
        for holder in watch.snapshot.all_records():
            for part in (each for each in holder.parts if not are_scalars(each.values)):
                for index, value in enumerate(part.values):
                    if id(value) in known and can_put(holder, part, index):
                        yield (holder, part, index), self._checked(value, known[id(value)])

    def close(self) -> None:
        """Somebody may have kept a checkpoint."""
        self._thread = None

    def _checked(self, enqueue: Callable[..., Any], where: StreamArgument) -> Callable[..., Any]:
        def checked(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread and _misses_the_capture(where.among(args, kwargs)):
                self.has_stopped_work = True
                raise Refused(USES_A_STRAY_STREAM)
            return enqueue(*args, **kwargs)

        return checked


def _misses_the_capture(stream: object) -> bool:
    """The default stream is the guard's business, and a wrong argument the library's."""
    try:
        handle = stream_handle(stream)
    except (RuntimeError, TypeError, ValueError):
        return False
    return handle not in (0, PER_THREAD_STREAM) and not is_being_captured(handle)
