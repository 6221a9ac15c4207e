"""A cache's entries: how they come in, and how they go."""

from __future__ import annotations

import threading
import weakref

from cuda_graphkit.cache._admission import Admission, watch
from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._dispatch import Dispatcher
from cuda_graphkit.cache._entry import Entry, Slot
from cuda_graphkit.cache._options import Options
from cuda_graphkit.cache._words import Role, Signature


class Store(Dispatcher):
    # With a __dict__, every `cache.run` would first be looked for in there.
    __slots__ = (
        "__weakref__",
        "_admission",
        "_audits",
        "_captures",
        "_eager",
        "_evictions",
        "_failures",
        "_lock",
        "_max_bytes",
        "_options",
        "_updates",
    )

    def __init__(self, options: Options) -> None:
        self._options = options
        self._max_bytes = options.max_bytes
        self._admission = Admission(options.max_entries)
        self._lock = threading.RLock()
        self._eager = self._captures = self._updates = self._evictions = self._failures = self._audits = 0

    def _variant_key(self, signature: Signature) -> bytes:
        if self._options.check == "arguments":
            return signature.key()
        return f"{signature.context} {signature.stream}".encode()

    def _make_room(self, size: int) -> list[Entry]:
        admission, evicted = self._admission, []
        while len(admission.entries) >= admission.max_entries or admission.bytes + size > (
            self._max_bytes or 0
        ):
            victim = admission.oldest()
            if victim is None:
                break
            self._lose(victim, "its graph was evicted. Raise max_entries or max_bytes")
            evicted.append(victim)
        return evicted

    def _install(self, call: Call, slot: Slot, entry: Entry, signature: Signature) -> None:
        cache, watched = weakref.ref(self), weakref.ref(entry)

        def on_death(_: object) -> None:
            if (owner := cache()) is not None and (orphan := watched()) is not None:
                owner._lose(orphan, "an object that its graph was captured with has been collected")

        entry.key, entry.slot_key = self._variant_key(signature), call.key
        if self._options.check == "arguments":
            entry.watchers = [watch(value, on_death) for _, _, value in signature.find(Role.OPAQUE)]
            slot.history.latest = entry.key
        with self._lock:
            if self._slots.get(call.key) is not slot:  # invalidated meanwhile
                return
            self._clock += 1
            entry.alive, entry.last_used = True, self._clock
            slot.entries[entry.key] = entry
            if entry.rebound_offsets:
                slot.rebinding += (entry,)
            self._admission.add(entry)
            if call.generation:
                slot.bind(call.generation, entry, signature, call)

    def _lose(self, entry: Entry, reason: str) -> None:
        with self._lock:
            if entry.alive:
                self._evictions += 1
                self._admission.note_loss(entry)
                self._slots[entry.slot_key].history.note = reason
                self._drop(entry)

    def _drop(self, entry: Entry) -> None:
        with self._lock:
            if not entry.alive:
                return
            entry.alive = False
            self._admission.remove(entry)
            slot = self._slots[entry.slot_key]
            del slot.entries[entry.key]
            slot.rebinding = tuple(each for each in slot.rebinding if each is not entry)
            if slot.recent is entry:
                slot.history.latest, slot.recent = entry.key, None
            if slot.bound is entry:
                slot.unbind()
