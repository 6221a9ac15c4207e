"""Runs a call eagerly, records what it did, and undoes it, so that two forms of one call can be compared.

Buckets and numbers change a call's arguments, and only such a comparison shows that this does no harm.
"""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.cache.features import closeness
from cuda_graphkit.cache.features.trees import leaves, padding_of, span_of
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.reasons import Kind, Refusal, Refused, first_line
from cuda_graphkit.cache.replay._stream_lock import eagerly
from cuda_graphkit.cache.state._ambient import where
from cuda_graphkit.cache.state._arrays import describe_buffer
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.trace._hooks import is_inside_a_cached_call
from cuda_graphkit.cache.trace.effects import Effects, refusal_for_settings, undo_call
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.errors import GraphKitError
from cuda_graphkit.graph._stream import is_being_captured
from cuda_graphkit.interop import ranks
from cuda_graphkit.interop.base import Region, Uncacheable

Run = Callable[[Call], Any]

# A library's lazy initialisation can keep the first calls from being undone, so we try this many times.
MOST_OBSTACLES = 3
# Small ignored arrays, such as a running loss, are restored too. A dataset is not worth a copy.
LARGEST_IGNORED = 1 << 20
# These refusals keep a call from being replayed, but not from being run again.
HARMLESS = (Kind.HOST_READ, Kind.HOST_SOURCE, Kind.CONTEXT)
CUDA_FUNCTION = re.compile(r"cu(da)?[A-Z]")
IRREVERSIBLE = Refusal(Kind.IRREVERSIBLE, "it changes state in a way that cannot be undone")
TOO_LARGE = Refusal(Kind.TOO_LARGE, "its arrays are too large to be backed up")
COMMUNICATES = Refusal(
    Kind.IRREVERSIBLE,
    "it or its backward pass may run a collective, which the other ranks would not repeat",
    remedy="Pad its arguments yourself",
)


class Write(NamedTuple):
    """An array that a call has changed in place, as it was before and after."""

    path: str
    before: Any
    after: Any


def _has_moved(record: Record) -> bool:
    """Return whether an array now has other memory, as it does after ``tensor.data = other``."""
    reader = record.rule.reader if record.words else None
    try:
        return (reader or record.host_contents()).describe(record.value).span() != record.span()
    except (Uncacheable, ValueError):
        return True


def can_rehearse(call: Call) -> bool:
    """Return False inside another cached call or a caller's capture, where nothing may synchronise."""
    if is_inside_a_cached_call():
        return False
    stream = where(call.stream)[1]
    return not (stream and is_being_captured(stream))


class Rehearsal:
    """Runs a call eagerly when it is constructed, in a way that `undo` can take back.

    Every array that the call reaches is backed up on the host. If there is an `obstacle`, running the call
    again would be wrong, so the caller should use `outcome` as the call's result.
    """

    def __init__(
        self,
        call: Call,
        misses: MissHandler,
        around: Callable[[Run], Any] | None = None,
        most_bytes: float = math.inf,
    ) -> None:
        """`around` runs another form of the call, through the tracing function that it is passed."""
        self._stream, self._spare_bytes = where(call.stream)[1], most_bytes
        self._backups: dict[Record, bytearray] = {}
        self._restorers = [library.random_state_restorer() for library in interop.libraries()]
        self._values: dict[str, Any] = {}  # the results, and what the call stored on objects
        self._gradients: dict[str, Any] = {}
        self._writes: dict[int, Write] = {}  # by the array's identity
        self._launchers = misses.decider.state_of(call).history.launchers
        self._result: Any = None
        self.error: Exception | None = None
        self.tracer = tracer = Tracer(call, misses.ignored, True, on_array=self._back_up)
        tracer.record_settings()
        for record in tracer.ignored_state.arrays:
            if record.span()[1] - record.span()[0] <= LARGEST_IGNORED:
                self._backups[record] = self._read(record.span(), bool(record.words))
        try:
            self._result = around(self._run) if around else self._run(call)
        except Exception as error:
            self.error = error
        self._effects = tracer.without_modes(Effects, tracer)
        # A hard obstacle rules out `undo`. Any other, such as a print, would only happen twice.
        self.hard_obstacle = self._find_hard_obstacle() or self._differentiate(call)
        tracer.conclude()
        lasting = next((each for each in tracer.refusals if each.kind not in HARMLESS), None)
        self.contested = [] if self.hard_obstacle else self._find_contested(call)
        if self.contested and lasting is None:
            detail = f"`{self.contested[0].path}` changed during it, perhaps by another thread"
            lasting = Refusal(Kind.DISTURBED, detail)
        self.obstacle = self.hard_obstacle or lasting

    def _run(self, call: Call) -> Any:
        return eagerly(call, self.tracer.run)

    def extensions(self) -> frozenset[str]:
        """Return the extensions that the run called, which could consume host state, such as a video."""
        return frozenset(each for each in self.tracer.trace.extensions if not CUDA_FUNCTION.match(each))

    def outcome(self) -> Any:
        """Return the run's result, or raise its exception."""
        error, self.error = self.error, None  # since the traceback leads back here
        if error is not None:
            raise error
        return self._result

    def _copy(self, destination: int, source: int, size: int, is_on_device: bool) -> None:
        if not size:
            return
        if is_on_device:
            copy_on_stream(destination, source, size, self._stream)
            calls.call("cuStreamSynchronize", self._stream)
        else:
            ctypes.memmove(destination, source, size)

    def _read(self, span: Region, is_on_device: bool) -> bytearray:
        contents = bytearray(span[1] - span[0])
        self._copy(describe_buffer(contents).address, span[0], len(contents), is_on_device)
        return contents

    def _back_up(self, record: Record) -> None:
        self._spare_bytes -= record.span()[1] - record.span()[0]
        if self._spare_bytes < 0:
            raise Refused(TOO_LARGE)
        try:
            self._backups[record] = self._read(record.span(), bool(record.words))
        except (GraphKitError, MemoryError) as error:
            raise Refused(Refusal.for_error(error)) from error

    def _find_hard_obstacle(self) -> Refusal | None:
        tracer = self.tracer
        if not tracer.is_complete:
            return tracer.refusals[-1]
        if ranks.may_communicate(tracer.snapshot.names):
            return COMMUNICATES
        if self.error is None and (unknown := self.extensions() - self._launchers):
            return Refusal(Kind.IRREVERSIBLE, f"`{min(unknown)}` is compiled code that may work on the host")
        # An operation in place adds to an array's autograd history, which its old bytes would not undo.
        has_rewritten_history = any(
            library.has_history(each.value) and library.version(each.value) != each.version
            for each in tracer.snapshot.arrays
            if each.words and (library := each.rule.library)
        )
        is_changed_for_good = has_rewritten_history or any(map(_has_moved, self._backups))
        if is_changed_for_good or tracer.hooks.was_displaced or not self._effects.can_be_undone():
            return IRREVERSIBLE
        return refusal_for_settings(tracer)

    def _find_contested(self, call: Call) -> list[Record]:
        """Return the changed arrays that another thread could have written: all but the arguments."""
        if not self.tracer.is_disturbed:
            return []
        values = call.values()
        objects = [id(each) for each in values if not isinstance(each, tuple | list | dict)]
        own = set(map(id, leaves("", values, objects).values()))
        return [
            record
            for record, before in self._backups.items()
            if id(record.value) not in own and self._read(record.span(), bool(record.words)) != before
        ]

    def _differentiate(self, call: Call) -> Refusal | None:
        """Run a backward pass from the results that need one. It is traced, for the effects of hooks."""
        roots = [(padding_of(leaf), leaf) for _, leaf in self._outputs()]
        roots = [(padding, leaf) for padding, leaf in roots if padding and padding.needs_backward(leaf)]
        if not roots or (padding := roots[0][0]) is None:
            return None
        if ranks.has_other_ranks():
            return COMMUNICATES
        inputs = {each.path: each.value for each in self.tracer.snapshot.arrays}
        arguments = [leaf for _, leaf in roots], inputs
        try:
            self._gradients = eagerly(call, lambda *_: self.tracer.run(padding.gradients, arguments, {}))
        except Exception as error:
            return Refusal(Kind.UNPADDABLE, f"its gradients could not be computed ({first_line(error)})")
        self._effects = self.tracer.without_modes(Effects, self.tracer)
        return self._find_hard_obstacle()

    def _outputs(self) -> Iterator[tuple[str, Any]]:
        """Yield the leaves of the result and of what the call has stored on objects, after their paths."""
        known = self.tracer.snapshot.records
        yield from leaves("result", self._result, known).items()
        for change in self._effects.changes:
            if not change.record.is_memo and (change.record.array is None or not change.is_whole):
                keys, values = change.part.accessor.read(change.record.value, change.keys)
                for key, value in zip(keys, values, strict=True):
                    path = change.part.accessor.label(change.record.path, key)
                    yield from leaves(path, value, known).items()

    def _copy_of(self, leaf: Any) -> Any:
        """Copy an array, or its bytes if its library cannot compare values. Return other leaves as is."""
        if (padding := padding_of(leaf)) is not None:
            return padding.copy(leaf)
        return leaf if (span := span_of(leaf)) is None else self._read(span, True)

    def undo(self, restores_contested: bool = False) -> None:
        """Record what the run did, for `difference`, and restore the arrays, objects and generators."""
        for record in () if restores_contested else self.contested:
            del self._backups[record]
            self._effects.changes = [each for each in self._effects.changes if each.record is not record]
        try:
            self._values = {path: self._copy_of(leaf) for path, leaf in self._outputs()}
        finally:
            self._restore_arrays()
            undo_call(self.tracer, self._effects)
            for restore in self._restorers:
                restore()
            self._result, self._backups = None, {}

    def _restore_arrays(self) -> None:
        # Arrays can overlap, so all are read before any is restored.
        written = []
        for record, before in self._backups.items():
            if _has_moved(record) or (after := self._read(record.span(), bool(record.words))) == before:
                continue
            written.append(record)
            if id(record.value) in self.tracer.snapshot.records:  # and so not ignored
                padding = padding_of(record.value)
                versions = (record.value, padding.copy(record.value)) if padding else (before, after)
                self._writes[id(record.value)] = Write(record.path, *versions)
        for record in written:
            before = self._backups[record]
            self._copy(record.span()[0], describe_buffer(before).address, len(before), bool(record.words))

    def difference(self, other: Rehearsal, chosen: float | None = None, factor: float = 1.0) -> str | None:
        """Describe the first difference between this run and `other`. Both must have been undone.

        The tolerance is the `chosen` one, or else `factor` times the default for the call's precision.
        """
        if other.error is not None:
            return f"it raises {type(other.error).__name__}: {first_line(other.error)}"
        tolerance = closeness.Tolerance(closeness.working_tolerance(self.tracer), chosen, factor)
        wanted, found = dict(self._values), dict(other._values)
        for key, write in (other._writes | self._writes).items():
            wanted[f"{write.path}[...]"] = self._writes[key].after if key in self._writes else write.before
            found[f"{write.path}[...]"] = other._writes[key].after if key in other._writes else write.before
        if text := closeness.first_difference(wanted, found, tolerance):
            return text
        # Some gradients are nothing but rounding errors, so all are measured against the largest of any.
        scale = closeness.largest(self._gradients.values())
        text = closeness.first_difference(self._gradients, other._gradients, tolerance, scale)
        return text and f"the gradient of {text}"
