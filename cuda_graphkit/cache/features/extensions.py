"""Distinguishes an extension that launches kernels from one that works on the host, such as a video reader.

A replay repeats the first kind and would skip the second. Only a capture shows which one a function is, by
whether its call adds a node. But by then the reader has consumed its frame, so the call cannot be undone and
run again. A call's first capture is therefore a *probe*, without static inputs or autograd proxies. When an
extension adds no node, the probe launches what it has captured so far, and lets the call go on eagerly.
"""

from __future__ import annotations

import ctypes
from collections.abc import Set
from contextlib import ExitStack
from functools import partial
from typing import cast

from cuda_graphkit._interrupts import InterruptsDeferred
from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.capture import Capture, MakeFeature
from cuda_graphkit.cache.capture.feature import Feature
from cuda_graphkit.cache.capture.static_inputs import InputPlan
from cuda_graphkit.cache.capture.streams import USES_AN_UNCAPTURED_STREAM
from cuda_graphkit.cache.features.breaks.fork import Fork
from cuda_graphkit.cache.features.breaks.probe import ProbeListener
from cuda_graphkit.cache.memory.pools import Pool
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay._stream_lock import StreamLock
from cuda_graphkit.cache.state.accessors import MOST_HOST_BYTES
from cuda_graphkit.cache.table.history import History
from cuda_graphkit.cache.trace import threads
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import Purpose


def _launches_nothing(name: str, place: str) -> Refusal:
    detail = f"`{name}()` is compiled code that adds nothing to the graph, so a replay would skip it"
    remedy = "Call it outside the function, or name it in `ignore=` if its arguments alone decide its result"
    return Refusal(Kind.HOST_CODE, detail, place, remedy)


def _is_unchecked(name: str, place: str) -> Refusal:
    detail = f"beside a busy thread we cannot check that `{name}()` keeps off the default stream"
    return Refusal(Kind.DISTURBED, detail, place, "Pass guard=False if it uses the current stream")


def make_probe(tracer: Tracer, lock: StreamLock, options: Options, history: History) -> Capture:
    features: list[MakeFeature] = [partial(ExtensionCheck, history.launchers), ProbeListener]
    return Capture(tracer, lock, options, Pool(), InputPlan(), features, {}, Purpose.PROBE)


def _features_of(probe: Capture) -> tuple[ExtensionCheck, ProbeListener]:
    return cast("tuple[ExtensionCheck, ProbeListener]", tuple(probe.features))


def fork_of(probe: Capture, error: Exception) -> Fork | None:
    """Return what a probe that failed with `error` has left to do, if it has launched any segment."""
    return _features_of(probe)[1].fork(Refusal.for_error(error))


def run_probe(capture: Capture, interrupts: InterruptsDeferred, history: History) -> Refusal | None:
    """Run a probe, and return its refusal if it has one. Unless it `has_launched`, it has been undone."""
    tracer = capture.tracer
    check, listener = _features_of(capture)
    # A snapshot does not hold the bytes of large host arrays, and a probe runs on the arrays themselves.
    spans = [each.span() for each in tracer.snapshot.arrays if not each.words]
    kept = {
        first: ctypes.string_at(first, end - first) for first, end in spans if end - first > MOST_HOST_BYTES
    }
    try:
        capture.run(interrupts)
        has_failed = capture.has_launched or capture.streams.has_uncaptured() or not capture.can_be_undone()
        if (has_failed or listener.outcomes) and not capture.has_launched:
            check.launch()
            for scope in capture.resources.scopes.values():
                scope.go_on_eagerly()
    finally:
        if not capture.has_launched and (tracer.trace.may_write_buffers or not tracer.is_disturbed):
            for first, contents in kept.items():
                if ctypes.string_at(first, len(contents)) != contents:
                    ctypes.memmove(first, contents, len(contents))
    if capture.has_launched and capture.raised is not None:
        return Refusal(Kind.RAISED, f"the last capture ended with {type(capture.raised).__name__}")
    if not has_failed:
        capture.undo()
        history.launchers = frozenset(check.launchers)
        return None
    return check.refusal or next(iter(tracer.refusals), USES_AN_UNCAPTURED_STREAM)


class ExtensionCheck(Feature):
    """Counts the nodes around each call of an extension. `known` are those that have passed a probe."""

    def __init__(self, known: Set[str], capture: Capture) -> None:
        self.capture, self._guard = capture, capture.streams.guard
        self.launchers = set(known)
        self.refusal: Refusal | None = None
        self._open_calls: list[tuple[str, str, int | None]] = []

    def during(self, stack: ExitStack) -> None:
        self.capture.tracer.extension_listener = self

    def after(self) -> None:
        if self.refusal is not None:
            raise Refused(self.refusal)

    def before_call(self, name: str, place: str) -> None:
        recording = self.capture.recording
        if recording.has_stopped:
            return
        if self._guard.is_beside_threads and name not in self.launchers and not self._open_calls:
            if not threads.are_others_idle():
                self.capture.fail(_is_unchecked(name, place))
            self._guard.open(recording.stream)
        self._open_calls.append((name, place, recording.node_count()))

    def after_call(self, has_raised: bool) -> None:
        recording = self.capture.recording
        if recording.has_stopped:
            return
        name, place, count = self._open_calls.pop()
        if self._guard.is_beside_threads and not self._open_calls:
            self._guard.close()
        if has_raised or (now := recording.node_count()) is None:
            return
        if self._guard.has_caught:
            self.capture.fail(failures.ESCAPED.at(place))
        if now != count:
            self.launchers.add(name)
            return
        self.refusal = self.refusal or _launches_nothing(name, place)
        if self.capture.purpose is Purpose.PROBE:
            try:
                recording.stop()
                self.launch()
                self.capture.streams.enter()
                for scope in self.capture.resources.scopes.values():
                    scope.go_on_eagerly()
            except Exception as error:
                self.capture.fail(Refusal.for_error(error).at(place))

    def launch(self) -> None:
        """Run the rest of what a probe has captured."""
        self.capture.launch_latest_segment()
        self.capture.has_launched = True
