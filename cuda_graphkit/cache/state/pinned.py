"""Keeps a pending download into pinned memory from being taken for a write by the call."""

from __future__ import annotations

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.state._ambient import where
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.graph._stream import is_being_captured


def wait_for_downloads(record: Record, stream: object) -> None:
    """Wait for the call's stream if `record` is a pinned host array, whose bytes a snapshot is about to read.

    Otherwise the download would land during the call, and undoing the call would put the old bytes back.
    """
    if record.words or record.is_empty():
        return
    context, handle = where(stream)
    if context and buffer_id(record.span()[0]) and not (handle and is_being_captured(handle)):
        calls.call("cuStreamSynchronize", handle)
