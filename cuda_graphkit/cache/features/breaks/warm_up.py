"""Records the path of a warm-up. Its reads are real, and its marked functions run untraced."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.warm_up import WarmUp
from cuda_graphkit.cache.features.breaks.marked_call import CallCheck, changed_modes
from cuda_graphkit.cache.features.breaks.path import (
    MOST_BREAKS,
    MOST_READ_BYTES,
    MarkedCall,
    Read,
    calling_frame,
    size_of,
)
from cuda_graphkit.cache.features.breaks.returned import Discarded
from cuda_graphkit.cache.marked import eager, name_of
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay.results import ResultPlan
from cuda_graphkit.cache.trace import side_effects
from cuda_graphkit.errors import CudaError
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory, Uncacheable
from cuda_graphkit.interop.transfers import HostDraw


def fetch(source: ArrayInfo, stream: int) -> bytes:
    buffer = ctypes.create_string_buffer(size_of(source))
    copy_on_stream(ctypes.addressof(buffer), source.address, len(buffer), stream)
    calls.call("cuStreamSynchronize", stream)
    return buffer.raw


def refusal_for_draws(draws: list[tuple[int, HostDraw]]) -> Refusal | None:
    """Refuse a random number whose exact value has reached the code. Release the adapter's hold on all."""
    for _, draw in draws:
        while draw.on_end:
            draw.on_end.pop()()
    for _, draw in draws:
        if draw.has_escaped or any(type(result) is float for _, result in draw.tests):
            return side_effects.RANDOM.at(draw.place)
    return None


class PathLearner(Feature):
    """The Listener of a warm-up. It fills the trace's `breaks` and `draws`, and adds to its refusals."""

    def __init__(self, warm_up: WarmUp) -> None:
        assert warm_up.tracer is not None
        self.tracer, self.options, self.trace = warm_up.tracer, warm_up.options, warm_up.tracer.trace

    def during(self, stack: ExitStack) -> None:
        self.tracer.listener = self
        stack.callback(self._end_draws)

    def _end_draws(self) -> None:
        if refusal := refusal_for_draws(self.trace.draws):
            self.tracer.refusals.append(refusal)

    def on_result_plan(self, result_plan: ResultPlan) -> None:
        marked = next((each for each in self.trace.breaks if isinstance(each, MarkedCall)), None)
        if marked and (result_plan.with_history or self.options.check == "graph"):
            other = (
                "its result needs autograd"
                if result_plan.with_history
                else "check='graph' cannot see what that changes"
            )
            detail = f"it calls the marked function `{marked.name}`, and {other}"
            raise Refused(Refusal(Kind.BREAK, detail, remedy="Graph the code on either side of it"))

    def read(self, source: ArrayInfo, stream: int) -> bytes | None:
        tracer, frame = self.tracer, calling_frame()
        if not tracer.can_break_in(frame):
            return None
        if problem := self._problem_with(source):
            tracer.refuse(Refusal(Kind.HOST_READ, problem, remedy="Return the array instead"), frame)
            return None
        if (data := self._fetch(source, stream)) is not None:
            self.trace.breaks.append(Read.made_by(frame, source, data, tracer))
        return data

    def _fetch(self, source: ArrayInfo, stream: int) -> bytes | None:
        try:
            return fetch(source, stream)
        except CudaError:  # The library will report the cause in its own way.
            return None

    def _problem_with(self, source: ArrayInfo) -> str | None:
        if self.options.check == "graph":
            return "it reads a value to the host, which check='graph' does not allow"
        if size_of(source) > MOST_READ_BYTES:
            return f"it reads an array of over {MOST_READ_BYTES} bytes to the host"
        return (
            f"it reads to the host over {MOST_BREAKS} times"
            if len(self.trace.breaks) >= MOST_BREAKS
            else None
        )

    def upload(self, source: ArrayInfo) -> DeviceMemory | None:
        return None

    def draw(self, make: Callable[[], Any], generator: Any) -> HostDraw | None:
        consumed = self.tracer.snapshot.consumed
        state = consumed.get(id(generator))
        # After any other use of the generator, the call is refused anyway.
        if self.options.check == "graph" or state is None or state.read(generator) != state.before:
            return None
        draw = HostDraw(make, self._draw(make), self.tracer.users_line(calling_frame()))
        consumed[id(generator)] = state._replace(before=state.read(generator))
        self.trace.draws.append((len(self.trace.breaks), draw))
        return draw

    def _draw(self, make: Callable[[], Any]) -> Any:
        return make()

    def on_marked_call(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        tracer, name, without_modes = self.tracer, name_of(marked), self.tracer.without_modes
        place = tracer.users_line(frame)

        def carefully(verb: str, method: Callable[..., Any], *args: Any) -> Any:
            """Turn an error into a refusal, so that it is not raised in the user's function."""
            try:
                return method(*args) if tracer.is_complete else None
            except Uncacheable as reason:
                detail = f"the marked function `{name}` {verb} {reason.detail}"
                tracer.refusals.append(Refusal(Kind.BREAK, detail, place, reason.remedy))
            except Exception as error:
                tracer.refusals.append(Refusal.for_error(error))
            return None

        carefully("would be given", changed_modes, tracer)
        check = carefully("would be given", without_modes, CallCheck, tracer, marked, args, kwargs, frame)
        result, form = self._call(marked, args, kwargs), None
        if check is not None:
            carefully("changes", without_modes, check.check_changes)
            form = carefully("returns", without_modes, check.form_of, result, frame)
        self.trace.breaks.append(MarkedCall(name, form or Discarded(), place))
        self.trace.has_marked_calls = True
        return result

    def _call(self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self.tracer.listening is not None
        return self.tracer.listening.call_directly(marked.__wrapped__, *args, **kwargs)
