"""Tells an extension that launches kernels from one that works on the host, such as a video reader.

A replay repeats the first kind and would skip the second. Only a capture shows which one a function is, by
whether its call adds a node. But by then the reader has consumed its frame, so the call cannot be undone and
run again. A call's first capture is therefore a *probe*, without static inputs or autograd proxies. When an
extension adds no node, the probe launches what it has captured so far, and lets the call go on eagerly.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Set

from cuda_graphkit.cache.capture import failures
from cuda_graphkit.cache.capture.recording import Recording
from cuda_graphkit.cache.checks import threads
from cuda_graphkit.cache.checks.facets import MOST_HOST_BYTES
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused


def _launches_nothing(name: str, place: str) -> Refusal:
    detail = f"`{name}()` is compiled code that adds nothing to the graph, so a replay would skip it"
    remedy = "Call it outside the function, or name it in `ignore=` if its arguments alone decide its result"
    return Refusal(Kind.HOST_CODE, detail, place, remedy)


def _is_unchecked(name: str, place: str) -> Refusal:
    detail = f"beside a busy thread we cannot check that `{name}()` keeps off the default stream"
    return Refusal(Kind.DISTURBED, detail, place, "Pass guard=False if it uses the current stream")


def keep_host_arrays(watch: Watch) -> Callable[[], None]:
    """Return what undoes writes to large host arrays, whose bytes a snapshot does not hold."""
    large = [each.span() for each in watch.snapshot.arrays if not each.words]
    kept = [
        (first, ctypes.string_at(first, end - first)) for first, end in large if end - first > MOST_HOST_BYTES
    ]

    def restore() -> None:
        if watch.walk.reach.may_write_buffers or not watch.is_disturbed:
            for first, contents in kept:
                if ctypes.string_at(first, len(contents)) != contents:
                    ctypes.memmove(first, contents, len(contents))

    return restore


class ExtensionCheck:
    """Counts the nodes around each call of an extension. In a probe, `run_eagerly` ends the capture."""

    def __init__(
        self, recording: Recording, known: Set[str], run_eagerly: Callable[[], object] | None
    ) -> None:
        self.recording, self._guard, self._run_eagerly = recording, recording.streams.guard, run_eagerly
        self.launchers = set(known)  # the names of those that have launched on the captured stream
        self.refusal: Refusal | None = None  # why the graph cannot be kept
        self.failure: Refusal | None = None  # why it cannot even run once
        self._open_calls: list[tuple[str, str, int | None]] = []

    def before(self, name: str, place: str) -> None:
        if self.recording.has_stopped:
            return
        if self._guard.is_beside_threads and name not in self.launchers and not self._open_calls:
            if not threads.are_others_idle():
                self._fail(_is_unchecked(name, place))
            self._guard.open(self.recording.stream)
        self._open_calls.append((name, place, self.recording.node_count()))

    def after(self, has_raised: bool) -> None:
        if self.recording.has_stopped:
            return
        name, place, count = self._open_calls.pop()
        if self._guard.is_beside_threads and not self._open_calls:
            self._guard.close()
        if has_raised or (now := self.recording.node_count()) is None:
            return
        if self._guard.has_caught:
            self._fail(failures.ESCAPED.at(place))
        if now != count:
            self.launchers.add(name)
            return
        self.refusal = self.refusal or _launches_nothing(name, place)
        if self._run_eagerly is not None:
            try:
                self._run_eagerly()
            except Exception as error:
                self._fail(Refusal.for_error(error).at(place))

    def _fail(self, refusal: Refusal) -> None:
        self.failure = refusal  # The function may catch the exception.
        raise Refused(refusal)
