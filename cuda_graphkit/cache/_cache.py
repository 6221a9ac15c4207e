"""GraphCache, and its choice between a warm-up, a capture and an eager run."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from cuda_graphkit._driver.api import load, refuse_forked_child
from cuda_graphkit.cache._admission import Sighting, watch
from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._convention import convention_of
from cuda_graphkit.cache._effects import READS_REPLACED_ARRAY, moved_arrays, without_addresses
from cuda_graphkit.cache._entry import Entry, Slot
from cuda_graphkit.cache._history import History
from cuda_graphkit.cache._holdings import graveyard
from cuda_graphkit.cache._invoke import stage_named_inputs
from cuda_graphkit.cache._options import Options, parameter_names
from cuda_graphkit.cache._results import check_result
from cuda_graphkit.cache._runner import Runner
from cuda_graphkit.cache._words import Role, Signature
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph._stream import is_being_captured, stream_handle
from cuda_graphkit.interop.base import Uncacheable

if TYPE_CHECKING:
    from cuda_graphkit.document import GraphDocument

DISABLE_VARIABLE = "CUDA_GRAPHKIT_DISABLE"
FEWEST_REMEMBERED = 1024
# After this many new sets of properties in a row, stop examining warm-ups that may never be used.
EXAMINED_NOVELTIES = 16
FOREVER = 2**63


class CacheStats(NamedTuple):
    eager: int
    captures: int
    updates: int
    checked_replays: int
    bypassed_replays: int
    evictions: int
    failures: int
    audits: int
    entries: int
    bytes: int


class GraphCache(Runner):
    """Captures calls as graphs and replays them. docs/cache.md has the rule and each option.

    Parameters
    ----------
    max_entries, max_bytes
        Bounds on the graphs kept and on their temporaries. The default is half the device's memory.
    check
        "arguments" compares the callable and its arguments; "graph" captures on every unbypassed call.
    strict
        Raise CaptureError instead of warning and running eagerly.
    outputs
        "borrow" returns the graph's own arrays, which the next call overwrites, instead of copies.
    copy_inputs
        Names of parameters whose arrays move on every call, and are copied to a fixed place.
    keep_alive
        Objects that the graphs use and that we cannot see. They outlive the last launch.
    audit
        Capture every Nth replay afresh, and raise AuditError if the graph differs.
    guard
        Make work that goes to the wrong stream fail the capture. That briefly forbids the default stream
        to all threads, so None turns it on only while no other thread could be using the GPU.
    """

    __slots__ = ("_most_remembered", "_novelties", "_sightings")

    def __init__(
        self,
        max_entries: int = 64,
        *,
        max_bytes: int | None = None,
        check: Literal["arguments", "graph"] = "arguments",
        strict: bool = False,
        outputs: Literal["copy", "borrow"] = "copy",
        copy_inputs: str | Iterable[str] = (),
        keep_alive: list[object] | tuple[object, ...] = (),
        audit: int = 0,
        guard: bool | None = None,
    ) -> None:
        kept = (keep_alive,) if not isinstance(keep_alive, list | tuple) else tuple(keep_alive)
        staged = parameter_names(copy_inputs)
        super().__init__(Options(max_entries, max_bytes, check, strict, outputs, staged, kept, audit, guard))
        self._enabled = os.environ.get(DISABLE_VARIABLE, "").lower() in ("", "0", "false", "no", "off")
        self._audit_period = audit
        self._sightings: dict[tuple[int, int], Sighting] = {}
        self._most_remembered = max(FEWEST_REMEMBERED, 4 * max_entries)
        self._novelties = 0

    @property
    def stats(self) -> CacheStats:
        """The counters as they stand now."""
        return CacheStats(
            self._eager,
            self._captures,
            self._updates,
            self._checked_replays,
            self._bypassed_replays,
            self._evictions,
            self._failures,
            self._audits,
            len(self._admission.entries),
            self._admission.bytes,
        )

    def explain(self, key: Hashable) -> str:
        """Say why the last call under `key` that was not a replay was not."""
        if not self._enabled:
            return f"graphs are turned off by {DISABLE_VARIABLE}"
        slot = self._slots.get(key)
        return slot.history.explain() if slot else "no call has been seen under this key"

    def documents(self, key: Hashable) -> list[GraphDocument]:
        """Export each graph under `key`, oldest first, with its arguments and results as tensors."""
        entries = list(self._slots[key].entries.values()) if key in self._slots else []
        return [entry.holdings.remains.declare_tensors().to_document() for entry in entries]

    def invalidate(self, key: Hashable) -> None:
        """Forget `key`: its graphs, its generation and its failures. Waits for its launches to end."""
        self._forget([key])

    def clear(self) -> None:
        """Forget every key. The counters keep their values."""
        self._forget(list(self._slots))

    def _forget(self, keys: list[Hashable]) -> None:
        with self._lock:
            for key in keys:
                slot = self._slots.get(key)
                while slot and slot.entries:
                    self._drop(next(iter(slot.entries.values())))
                self._remove_slot(key)
            self._admission.wasted = self._novelties = self._fruitless = 0
        graveyard.sweep(wait=True)

    def _first_call(self, call: Call) -> Any:
        if not callable(call.function):
            raise TypeError(f"run() takes a key and then a function, not a {type(call.function).__name__}.")
        if call.stream is not None:
            stream_handle(call.stream)
        if len(self._slots) >= self._most_remembered:
            with self._lock:
                idle = [key for key, slot in list(self._slots.items()) if not slot.entries]
                for key in idle[: len(idle) // 2]:
                    self._remove_slot(key)
        slot = Slot()
        slot.history = History()
        slot = self._slots.setdefault(call.key, slot)
        try:
            load()
            signature = call.read(slot)
        except (Uncacheable, UnavailableError) as error:
            failure = error
        else:
            return self._miss(call, slot, signature)
        return self._not_replayed(call, slot, None, failure)

    def _miss(self, call: Call, slot: Slot, signature: Signature) -> Any:
        if signature.stream and is_being_captured(signature.stream):
            return self._run_eagerly(call, signature)
        if call.generation and call.generation != slot.generation:
            slot.unbind()
        if not signature.context:
            refuse_forked_child()
        history = slot.history
        if self._options.copy_inputs and stage_named_inputs(call, slot, self._options.copy_inputs):
            signature = call.read(slot)
        key = self._variant_key(signature)
        if slot.recent is not None:
            history.latest, slot.recent = slot.recent.key, None
        if self._options.check == "arguments":
            if slot.rebinding and (entry := self._entry_that_rebinds(slot, key)):
                return self._replay_rebinding(call, slot, entry)
            if history.latest is not None and history.latest != key:
                history.change, history.note = (history.latest, key), None
            history.latest = key
        if self._novelties < EXAMINED_NOVELTIES:
            history.convention = convention_of(call.function)

        self._clock += 1
        sighting = self._sightings.get((history.serial, hash(key)))
        if sighting is None:
            sighting = self._sight(history, key)
            self._novelties += 1
            self._fruitless += 1
            if self._novelties > EXAMINED_NOVELTIES:
                return self._run_eagerly(call, signature)
            return self._warm_up(call, slot, signature, sighting)
        return self._seen_again(call, slot, signature, sighting, key in slot.entries)

    def _sight(self, history: History, key: bytes) -> Sighting:
        # A hash is enough here: a sighting decides when to capture, never what to replay.
        if len(self._sightings) >= self._most_remembered:
            items = list(self._sightings.items())
            self._sightings = dict(itertools.islice(items, len(items) // 2, None))
        return self._sightings.setdefault((history.serial, hash(key)), Sighting(self._clock))

    def _warm_up(self, call: Call, slot: Slot, signature: Signature, sighting: Sighting) -> Any:
        """Run eagerly, and learn from the run whether a replay could stand in for it."""
        result = self._run_eagerly(call, signature)
        if self._options.check == "graph":
            sighting.watchers = []
            return result
        watchers = [watch(value) for _, _, value in signature.find(Role.OPAQUE)]
        try:
            after = call.read(slot)
            moved = moved_arrays(signature, after, slot.history.convention.positional)
            if moved and slot.history.rebinding_fails:
                raise Uncacheable(READS_REPLACED_ARRAY)
            check_result(result, after.values())
            if moved:
                self._sight(slot.history, after.key()).watchers = watchers
            sighting.refusal, sighting.wait = None, 0
        except Uncacheable as refusal:
            # Lazy initialisation looks the same, so say nothing unless these properties come again.
            sighting.refusal, sighting.wait = str(refusal), FOREVER
            slot.history.note = f"runs eagerly: {refusal}"
        sighting.watchers = watchers
        return result

    def _seen_again(
        self, call: Call, slot: Slot, signature: Signature, sighting: Sighting, is_recapture: bool
    ) -> Any:
        if sighting.refusal is not None and sighting.is_warm():
            if sighting.wait == FOREVER:
                sighting.wait -= not self._options.strict
                return self._fall_back(call, slot, signature, sighting.refusal, None)
            if sighting.wait and not self._options.strict:
                sighting.wait -= 1
                slot.history.note = f"runs eagerly: {sighting.refusal}"
                return self._run_eagerly(call, signature)

        with self._lock:
            delay = None if is_recapture else self._admission.refusal(sighting, self._max_bytes)
        sighting.last_seen = self._clock
        if delay:
            self._fruitless += 1
            slot.history.note = f"runs eagerly for now: {delay}"
            return self._run_eagerly(call, signature)
        self._novelties = self._fruitless = 0
        slot.history.convention = convention_of(call.function)
        if not sighting.is_warm() or not signature.context:
            return self._warm_up(call, slot, signature, sighting)
        return self._capture(call, slot, signature, sighting, None)

    def _entry_that_rebinds(self, slot: Slot, key: bytes) -> Entry | None:
        """An entry that differs only in arrays that it would replace anyway, such as gradients."""
        for entry in slot.rebinding:
            offsets = entry.rebound_offsets
            if len(key) == len(entry.key) and without_addresses(key, offsets) == without_addresses(
                entry.key, offsets
            ):
                return entry
        return None

    def _replay_rebinding(self, call: Call, slot: Slot, entry: Entry) -> Any:
        for scope in entry.holdings.remains.scopes.values():
            scope.reattach()
        signature = call.read(slot)
        if signature.key() != entry.key:
            self._drop(entry)
            return self._run_eagerly(call, signature)
        return self._replay(call, slot, entry, signature)

    def _audit(self, call: Call, slot: Slot, entry: Entry, bypassed: bool) -> Any:
        signature = call.read(slot)
        if is_being_captured(signature.stream):
            return self._run_eagerly(call, signature)
        sighting = self._sight(slot.history, self._variant_key(signature))
        captures = self._captures
        result = self._capture(call, slot, signature, sighting, entry)
        if self._captures != captures:
            self._audits += 1
            self._bypassed_replays += bypassed
            self._checked_replays += not bypassed
        return result
