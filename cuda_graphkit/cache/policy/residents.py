"""A cache's variants: how they come in, and how they go."""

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
from cuda_graphkit.cache.table._states import KeyState, Table, Variant

log = logging.getLogger("cuda_graphkit")

NEGLIGIBLE_BYTES = 64 << 20
SHORTAGE = "its graph was evicted, because the device ran short of memory"

_all_residents: weakref.WeakSet[Residents] = weakref.WeakSet()


class Residents:
    """Keeps the table and the admission's account in step, under one lock."""

    def __init__(self, table: Table, options: Options) -> None:
        self.table, self.admission = table, Admission(options.max_entries)
        self.max_bytes = options.max_bytes
        self.lock = threading.RLock()
        _all_residents.add(self)

    def byte_limit(self) -> int:
        if self.max_bytes is None:
            self.max_bytes = calls.call("cuDeviceTotalMem", calls.call("cuCtxGetDevice")) // 2
        return self.max_bytes

    def make_room(self, footprint: Regions) -> list[Variant]:
        admission, evicted, limit = self.admission, [], self.byte_limit()
        with self.lock:
            while len(admission.variants) >= admission.max_entries or admission.bytes_with(footprint) > limit:
                if (victim := admission.oldest()) is None:
                    break
                self.lose(victim, "its graph was evicted. Raise max_entries or max_bytes")
                evicted.append(victim)
        return evicted

    def install(self, key: Hashable, state: KeyState, variant: Variant, mortals: Iterable[object]) -> None:
        """The variant goes when one of the `mortals` does."""
        owner, watched = weakref.ref(self), weakref.ref(variant)

        def evict(reason: str, is_waste: bool = False) -> None:
            if (residents := owner()) is not None and (victim := watched()) is not None:
                residents.lose(victim, reason, is_waste)

        is_finalizing = sys.is_finalizing  # by then, modules have lost their globals

        def on_death(_: object) -> None:
            if not is_finalizing():
                evict("an object that its graph was captured with has been collected", is_waste=True)

        variant.resources.evict = evict
        for library in interop.libraries():
            library.call_on_shortage(give_back_memory)
        variant.key, variant.watchers = key, []
        for mortal in mortals:
            with suppress(TypeError):
                variant.watchers.append(weakref.ref(mortal, on_death))
        with self.lock:
            if self.table.states.get(key) is not state:  # invalidated meanwhile
                variant.program.retire()
                return
            self.table.clock += 1
            variant.last_used = self.table.clock
            state.add(variant)
            self.admission.add(variant)

    def lose(self, variant: Variant, reason: str, is_waste: bool = True) -> None:
        """Without `is_waste` it goes for its pool's sake, which says nothing against capturing its like."""
        with self.lock:
            if variant in self.admission.variants:
                log.debug("%r: %s", variant.key, reason)
                self.table.evictions += 1
                if is_waste:
                    self.admission.note_loss(variant)
                self.table.states[variant.key].history.note = reason
                self.drop(variant)

    def drop(self, variant: Variant) -> None:
        with self.lock:
            if variant in self.admission.variants:
                self.admission.remove(variant)
                state = self.table.states[variant.key]
                if state.recent is variant and variant.last_used > state.history.latest_at:
                    state.history.latest, state.history.latest_at = variant.guards, variant.last_used
                state.remove(variant)

    def barrier(self, key: Hashable, structure: int, evicts: bool) -> Callable[[Refusal | None], None]:
        """Return a function that keeps calls of this structure eager from then on, given a refusal."""
        owner = weakref.ref(self)

        def bar(refusal: Refusal | None) -> None:
            if (residents := owner()) is not None and (state := residents.table.states.get(key)) is not None:
                if refusal is not None:
                    state.history.barred = {**state.history.barred, structure: refusal}
                for variant in state.groups.get(structure, ()) if evicts else ():
                    residents.lose(variant, "its graph was evicted after an error", is_waste=False)

        return bar

    def relieve_pressure(self, refusal: Refusal | None) -> None:
        """Call this after each capture, with its refusal if it has failed."""
        try:
            self._relieve_pressure(refusal is not None and refusal.kind is Kind.OUT_OF_MEMORY)
        except Exception:  # The call has had its effect, or will have it eagerly.
            log.warning("could not make room on the device", exc_info=True)

    def _relieve_pressure(self, is_urgent: bool) -> None:
        """Evict until all caches together hold no more than is left for the user's own arrays."""
        caches = sorted(_all_residents, key=lambda each: each is not self)
        held = bytes_in_pools()
        if held < NEGLIGIBLE_BYTES and not is_urgent:
            return
        limits = (library.headroom() for library in interop.libraries())
        free = min([calls.call("cuMemGetInfo")[0], *(each for each in limits if each is not None)])
        wanted = held // 2 if is_urgent else (held - free) // 2
        if not is_urgent and (latest := self.admission.latest()) is not None:
            wanted = min(wanted, held - footprint_of(latest).size() - NEGLIGIBLE_BYTES)
        if wanted > 0 or is_urgent:
            for residents in caches:
                wanted -= residents._evict_bytes(wanted, spares=residents is self and not is_urgent)
            release_queue.sweep(wait=True, is_urgent=is_urgent)

    def evict_all_that_hold_memory(self) -> None:
        for variant in list(self.admission.variants):
            if variant.resources.temporaries.size():
                self.lose(variant, SHORTAGE)

    def _evict_bytes(self, wanted: int, spares: bool) -> int:
        """With `spares`, the most recent variant stays."""
        admission, before = self.admission, self.admission.bytes
        with self.lock:
            while before - admission.bytes < wanted and admission.bytes and len(admission.variants) > spares:
                if (victim := admission.oldest()) is None:
                    break
                self.lose(victim, SHORTAGE)
        return before - admission.bytes


def give_back_memory() -> None:
    """A library has failed to allocate for the user. A graph can be captured again, and their work cannot."""
    if capture_lock.locked():  # a capture that runs short relieves the pressure itself
        return
    for residents in list(_all_residents):
        residents.evict_all_that_hold_memory()
    release_queue.sweep(wait=True)
