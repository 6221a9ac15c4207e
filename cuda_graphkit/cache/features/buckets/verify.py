"""Runs a call eagerly, notes what came of it, and takes all its effects back."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.checks._ambient import where
from cuda_graphkit.cache.checks._arrays import describe_buffer
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.effects import Effects, refusal_for_settings, undo_call
from cuda_graphkit.cache.checks.ignoring import Ignored
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.features.buckets import closeness
from cuda_graphkit.cache.features.buckets.trees import leaves, padding_of
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.errors import GraphKitError

# Of ignored state a meter is put back, and a dataset is not worth a copy.
LARGEST_IGNORED = 1 << 20
IRREVERSIBLE = Refusal(Kind.IRREVERSIBLE, "it changes state in a way that cannot be undone")


def _noted(leaf: Any) -> Any:
    padding = padding_of(leaf)
    return leaf if padding is None else padding.padded(leaf, padding.layout(leaf)[0], 0)


class Rehearsal:
    """Keeps the bytes of every array that the call reaches, on the host: to put back, and to compare.

    If there is an `obstacle`, nothing was taken back, and the call has simply run.
    """

    def __init__(self, call: Call, ignored: Ignored) -> None:
        self.call, self.stream = call, where(call.stream)[1]
        self.obstacle: Refusal | None = None
        self._before: dict[Record, bytearray] = {}
        self._after: dict[Record, bytearray] = {}
        self._restorers = [library.random_state_restorer() for library in interop.libraries()]
        self.watch = Watch(call, ignored, True, on_array=self._keep)
        self.watch.read_surroundings()
        for record in self.watch.vouched.arrays:
            first, end = record.span()
            if end - first <= LARGEST_IGNORED:
                self._keep(record)

    def _bytes_of(self, record: Record) -> bytearray:
        first, end = record.span()
        contents = bytearray(end - first)
        self._copy(record, describe_buffer(contents).address, first, end - first)
        return contents

    def _put(self, record: Record, contents: bytearray) -> None:
        self._copy(record, record.span()[0], describe_buffer(contents).address, len(contents))

    def _copy(self, record: Record, destination: int, source: int, size: int) -> None:
        if record.words:
            copy_on_stream(destination, source, size, self.stream)
            calls.call("cuStreamSynchronize", self.stream)
        else:
            ctypes.memmove(destination, source, size)

    def _keep(self, record: Record) -> None:
        try:
            if not record.is_empty():
                self._before[record] = self._bytes_of(record)
        except (GraphKitError, MemoryError) as error:
            raise Refused(Refusal.for_error(error)) from error

    def run(self) -> Any:
        watch, unseen = self.watch, self.watch.tracer.unseen
        result = eagerly(self.call, watch.run)
        self._effects = unseen(Effects, watch.snapshot)
        watch.conclude()
        lasting = [
            each
            for each in watch.refusals
            if each.kind not in (Kind.HOST_READ, Kind.HOST_SOURCE, Kind.SURROUNDINGS)
        ]
        self.obstacle = next(iter(lasting), None) or refusal_for_settings(watch)
        if self.obstacle is None and (watch.tracer.was_displaced or not self._effects.can_be_undone()):
            self.obstacle = IRREVERSIBLE
        if self.obstacle is None:
            self._wanted = {path: _noted(leaf) for path, leaf in self._outcome(result)}
            self._take_back()
        self._before = {}
        return result

    def _take_back(self) -> None:
        # Arrays can overlap, so all are read before any is put back.
        written = {
            record: after
            for record, before in self._before.items()
            if (after := self._bytes_of(record)) != before
        }
        for record in written:
            self._put(record, self._before[record])
        known = self.watch.snapshot.records
        self._after = {
            each: data for each, data in (self._before | written).items() if id(each.value) in known
        }
        undo_call(self.watch, self._effects)
        for restore in self._restorers:
            restore()

    def _outcome(self, result: Any) -> Iterator[tuple[str, Any]]:
        """The result, and what the eager call stored on objects, as it is now."""
        known = self.watch.snapshot.records
        yield from leaves("result", result, known).items()
        for change in self._effects.changes:
            if not change.record.is_memo:
                keys, values = change.part.facet.read(change.record.value, change.keys)
                for key, value in zip(keys, values, strict=True):
                    yield from leaves(change.part.facet.label(change.record.path, key), value, known).items()

    def difference(self, result: Any, tolerance: float | None) -> str | None:
        """After the real call: the first way in which its result or its effects are not the eager ones."""
        found, working = dict(self._outcome(result)), closeness.working_tolerance(self.watch)
        for path in (*self._wanted, *found):
            if path not in found or path not in self._wanted:
                return f"`{path}` is there in only one of them"
            if text := closeness.difference(self._wanted[path], found[path], working, tolerance):
                return f"`{path}` {text}"
        # All of them, since padding can change an array that the eager call leaves as it was.
        for record, wanted in self._after.items():
            if (contents := self._bytes_of(record)) == wanted:
                continue
            if padding_of(record.value) is None:
                return f"`{record.path}` has other bytes"
            if text := closeness.difference(
                self._with(record, wanted, contents), record.value, working, tolerance
            ):
                return f"`{record.path}` {text}"
        return None

    def _with(self, record: Record, wanted: bytearray, present: bytearray) -> Any:
        """A copy of the array as it would be with the `wanted` bytes."""
        self._put(record, wanted)
        try:
            return _noted(record.value)
        finally:
            self._put(record, present)
