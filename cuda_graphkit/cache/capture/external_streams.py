"""Finds the caller's streams and events, which a replay must wait for and record."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import elapsed_milliseconds
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.ordering import Finder, Ordering
from cuda_graphkit.cache.replay.steps import Operands
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph._stream import stream_handle

TIMES_ITSELF = Refusal(
    Kind.CAPTURE_FAILED,
    "it records an event with timing, which a replay would not record at that point",
    remedy="Record it outside the function, or make it without timing",
)


def _among_operands(read: Callable[[Any], int], position: int) -> Finder:
    return lambda operands: read(operands[position])


def _was_recorded_under_capture(event: int) -> bool:
    """Detect an event that was recorded under capture: the driver then refuses even to query it."""
    return calls.bindings().cuEventQuery(event)[0] not in (0, calls.NOT_READY)


def _has_timing(event: int) -> bool:
    try:
        elapsed_milliseconds(event, event)
    except CudaError as error:
        return error.code == calls.NOT_READY
    return True


class ExternalStreams:
    """The stream and event objects that one call reaches."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self._recorded: set[int] = set()
        self._has_timed = False

    def named_streams(self) -> dict[int, Record]:
        found = {}
        for each in self.tracer.snapshot.records.values():
            if each.rule.is_stream:
                with suppress(RuntimeError, ValueError):  # It has been closed.
                    found[stream_handle(each.value)] = each
        return found

    def rerecord_events(self, launch_stream: int) -> None:
        """Make the events that were recorded under capture usable again. A failed capture needs it too."""
        readers = self._event_readers()
        handles = {read(each.value) for each, read in readers.items()} - {0}
        with calls.relaxed_capture_mode():
            self._recorded = set(filter(_was_recorded_under_capture, handles))
            for each in self._recorded:
                calls.call("cuEventRecord", each, launch_stream)
            self._has_timed = any(map(_has_timing, self._recorded))

    def ordering(self, operands: Operands, launch_stream: int, captured_stream: int) -> Ordering | None:
        """Return the waits and records that go with a launch. Raises Refused for an event with timing."""
        if self._has_timed:
            raise Refused(TIMES_ITSELF)
        own, named = {0, launch_stream, captured_stream}, self.named_streams()
        streams = [
            _among_operands(stream_handle, operands.position_of(named[at])) for at in named.keys() - own
        ]
        events = [
            (read(each.value), _among_operands(read, operands.position_of(each)))
            for each, read in self._event_readers().items()
        ]
        recorded = [find for handle, find in events if handle in self._recorded]
        is_needed = streams or events
        return Ordering(launch_stream, streams, [find for _, find in events], recorded) if is_needed else None

    def _event_readers(self) -> dict[Record, Callable[[Any], int]]:
        records = self.tracer.snapshot.records.values()
        return {each: each.rule.read_event for each in records if each.rule.read_event}
