"""Times one eager call, to estimate whether a replay would pay, and how many bytes it can afford to copy."""

from __future__ import annotations

import math
import weakref
from contextlib import suppress
from time import perf_counter

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import elapsed_milliseconds
from cuda_graphkit.errors import CudaError, GraphKitError

# Each byte is read or written five times on its way in and back, at a low 1 TB/s.
SECONDS_PER_COPIED_BYTE = 5e-12
# Where the device keeps up with the host, a graph saves much. Where it does not, next to nothing.
SHARE_OF_HOST_TIME, SHARE_OF_DEVICE_TIME = 0.1, 0.02
KEEPING_UP = 1.3


def affordable_bytes(host_seconds: float, device_seconds: float) -> int:
    keeps_up = device_seconds <= KEEPING_UP * host_seconds
    seconds = SHARE_OF_HOST_TIME * host_seconds if keeps_up else SHARE_OF_DEVICE_TIME * device_seconds
    return int(seconds / SECONDS_PER_COPIED_BYTE)


def _destroy(events: list[int]) -> None:
    with suppress(GraphKitError):  # a forked child has no driver
        for event in events:
            calls.call("cuEventDestroy", event)


class Stopwatch:
    """Times a call on the host and the device, without waiting. A driver error gives an infinite time."""

    def __init__(self, stream: int) -> None:
        self.stream, self._events = stream, list[int]()
        weakref.finalize(self, _destroy, self._events).atexit = False
        self._mark()
        self._started, self.host_seconds = perf_counter(), 0.0

    def _mark(self) -> None:
        with suppress(CudaError):
            self._events.append(int(calls.call("cuEventCreate", 0)))
            calls.call("cuEventRecord", self._events[-1], self.stream)

    def stop(self) -> None:
        self.host_seconds = perf_counter() - self._started
        self._mark()

    def affordable_bytes(self) -> int | None:
        """Return the bytes that a replay can afford to copy, or None until the device has finished."""
        device_seconds = self.device_seconds()
        if device_seconds is None or math.isinf(device_seconds):
            return None if device_seconds is None else 0
        return affordable_bytes(self.host_seconds, device_seconds)

    def seconds(self) -> float | None:
        """Return the longer of the host's and the device's time, or None until the device has finished."""
        device_seconds = self.device_seconds()
        return None if device_seconds is None else max(self.host_seconds, device_seconds)

    def device_seconds(self) -> float | None:
        if len(self._events) < 2:
            return math.inf
        try:
            with calls.relaxed_capture_mode():
                milliseconds = elapsed_milliseconds(*self._events)
        except CudaError as error:
            return None if error.code == calls.NOT_READY else math.inf
        return milliseconds / 1e3
