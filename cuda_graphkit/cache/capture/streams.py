"""The streams of one capture: the one that is captured, and the others that the function could use."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture.external_streams import ExternalStreams
from cuda_graphkit.cache.capture.stream_guard import StreamGuard
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.ordering import Ordering
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.cache.state.integers import integers_in
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.trace.effects import Change
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.graph._stream import PER_THREAD_STREAM, is_being_captured, stream_handle

NAMES_DEFAULT_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it mentions the default stream, and beside other threads work sent there cannot be caught",
    remedy="Use the current stream, or pass guard=False if it sends none",
)
BLOCKS_DEFAULT_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "capturing its blocking stream would make other threads' work on the default stream fail",
    remedy="Make the stream non-blocking, or pass guard=True if they send none",
)
USES_AN_UNCAPTURED_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it uses a stream that never joins the captured one, so a replay would lack the work on it",
    remedy="Make that stream wait for the current one, and the current one for it",
)
KEEPS_SPARE_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it stores or returns the current stream, which is another one under capture",
    remedy="Run it on a stream of your own, and pass that as stream=",
)


class Streams:
    """Chooses the stream to capture, and finds the work that goes to any other.

    The `captured` stream is the `launch` stream if the function could name that, and otherwise a spare one.
    """

    def __init__(self, tracer: Tracer, launch: int, spare: int, guard_option: bool | None) -> None:
        self.launch, self.external, self.guard = launch, ExternalStreams(tracer), StreamGuard(guard_option)
        self._named = set(self.external.named_streams())
        is_named = tracer.call.stream is not None or launch in self._named
        self.captured = launch if launch and is_named else spare
        self._seen, self._joined = set(self._named), {0, PER_THREAD_STREAM, self.captured, launch}
        if self.guard.is_beside_threads:
            self._refuse_default_stream(tracer)
        else:
            self._joined |= self._named
        tracer.on_stream = self._note

    def _refuse_default_stream(self, tracer: Tracer) -> None:
        trace, involved = tracer.trace, list(filter(tracer.involves, tracer.libraries))
        is_mentioned = any(
            name in trace.users_names for each in involved for name in each.default_stream_names
        )
        getters = (getter for each in involved for getter in each.default_stream_getters)
        is_fetched = any(id(each.__code__) in trace.codes for each in getters)
        if is_mentioned or is_fetched or not self._named.isdisjoint((0, PER_THREAD_STREAM)):
            raise Refused(NAMES_DEFAULT_STREAM)
        if not calls.call("cuStreamGetFlags", self.captured) & calls.NON_BLOCKING:
            raise Refused(BLOCKS_DEFAULT_STREAM)

    def _note(self, stream: object) -> None:
        with suppress(RuntimeError, ValueError):  # It has been closed.
            self._seen.add(handle := stream_handle(stream))
            if is_being_captured(handle):
                self._joined.add(handle)

    def has_uncaptured(self) -> bool:
        """Return whether the function has used a stream that never joined the capture."""
        return not self._seen <= self._joined

    def enter(self) -> None:
        """Wait for earlier replays, which may read device state that a library resets as capture begins."""
        if self.captured != self.launch:
            calls.order_streams(self.launch, self.captured)

    def begin_segment(self) -> None:
        if self.guard.spans_capture:
            self.guard.open(self.captured, self.launch, self._named)

    def end_segment(self) -> None:
        self._joined.update(filter(is_being_captured, self._named - self._joined))
        self.guard.close()

    def leave(self) -> None:
        if self.captured != self.launch:
            calls.order_streams(self.captured, self.launch)

    def ordering(self, operands: Operands) -> Ordering | None:
        return self.external.ordering(operands, self.launch, self.captured)

    def refuse_if_spare_is_kept(self, result: object, changes: Sequence[Change]) -> None:
        """Refuse a call that returns or stores the spare stream, which the eager call would never see."""
        values = [result, *(value for each in changes for value in (*each.keys, *each.values))]
        handles = set(integers_in(values))
        for stream in (each for each in values if rule_of(each).is_stream):
            with suppress(RuntimeError, ValueError):  # It has been closed.
                handles.add(stream_handle(stream))
        if self.captured != self.launch and self.captured in handles:
            raise Refused(KEEPS_SPARE_STREAM)
