"""Makes work that misses the capture fail, instead of running once and never again."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.capture.threads import Parking, is_alone
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph._stream import PER_THREAD_STREAM, is_being_captured


class StreamGuard:
    """A second capture, of a blocking stream, which has to stay empty.

    While it lasts the driver refuses all work on the default stream, in every thread. So unless the user has
    `chosen`, other threads are held still meanwhile, and the guard is left out where they cannot be.
    """

    def __init__(self, chosen: bool | None, progress: Callable[[], int]) -> None:
        self.chosen = chosen
        self.has_held = self.has_caught = False
        self._progress = progress
        self._parking: Parking | None = None
        self._are_held = True
        self._decoy = 0
        self._streams: tuple[int, set[int]] = 0, set()  # the launch stream, and the named ones
        self._lock = threading.Lock()

    def begin(self, capturing: int, launch_stream: int, named: set[int]) -> None:
        """The `named` streams join the real capture, which the call may fork into them and must rejoin."""
        if self.chosen is False or not (self.chosen or self.hold_other_threads()):
            return
        self._streams = launch_stream, named
        self._begin_decoy(capturing)

    def _begin_decoy(self, capturing: int) -> None:
        launch_stream, named = self._streams
        with self._lock, calls.relaxed_capture_mode():
            self._decoy = int(calls.call("cuStreamCreate", 0))
            calls.begin_capture(self._decoy, "relaxed")
            for stream in (named | {PER_THREAD_STREAM, launch_stream}) - {0, capturing}:
                if is_being_captured(stream):
                    continue
                calls.order_streams(capturing if stream in named else self._decoy, stream)
            self.has_held = True

    def pause(self) -> None:
        """Between segments, where a library may need the default stream to begin the next capture."""
        self._end_decoy()

    def resume(self, capturing: int) -> None:
        if self.has_held:
            self._begin_decoy(capturing)

    def hold_other_threads(self) -> bool:
        """Until `end`. False if one cannot be held."""
        if self._parking is None and not is_alone():
            self._parking = Parking(self._progress, self._give_up)
            self._are_held = self._parking.begin()
        return self._are_held

    def end(self) -> None:
        try:
            self._end_decoy()
        finally:
            parking, self._parking = self._parking, None
            if parking is not None:
                parking.end()

    def _give_up(self) -> None:
        self.has_held = False
        self._end_decoy()

    def _end_decoy(self) -> None:
        with self._lock:
            decoy, self._decoy = self._decoy, 0
            if not decoy:
                return
            driver = calls.bindings()
            # A stream that has joined and has no work adds no node, and need not rejoin.
            failed, graph = driver.cuStreamEndCapture(decoy)
            self.has_caught |= bool(failed)
            if not failed:
                with suppress(CudaError):
                    self.has_caught |= calls.call("cuGraphGetNodes", graph)[-1] != 0
                driver.cuGraphDestroy(graph)
            driver.cuStreamDestroy(decoy)
