"""Finishes a forked call in Python, without repeating the device work that its replay has done.

The function runs again from its start, under a capture whose graph is never launched, and each break gets the
outcome that it had in the replay. At the last one the capture ends, and the temporaries get the contents that
they had in the replay. From there the function runs eagerly, as the warm-up of its new path.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from cuda_graphkit import interop
from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.capture.capture import Capture, lock_of
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.static_inputs import InputPlan
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.features.breaks.counterparts import Counterparts
from cuda_graphkit.cache.features.breaks.fork import Called, Fork
from cuda_graphkit.cache.features.breaks.path import size_of
from cuda_graphkit.cache.features.breaks.temporaries import Temporaries
from cuda_graphkit.cache.features.breaks.warm_up import PathLearner
from cuda_graphkit.cache.marked import eager
from cuda_graphkit.cache.memory.pools import shared_pool
from cuda_graphkit.cache.memory.resources import ResourceOwner, capture_lock
from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.errors import CaptureError
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory, Purpose

T = TypeVar("T")

# Code that mentions these may hold the stream that was captured, and so has to stay on it.
STREAM_GETTERS = frozenset({"current_stream", "get_current_stream"})


class Resumption:
    """One resumed run. Afterwards, `owner` keeps the memory of its temporaries for the next one."""

    def __init__(self, fork: Fork, warm_up: WarmUp) -> None:
        self.fork, self.warm_up = fork, warm_up
        if warm_up.tracer is None:
            raise self.error("its state can no longer be read")
        self.tracer = warm_up.tracer
        self.tracer.builder.forget_path()
        self.capture: Capture | None = None  # set while the device work is dropped
        self.owner: ResourceOwner | None = None
        self._locks = ExitStack()

    def run(self, features: Sequence[Callable[[WarmUp], Feature]]) -> Any:
        features = [partial(ResumedPath, self), *features]
        if not self.fork.outcomes:
            return self.warm_up.run(features)
        with InterruptsDeferred() as interrupts, self._locks as locks:
            locks.enter_context(capture_lock)
            lock = lock_of(self.tracer)
            # Another thread's eager run matters only on a stream that is captured itself.
            while not lock.__enter__() and lock.stream:
                lock.__exit__(None, None, None)
            locks.push(lock)
            with interop.on_stream(lock.stream):
                options, pool = replace(self.warm_up.options, guard=False), shared_pool((lock, "resumed"))
                self.capture = Capture(self.tracer, lock, options, pool, InputPlan(), [], {}, Purpose.RESUME)
                self.owner = self.capture.holder
                return self.warm_up.run(features, partial(self._run_captured, self.capture, interrupts))

    def _run_captured(self, capture: Capture, interrupts: InterruptsDeferred, *call: Any) -> Any:
        try:
            result, raised = capture.recording.run(partial(interrupts.allow, self.tracer.run, *call))
        except Refused as refused:
            raise self.error(str(refused.refusal)) from refused.__cause__
        if raised is not None:
            try:
                raise raised
            finally:
                del raised  # It would form a cycle with this frame.
        if self.capture is not None:
            raise self.error("it returned sooner than before")
        return result

    def go_on_eagerly(self) -> None:
        """End the capture, from inside the function."""
        capture, saved, self.capture = self.capture, self.fork.temporaries, None
        assert capture is not None and saved is not None
        recording, resources = capture.recording, capture.resources
        live = Temporaries.of(resources)
        if not live.can_be_filled_from(saved.source):
            raise self.error("it has allocated other arrays than before")
        recording.stop()
        resources.pool.note_growth(resources)
        saved.restore(live)
        # A read can lie inside an operator, such as `unique`, which goes on with the stream that it began on.
        is_read = isinstance(self.fork.outcomes[-1], bytes)
        may_hold_stream = is_read or not STREAM_GETTERS.isdisjoint(self.tracer.trace.users_names)
        if capture.streams.captured == capture.streams.launch or not may_hold_stream:
            recording.return_to_launch_stream()
            self._locks.close()
        else:
            capture.streams.enter()
        for scope in resources.scopes.values():
            scope.go_on_eagerly()

    def error(self, cause: str) -> CaptureError:
        return CaptureError(
            f"{self.warm_up.call.key!r} has run only in part. It was run again up to a read or a marked "
            f"function, and went another way: {cause}. Take whatever changed out of `ignore=`, or take a new "
            "generation when it changes."
        )


class ResumedPath(PathLearner):
    """The Listener of a resumed run. It gives the fork's outcomes first, and real ones after those."""

    def __init__(self, resumption: Resumption, warm_up: WarmUp) -> None:
        super().__init__(warm_up)
        self._resumption = resumption
        self._outcomes, self._drawn = deque(resumption.fork.outcomes), deque(resumption.fork.drawn)

    def _next_outcome(self, cls: type[T]) -> T:
        outcome = self._outcomes.popleft()
        if not isinstance(outcome, cls):
            raise self._resumption.error("its reads and marked functions came in another order")
        if not self._outcomes:
            self._resumption.go_on_eagerly()
        return outcome

    def _fetch(self, source: ArrayInfo, stream: int) -> bytes | None:
        if not self._outcomes:
            return super()._fetch(source, stream)
        if len(data := self._next_outcome(bytes)) != size_of(source):
            raise self._resumption.error("it read an array of another size")
        return data

    def upload(self, source: ArrayInfo) -> DeviceMemory | None:
        capture = self._resumption.capture
        return None if capture is None else capture.upload(source)

    def _draw(self, make: Callable[[], Any]) -> Any:
        return self._drawn.popleft() if self._drawn else make()

    def _call(self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._outcomes:
            return super()._call(marked, args, kwargs)
        called, without_modes = self._next_outcome(Called), self.tracer.without_modes
        counterparts = without_modes(Counterparts, called, [marked.__wrapped__, *args, *kwargs.values()])
        return without_modes(counterparts.repeat_call)
