"""Cuts a capture into segments at its breaks, and answers each break as the warm-up did."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import FrameType
from typing import Any

from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.capture.capture import Capture
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.features.breaks.marked_steps import MarkedSteps
from cuda_graphkit.cache.features.breaks.path import MarkedCall, Read, Site, calling_frame
from cuda_graphkit.cache.features.breaks.replay import MarkedStep, Segment, SegmentedProgram
from cuda_graphkit.cache.features.breaks.returned_numbers import ReturnedNumbers
from cuda_graphkit.cache.features.breaks.segment_values import SegmentValues, is_needed_by
from cuda_graphkit.cache.features.breaks.temporaries import Temporaries
from cuda_graphkit.cache.features.breaks.warm_up import refusal_for_draws
from cuda_graphkit.cache.marked import eager, name_of
from cuda_graphkit.cache.memory.arena import PinnedBlock
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.cache.replay._program import Program
from cuda_graphkit.cache.replay._reads import ReadBuffer
from cuda_graphkit.cache.replay.steps import Steps
from cuda_graphkit.cache.table._table import Entry
from cuda_graphkit.document.model import RESUMES, STOPS
from cuda_graphkit.graph._annotations import Mark, annotations_of
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import ArrayInfo, DeviceMemory, Uncacheable
from cuda_graphkit.interop.transfers import HostDraw

AFTER_CHECKPOINT = "a place after a checkpoint, which would then draw other random numbers"

_serials = itertools.count()


def check_cut(capture: Capture) -> None:
    """Raise Uncacheable unless a segment can end here."""
    tracer = capture.tracer
    if not all(each.is_on_stream(capture.streams.captured) for each in tracer.libraries):
        raise Uncacheable("another current stream", "Move it out of that stream's block")
    # A saved generator state counts from the start of its own segment.
    if any(each.rewinds_generators(tracer.builtin_names) for each in tracer.libraries):
        raise Uncacheable(AFTER_CHECKPOINT, "Move it out of the function")


def _keep_outputs(operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return outputs


class Segmenter(Feature):
    """The Listener of a capture that is to become an entry. Neither reads nor marked functions run in it."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.tracer = capture, capture.tracer
        trace = self.tracer.trace
        self._guesses, self._guessed_draws = deque(trace.breaks), deque(trace.draws)
        self.needs_replay = bool(trace.breaks or trace.draws)  # Only a replay tests the guesses.
        self._path: list[Read | MarkedCall] = []
        self._draws: list[tuple[int, HostDraw]] = []
        self._steps: list[ReadBuffer | MarkedStep] = []
        self._temporaries: list[Temporaries] = []
        self._contents: list[Contents] = []  # of each segment
        self._values = SegmentValues(capture)
        self._marked, self._numbers = MarkedSteps(capture, self._values), ReturnedNumbers()
        self._refusal: Refusal | None = None
        self._next_address = 0
        if size := sum(len(each.data) for each in trace.breaks if isinstance(each, Read)):
            block = PinnedBlock(size)
            self._next_address = capture.static_inputs.keep(block.whole(), capture.resources)

    def during(self, stack: ExitStack) -> None:
        self.tracer.listener = self
        stack.callback(self._end_draws)

    def _end_draws(self) -> None:
        self._refusal = refusal_for_draws(self._draws)

    def read(self, source: ArrayInfo, stream: int) -> bytes | int | float | None:
        tracer, frame = self.tracer, calling_frame()
        if not tracer.can_break_in(frame):
            return None
        site = Site.of(frame, source)
        guess = self._next_guess(lambda each: isinstance(each, Read) and each.site == site)
        if guess is None or stream != self.capture.streams.captured:
            return None  # The library's own read will fail the capture.
        with self._cutting("its read to the host has", frame):
            read = Read.made_by(frame, source, guess.data, tracer)
            number = self._numbers.stand_in_for(read)
            if number is not None:
                self._numbers.add(number, self._values.add_token(len(self._path)))
            elif read.uses is not None and read.uses.is_returned:
                read = replace(read, uses=None)
            copy_on_stream(self._next_address, source.address, len(read.data), stream)
            self._steps.append(ReadBuffer(self._next_address, read.data))
            self._next_address += len(read.data)
            self._path.append(read)
        return read.data if number is None else number

    def upload(self, source: ArrayInfo) -> DeviceMemory | None:
        return self.capture.upload(source)

    def draw(self, make: Callable[[], Any], generator: Any) -> HostDraw | None:
        if not self._guessed_draws:
            return None
        _, guess = self._guessed_draws.popleft()
        self._draws.append((len(self._path), HostDraw(make, guess.value, guess.place)))
        return self._draws[-1][1]

    def on_marked_call(
        self, marked: eager[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType
    ) -> Any:
        name = name_of(marked)
        with self._cutting(f"the marked function `{name}` would be given", frame):
            guess = self._next_guess(lambda each: isinstance(each, MarkedCall) and each.name == name)
            if guess is None:
                raise Uncacheable(
                    "a call that the warm-up did not make", "Call it at the same places every time"
                )
            step, result = self._marked.plan(len(self._path), guess, marked, args, kwargs)
            self._steps.append(step)
            self._path.append(guess)
        return result

    def _next_guess(self, is_match: Callable[[object], bool]) -> Any:
        """Take the warm-up's next break that matches. Reads before it were set-up, such as filling a memo."""
        while self._guesses:
            if is_match(self._guesses[0]):
                return self._guesses.popleft()
            if isinstance(self._guesses[0], MarkedCall):
                break
            self._guesses.popleft()
        return None

    @contextmanager
    def _cutting(self, subject: str, frame: FrameType) -> Iterator[None]:
        """End the segment after the block, which plans the step. Any error fails the capture."""
        capture = self.capture
        try:
            with ExitStack() as stack:
                for feature in capture.features:
                    feature.during_break(stack)
                check_cut(capture)
                self._temporaries.append(Temporaries.of(capture.resources))
                yield
                capture.cut()
                return
        except Uncacheable as reason:
            detail = f"{subject} {reason.detail}"
            refusal = Refusal(Kind.BREAK, detail, self.tracer.users_line(frame), reason.remedy)
        except Exception as error:
            refusal = Refusal.for_error(error).at(self.tracer.users_line(frame))
        capture.fail(refusal)

    def after(self) -> None:
        capture, trace = self.capture, self.tracer.trace
        if self._refusal is not None:
            raise Refused(self._refusal)
        if any(isinstance(each, MarkedCall) for each in self._guesses):
            raise Refused(Refusal(Kind.BREAK, "under capture it left out a marked function"))
        trace.breaks, trace.draws = list(self._path), self._draws
        if self._path or self._draws:
            self._contents = [Contents(graph, copy_kernel.NAME) for graph in capture.resources.graphs]
        if self._path and any(each.allocations for each in self._contents):
            detail = "it has stream-ordered allocations, which cannot last past a read or a marked function"
            raise Refused(Refusal(Kind.BREAK, detail, self._path[0].place, "Allocate from the device"))
        self._marked.finish()
        capture.result = self._numbers.with_tokens(capture.result)

    def on_entry(self, entry: Entry) -> None:
        if not self._contents:
            return
        capture = self.capture
        segments = []
        for index, steps in enumerate(self._split(capture.steps)):
            draws = [draw for position, draw in self._draws if position == index]
            segment = Segment(draws, Program(capture.lock, capture.holder, steps))
            if index < len(self._path):
                segment = segment._replace(
                    expected=self._path[index], step=self._steps[index], temporaries=self._temporaries[index]
                )
            segments.append(segment)
        entry.program = segments[0].program
        entry.segmented = SegmentedProgram(
            entry, segments, capture.steps.preconditions, capture.place.context
        )
        self._mark_ends()

    def _split(self, whole: Steps) -> Iterator[Steps]:
        """Yield the steps of each segment, from those that the call would have as one graph."""
        static_inputs, resources = self.capture.static_inputs, self.capture.resources
        for index, segment in enumerate(self._contents):
            steps = replace(whole, segment=index, copy_nodes=(0, 0, 0), is_pure=False)
            steps.before_launch = whole.before_segment.get(index, [])
            steps.inputs = [each for each in whole.inputs if is_needed_by(segment, each)]
            steps.inputs += self._values.inputs_of(index, segment)
            steps.uploads = [
                each for each in whole.uploads if segment.may_use(each.address, each.address + each.size)
            ]
            if index and isinstance(self._path[index - 1], Read):  # No other code has run since the check.
                steps.preconditions = []
            if len(segment.own_nodes) == 2:
                steps.copy_nodes = *segment.own_nodes, static_inputs.take_table(resources)
            if index < len(self._path):
                steps.outputs = self._marked.outputs.get(index, [])
                steps.finish = _keep_outputs if isinstance(self._path[index], MarkedCall) else None
                steps.written, steps.constant_result = [], None
            yield steps

    def _mark_ends(self) -> None:
        """Annotate the ends of the segments, so that a profile can tell the time between two."""
        graphs = self.capture.resources.graphs
        for each, contents, before, after in zip(
            self._path, self._contents, graphs, graphs[1:], strict=False
        ):
            serial = next(_serials)
            last = len(contents.params) + len(contents.own_nodes)  # A pass may have removed nodes since.
            name = each.name if isinstance(each, MarkedCall) else f"the read at {each.place}"
            annotations_of(before).marks.append(
                Mark(f"before {name}", {STOPS: serial}, max(last - 1, 0), last)
            )
            annotations_of(after).marks.append(
                Mark(f"after {name}", {RESUMES: serial, "function": name}, 0, min(len(after.nodes), 1))
            )
