"""How adapters report a traced call's transfers between the host and the device.

A capture cannot wait for the device, so it has no value to give for a read, and cannot upload pageable
memory. While a call is traced, adapters therefore pass these operations to the cache, which answers for them.
Random numbers that are drawn on the host take the same route, since they steer the code as a read does.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory


class HostDraw:
    """One random number that the line at `place` draws on the host, and the code's questions about it.

    `make` draws another like it. The adapter appends to `tests` each function of the number whose result has
    reached Python, with that result, and sets `has_escaped` if the number is used in any other way.
    """

    def __init__(self, make: Callable[[], Any], value: Any, place: str) -> None:
        self.make, self.value, self.place = make, value, place
        self.tests: list[tuple[Callable[[Any], object], object]] = []
        self.has_escaped = False
        self.on_end: list[Callable[[], object]] = []  # the adapter's clean-ups, for when the call has ended

    def accepts(self, value: Any) -> bool:
        """Return whether the code would have gone the same way for `value`."""
        return all(test(value) == result for test, result in self.tests)


class Transfers(Protocol):
    """The cache's side. If a method returns None, the adapter does what its library would have done."""

    def read(self, source: ArrayInfo, stream: int) -> bytes | int | float | None:
        """Return the bytes of a row-major device array, which is ready once `stream` has got this far.

        For a call of `float`, `int` or `item`, the answer can be the number that this call is to return.
        """

    def upload(self, source: ArrayInfo) -> DeviceMemory | None:
        """Return device memory that holds the span of the host array `source` whenever the graph runs."""

    def draw(self, make: Callable[[], Any], generator: Any) -> HostDraw | None:
        """Return the draw to use in place of `make()`."""


class ThreadState(threading.local):
    """Has the cache's side of the calling thread, while its call is traced."""

    transfers: Transfers | None = None
    # Calls a library's function, with a tuple and a dict of arguments, as an eager step between two segments.
    # Its keyword `may_raise` says whether the calling code could be expecting an exception from it.
    call_eagerly: Callable[..., Any] | None = None


this_thread = ThreadState()
