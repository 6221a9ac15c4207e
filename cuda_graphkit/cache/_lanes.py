"""The lane of each stream that cached graphs run on, and the side stream that goes with it."""

from __future__ import annotations

import threading
import time
import weakref
from collections import defaultdict
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.cache._entry import Lane
from cuda_graphkit.graph._stream import PER_THREAD_STREAM

NON_BLOCKING = 1
LONGEST_WAIT = 0.01


class SideStream:
    """Our own stream, for capturing where the caller's cannot be captured, and for fences.

    Each lane has its own, because libraries keep workspaces by stream, and graphs on two lanes may run at
    once. For the same reason side streams are handed on rather than destroyed.
    """

    def __init__(self) -> None:
        self.context = calls.call("cuCtxGetCurrent")
        self.handle = int(calls.call("cuStreamCreate", NON_BLOCKING))

    def new_event(self) -> Any:
        calls.call("cuCtxPushCurrent", self.context)
        try:
            return calls.call("cuEventCreate", calls.EVENT_WITHOUT_TIMING)
        finally:
            calls.call("cuCtxPopCurrent")


_lanes: weakref.WeakValueDictionary[tuple[int, ...], Lane] = weakref.WeakValueDictionary()
_lanes_lock = threading.RLock()
_unused: defaultdict[int, list[SideStream]] = defaultdict(list)


def lane_for(context: int, stream: int) -> Lane:
    key = context, stream, threading.get_ident() if stream == PER_THREAD_STREAM else 0
    lane = _lanes.get(key)
    if lane is None:
        with _lanes_lock:
            lane = _lanes.setdefault(key, Lane(stream))
    return lane


def wait_for_eager_runs(lane: Lane) -> bool:
    """False if one lasts, and may be waiting for the caller. The caller holds the lane, so none starts."""
    deadline = time.monotonic() + LONGEST_WAIT
    while set(lane.eager_threads) - {threading.get_ident()}:
        if time.monotonic() > deadline:
            return False
        time.sleep(1e-4)
    return True


def side_stream(lane: Lane, context: int) -> int:
    if lane.side_stream is None:
        lane.side_stream = _unused[context].pop() if _unused[context] else SideStream()
        weakref.finalize(lane, _unused[context].append, lane.side_stream)
    handle: int = lane.side_stream.handle
    return handle
