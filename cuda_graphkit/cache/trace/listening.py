"""Sends a traced call's transfers and its calls of marked functions to a listener."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, Protocol

from cuda_graphkit.cache.marked import eager, marked_calls
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.interop.base import Switch
from cuda_graphkit.interop.library import Library
from cuda_graphkit.interop.transfers import Transfers, this_thread


class Listener(Transfers, Protocol):
    """Handles the places at which a call needs the host. features/breaks has one for each kind of run."""

    def on_marked_call(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        """Return the result for a call of a marked function, which `frame` has made."""


def _assignment(state: object, name: str, value: object) -> Switch:
    return Switch(partial(setattr, state, name, value), partial(setattr, state, name, None))


class Listening:
    """The switches that connect one run to its listener, whose own code is added to `hidden_code`."""

    def __init__(
        self,
        listener: Listener,
        libraries: Sequence[Library],
        snapshot: Snapshot,
        hidden_code: set[int],
        stack: ExitStack,
    ) -> None:
        methods = listener.read, listener.upload, listener.draw, listener.on_marked_call, self._call_eagerly
        hidden_code.update(id(each.__code__) for each in methods)
        self._transfers = [
            _assignment(this_thread, "transfers", listener),
            _assignment(this_thread, "call_eagerly", partial(self._call_eagerly, snapshot)),
            *filter(None, [library.transfer_switch() for library in libraries]),
        ]
        self.switches = [*self._transfers, _assignment(marked_calls, "listener", listener.on_marked_call)]
        self._compiled_frame: int | None = None
        self._unused, self._packages, self._stack = list(libraries), snapshot.packages, stack
        self.intercept_used_libraries()

    def intercept_used_libraries(self) -> None:
        """Wrap the functions of each library that the call has now reached. The others are left alone."""
        for library in [each for each in self._unused if not self._packages.isdisjoint(each.packages)]:
            self._unused.remove(library)
            library.intercept_transfers(self._stack)

    @staticmethod
    def _call_eagerly(
        snapshot: Snapshot,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        may_raise: bool,
    ) -> Any:
        assert marked_calls.listener is not None
        snapshot.unvisited[id(function)] = function
        marked = eager(function)
        marked._is_isolated, marked._may_raise = True, may_raise
        return marked_calls.listener(marked, args, kwargs, sys._getframe(1))

    def call_directly(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a marked function's own code, whose transfers and marked calls are not part of the trace."""
        switches = self.switches if self._compiled_frame is None else self.switches[-1:]
        try:
            for switch in switches:
                switch.off()
            return function(*args, **kwargs)
        finally:
            for switch in switches:
                switch.on()

    def on_compiled_frame(self, frame: FrameType) -> None:
        """Leave transfers alone inside compiled code. Its guards would see the switches, and compile again.

        This is called as such a frame starts, and again as it ends.
        """
        if self._compiled_frame is None:
            self._compiled_frame = id(frame)
            for switch in self._transfers:
                switch.off()
        elif self._compiled_frame == id(frame):
            self._compiled_frame = None
            for switch in self._transfers:
                switch.on()
