"""Adds entries to a cache and evicts them, also when the device runs short of memory."""

from __future__ import annotations

import logging
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.cache.memory.pools import bytes_in_pools
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import capture_lock, release_queue
from cuda_graphkit.cache.options import Options
from cuda_graphkit.cache.policy.admission import Admission, footprint_of
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.table._table import Entry, KeyState, Table

log = logging.getLogger("cuda_graphkit")

NEGLIGIBLE_BYTES = 64 << 20
SHORTAGE = "its graph was evicted, because the device ran short of memory"

_all_stores: weakref.WeakSet[EntryStore] = weakref.WeakSet()


class EntryStore:
    """Holds one cache's entries. The Table and the Admission both list them, and change under one lock."""

    def __init__(self, table: Table, options: Options) -> None:
        self.table, self.admission = table, Admission(options.max_entries)
        self.max_bytes = options.max_bytes
        self.lock = threading.RLock()
        _all_stores.add(self)

    def byte_limit(self) -> int:
        if self.max_bytes is None:
            self.max_bytes = calls.call("cuDeviceTotalMem", calls.call("cuCtxGetDevice")) // 2
        return self.max_bytes

    def make_room(self, footprint: Regions) -> list[Entry]:
        admission, evicted, limit = self.admission, [], self.byte_limit()
        with self.lock:
            while len(admission.entries) >= admission.max_entries or admission.bytes_with(footprint) > limit:
                if (victim := admission.oldest()) is None:
                    break
                self.lose(victim, "its graph was evicted. Raise max_entries or max_bytes")
                evicted.append(victim)
        return evicted

    def install(self, key: Hashable, state: KeyState, entry: Entry, evict_with: Iterable[object]) -> None:
        """Add an entry, which is evicted when any object in `evict_with` is collected."""
        weak_store, weak_entry = weakref.ref(self), weakref.ref(entry)

        def evict(reason: str, is_waste: bool = False) -> None:
            if (store := weak_store()) is not None and (victim := weak_entry()) is not None:
                store.lose(victim, reason, is_waste)

        is_finalizing = sys.is_finalizing  # by then, modules have lost their globals

        def on_collected(_: object) -> None:
            if not is_finalizing():
                evict("an object that its graph was captured with has been collected", is_waste=True)

        entry.resources.evict = evict
        for library in interop.libraries():
            library.call_on_shortage(give_back_memory)
        entry.key, entry.weak_references = key, []
        for target in evict_with:
            with suppress(TypeError):
                entry.weak_references.append(weakref.ref(target, on_collected))
        with self.lock:
            if self.table.states.get(key) is not state:  # invalidated meanwhile
                entry.program.retire()
                return
            self.table.clock += 1
            entry.last_used = self.table.clock
            state.add(entry)
            self.admission.add(entry)

    def lose(self, entry: Entry, reason: str, is_waste: bool = True) -> None:
        """Evict an entry and record why. With `is_waste`, an early eviction delays later captures."""
        with self.lock:
            if entry in self.admission.entries:
                log.debug("%r: %s", entry.key, reason)
                self.table.evictions += 1
                if is_waste:
                    self.admission.note_loss(entry)
                self.table.states[entry.key].history.note = reason
                self.drop(entry)

    def drop(self, entry: Entry) -> None:
        with self.lock:
            if entry in self.admission.entries:
                self.admission.remove(entry)
                state = self.table.states[entry.key]
                if state.recent is entry and entry.last_used > state.history.latest_at:
                    state.history.latest, state.history.latest_at = entry.guards, entry.last_used
                state.remove(entry)

    def disabler(self, key: Hashable, structure: int, evicts: bool) -> Callable[[Refusal | None], None]:
        """Return a function that, given a refusal, keeps calls of this structure eager from then on."""
        weak_store = weakref.ref(self)

        def disable(refusal: Refusal | None) -> None:
            if (store := weak_store()) is not None and (state := store.table.states.get(key)) is not None:
                if refusal is not None:
                    state.history.disabled = {**state.history.disabled, structure: refusal}
                for entry in state.groups.get(structure, ()) if evicts else ():
                    store.lose(
                        entry, "its graph was evicted, since such calls now run eagerly", is_waste=False
                    )

        return disable

    def relieve_pressure(self, refusal: Refusal | None) -> None:
        """Evict entries if memory is short. Call this after each capture, with its refusal if it failed."""
        try:
            self._relieve_pressure(refusal is not None and refusal.kind is Kind.OUT_OF_MEMORY)
        except Exception:  # The call has had its effect, or will have it eagerly.
            log.warning("could not make room on the device", exc_info=True)

    def _relieve_pressure(self, is_urgent: bool) -> None:
        """Evict until all caches together hold no more than is left for the user's own arrays."""
        caches = sorted(_all_stores, key=lambda each: each is not self)
        held = bytes_in_pools()
        if held < NEGLIGIBLE_BYTES and not is_urgent:
            return
        limits = (library.headroom() for library in interop.libraries())
        free = min([calls.call("cuMemGetInfo")[0], *(each for each in limits if each is not None)])
        wanted = held // 2 if is_urgent else (held - free) // 2
        if not is_urgent and (latest := self.admission.latest()) is not None:
            wanted = min(wanted, held - footprint_of(latest).size() - NEGLIGIBLE_BYTES)
        if wanted > 0 or is_urgent:
            for store in caches:
                wanted -= store._evict_bytes(wanted, keeps_one=store is self and not is_urgent)
            release_queue.sweep(wait=True, is_urgent=is_urgent)

    def evict_all_that_hold_memory(self) -> None:
        for entry in list(self.admission.entries):
            if entry.resources.temporaries.size():
                self.lose(entry, SHORTAGE)

    def _evict_bytes(self, wanted: int, keeps_one: bool) -> int:
        """Evict the oldest entries until `wanted` bytes are free, and return the bytes that were freed."""
        admission, before = self.admission, self.admission.bytes
        with self.lock:
            while (
                before - admission.bytes < wanted and admission.bytes and len(admission.entries) > keeps_one
            ):
                if (victim := admission.oldest()) is None:
                    break
                self.lose(victim, SHORTAGE)
        return before - admission.bytes


def give_back_memory() -> None:
    """Evict every entry that holds memory, because one of the user's allocations has failed."""
    if capture_lock.locked():  # a capture that runs short relieves the pressure itself
        return
    for store in list(_all_stores):
        store.evict_all_that_hold_memory()
    release_queue.sweep(wait=True)
