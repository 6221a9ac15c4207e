"""The streams of one capture: the one that is captured, and the watch on all the others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture.junctions import Junctions
from cuda_graphkit.cache.capture.strays import USES_A_STRAY_STREAM, StrayStreams
from cuda_graphkit.cache.capture.stream_guard import StreamGuard
from cuda_graphkit.cache.checks.effects import Change
from cuda_graphkit.cache.checks.integers import integers_in
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.ordering import Ordering
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.graph._stream import stream_handle

NAMES_DEFAULT_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it mentions the default stream, and beside a busy thread work sent there cannot be caught",
    remedy="Use the current stream, or pass guard=False if it sends none",
)
KEEPS_SPARE_STREAM = Refusal(
    Kind.CAPTURE_FAILED,
    "it stores or returns the current stream, which is another one under capture",
    remedy="Run it on a stream of your own, and pass that as stream=",
)


class Streams:
    """The `launch` stream is the `captured` one if the function could name it, and otherwise a spare is."""

    def __init__(self, watch: Watch, launch: int, spare: int) -> None:
        self.watch, self.launch, self.junctions = watch, launch, Junctions(watch)
        self.named = set(self.junctions.named_streams())
        is_named = watch.call.stream is not None or launch in self.named
        self.captured = launch if launch and is_named else spare
        self.strays = StrayStreams({self.captured, launch, *self.named}, self.junctions.hear)
        watch.on_stream = self.strays.note

    def enter(self) -> None:
        """A library may set up device state as the capture begins, and earlier replays may still read it."""
        if self.captured != self.launch:
            calls.order_streams(self.launch, self.captured)

    def refuse_if_unguarded(self, guard: StreamGuard) -> None:
        if guard.chosen is None and not guard.has_held:
            names = self.watch.walk.reach.users_names
            if any(not names.isdisjoint(library.default_stream_names) for library in self.watch.libraries):
                raise Refused(NAMES_DEFAULT_STREAM)

    def refuse_if_spare_is_kept(self, result: object, changes: Sequence[Change]) -> None:
        """State that is kept by stream would be other state than the eager call's."""
        values = [result, *(value for each in changes for value in (*each.keys, *each.values))]
        handles = set(integers_in(values))
        for stream in (each for each in values if rule_of(each).is_stream):
            with suppress(RuntimeError, ValueError):  # a closed one
                handles.add(stream_handle(stream))
        if self.captured != self.launch and self.captured in handles:
            raise Refused(KEEPS_SPARE_STREAM)

    def leave(self, operands: Operands) -> Ordering | None:
        """After a capture that the driver has accepted. Returns what must surround each launch."""
        if self.strays.has_stopped_work:  # and the function has caught that
            raise Refused(USES_A_STRAY_STREAM)
        if self.captured != self.launch:
            calls.order_streams(self.captured, self.launch)
        return self.junctions.ordering(operands, self.launch, self.captured)
