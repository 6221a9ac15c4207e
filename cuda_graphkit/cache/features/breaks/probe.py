"""Answers the reads of a probe with their true values, by launching each segment as it ends.

A probe may call an extension that cannot be called twice, so it must not follow a guess. Once it has launched
a segment, it is the call's only run. If its capture fails after that, it leaves a fork.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.features.breaks.capture import check_cut
from cuda_graphkit.cache.features.breaks.fork import Fork
from cuda_graphkit.cache.features.breaks.path import MOST_READ_BYTES, calling_frame, size_of
from cuda_graphkit.cache.features.breaks.temporaries import SavedTemporaries, Temporaries
from cuda_graphkit.cache.features.breaks.warm_up import fetch
from cuda_graphkit.cache.marked import eager
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory
from cuda_graphkit.interop.transfers import HostDraw

UNLIKE_WARM_UP = Refusal(Kind.CAPTURE_FAILED, "it called a marked function that its warm-up did not")


class ProbeListener(Feature):
    """The Listener of a probe."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.tracer = capture, capture.tracer
        self.outcomes: list[bytes] = []
        self._temporaries: Temporaries | None = None  # those of the latest read

    def during(self, stack: ExitStack) -> None:
        self.tracer.listener = self

    def read(self, source: ArrayInfo, stream: int) -> bytes | None:
        capture, tracer = self.capture, self.tracer
        is_break = tracer.trace.breaks and size_of(source) <= MOST_READ_BYTES
        is_captured = stream == capture.streams.captured and not capture.recording.has_stopped
        if not (is_break and is_captured and tracer.can_break_in(calling_frame())):
            return None

        def launch_and_read() -> None:
            capture.launch_latest_segment()
            self._temporaries = temporaries
            self.outcomes.append(fetch(source, capture.streams.launch))

        try:
            check_cut(capture)
            temporaries = Temporaries.of(capture.resources)
            capture.recording.cut(launch_and_read)
        except Exception as error:
            capture.fail(Refusal.for_error(error))
        return self.outcomes[-1]

    def upload(self, source: ArrayInfo) -> DeviceMemory | None:
        return None if self.capture.recording.has_stopped else self.capture.upload(source)

    def draw(self, make: Callable[[], Any], generator: Any) -> HostDraw | None:
        return None

    def on_marked_call(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        if not self.capture.recording.has_stopped:
            self.capture.fail(UNLIKE_WARM_UP)
        return marked.__wrapped__(*args, **kwargs)

    def fork(self, cause: Refusal) -> Fork | None:
        """Return the fork of a probe that has failed and been undone, or None if it has launched nothing."""
        if self._temporaries is None:
            return None
        place, pool = self.capture.place, self.capture.resources.pool
        saved = SavedTemporaries(self._temporaries, pool, place.context, place.stream)
        return Fork(None, self.tracer.builder.finish(), [*self.outcomes], [], saved, cause)
