"""Orders a launch with the caller's other streams and events, as the eager call's own waits would have.

Inside a graph a side stream is only a branch, and an event only an edge. Neither has any tie to the work that
the caller has put on them before the call, or puts on them afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.graph._stream import is_being_captured

Finder = Callable[[Sequence[Any]], int]  # finds a stream's or an event's handle among a call's operands

BUSY = Refusal(Kind.DRIVER, "one of its side streams is being captured")


class Ordering(NamedTuple):
    """A launch waits for `streams` and `events`. Then `streams` wait for it, and `recorded` are recorded."""

    launch_stream: int
    streams: Sequence[Finder]
    events: Sequence[Finder]
    recorded: Sequence[Finder]

    def before(self, operands: Sequence[Any]) -> None:
        for stream in (find(operands) for find in self.streams):
            if is_being_captured(stream):
                raise Refused(BUSY)
            calls.order_streams(stream, self.launch_stream)
        for event in filter(None, (find(operands) for find in self.events)):  # some are made at first use
            calls.call("cuStreamWaitEvent", self.launch_stream, event, 0)

    def after(self, operands: Sequence[Any]) -> None:
        for find in self.recorded:
            calls.call("cuEventRecord", find(operands), self.launch_stream)
        for find in self.streams:
            calls.order_streams(self.launch_stream, find(operands))
