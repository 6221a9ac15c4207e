"""What a call changed on the host: the difference between its snapshot and the objects as they are now."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from types import ModuleType
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit.cache.checks import facets, host
from cuda_graphkit.cache.checks.constants import are_equal, with_parts
from cuda_graphkit.cache.checks.facets import ABSENT, member_label
from cuda_graphkit.cache.checks.found import FoundConstants
from cuda_graphkit.cache.checks.origins import module_of
from cuda_graphkit.cache.checks.records import Part, Record
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.cache.checks.watch import Watch
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.interop.base import Field

MOVE_IT = (
    "Move that change out of the function, or name the state in `ignore=` if it has no bearing on the work"
)


class Change(NamedTuple):
    """New values under some keys of one part, or with `is_whole` all that it now holds."""

    record: Record
    part: Part
    keys: Sequence[Any]
    values: Sequence[Any]
    old_values: Sequence[Any]
    is_whole: bool

    def path(self) -> str:
        label = member_label if self.record.is_member_table else self.part.facet.label
        return self.record.path if self.is_whole else label(self.record.path, self.keys[0])

    def can_be_undone(self) -> bool:
        if self.record.repair is not None:
            return True
        if self.record.rule.cls is contextvars.ContextVar:  # only its own token can unset one
            return self.old_values[0] is not ABSENT
        if self.is_whole:
            return self.part.facet.can_refill
        return all(key.is_writable for key in self.keys if isinstance(key, Field))

    def can_be_stored(self) -> bool:
        # A copy from the device may be on its way into a host array.
        is_plain = self.record.repair is None and not isinstance(self.part.facet, facets.HostContents)
        return is_plain and self.can_be_undone()

    def undo(self) -> None:
        holder, facet = self.record.value, self.part.facet
        if self.record.repair is not None:
            self.record.repair()
        elif self.is_whole:
            facet.refill(holder, self.part.keys, self.old_values)
        else:
            for key, value in zip(self.keys, self.old_values, strict=True):
                facet.put(holder, key, value)
            if isinstance(facet, facets.Namespace):
                facet.reorder(holder, self.part.order)


def _are_alike(found: FoundConstants, old: Any, new: Any) -> bool:
    return old is new or (are_equal(old, new) and not found.have_replaced(old, new))


def _are_equal_or_renewed(renewed: dict[int, Any], old: Any, new: Any) -> bool:
    if old is new or not are_equal(old, new):
        return old is new
    pairs = zip(with_parts([old]), with_parts([new]), strict=True)
    renewed.update({id(now): now for was, now in pairs if now is not was})
    return True


def _change_in(
    snapshot: Snapshot, record: Record, part: Part, are_stores_alike: Callable[[Any, Any], bool]
) -> Change | None:
    facet, holder, keys, old = part.facet, record.value, part.keys, part.values
    if part.present is not None and isinstance(facet, facets.Namespace):
        table = facet.table(holder)
        if not part.present.issuperset(table):
            added = [
                key
                for key in table
                if key not in part.present and key not in snapshot.ignored.keys_of(holder)
            ]
            added = [key for key in added if record.is_exposed or key in snapshot.names]
            keys, old = [*keys, *added], [*old, *[ABSENT] * len(added)]
    new_keys, new = facet.read(holder, keys)
    is_computed = facet is facets.PROPERTIES or (isinstance(facet, facets.Listed) and not facet.can_refill)
    if is_computed and len(new) == len(old):  # their containers are made anew at each read
        new = [was if type(was) in (list, tuple, dict) else now for was, now in zip(old, new, strict=True)]
    is_stored = not (is_computed or part.is_trusted)
    is_exact = is_stored and facet.can_put and snapshot.distinctions.tells_equals_apart
    are_alike = are_stores_alike if is_stored else are_equal
    if len(new) == len(old) and (new_keys is keys or all(map(are_alike, keys, new_keys))):
        differing = [
            index
            for index, (was, now) in enumerate(zip(old, new, strict=True))
            if was is not now and (is_exact or not are_alike(was, now))
        ]
        if not differing:
            return None
        if facet.can_put:
            pick = [[each[index] for index in differing] for each in (keys, new, old)]
            return Change(record, part, pick[0], pick[1], pick[2], False)
    return Change(record, part, new_keys, new, old, True)


def _with_moves(record: Record, part: Part, change: Change | None) -> Change | None:
    """A key that the call has moved to the end is deleted and stored again."""
    assert isinstance(part.facet, facets.Namespace)
    table, old = part.facet.table(record.value), dict(zip(part.keys, part.values, strict=True))
    last = facets.out_of_order(table, part.order)
    if old.keys().isdisjoint(last):
        return change
    stores = dict(zip(change.keys, change.values, strict=True)) if change else {}
    last = [key for key in last if key in stores or key in old]
    moves = [(key, ABSENT) for key in last if old.get(key, ABSENT) is not ABSENT]
    others = [(key, value) for key, value in stores.items() if key not in last]
    keys, values = zip(*others, *moves, *((key, table[key]) for key in last), strict=True)
    return Change(record, part, keys, values, [old.get(key, ABSENT) for key in keys], False)


def _is_import(key: str, value: object) -> bool:
    """An import puts a module under its own name, in ``sys.modules`` and in its package."""
    return issubclass(type(value), ModuleType) and f".{module_of(value)}".endswith(f".{key}")


def _users_share(change: Change, assigned: Collection[str]) -> Change | None:
    """The rest is a library's own bookkeeping, or an import, and is neither compared nor stored."""
    is_users = [
        key in assigned and not _is_import(key, value)
        for key, value in zip(change.keys, change.values, strict=True)
    ]
    keys, values, old = (
        [*compress(each, is_users)] for each in (change.keys, change.values, change.old_values)
    )
    part, forgotten = change.part, set(change.keys).difference(keys)
    is_kept = [key not in forgotten for key in part.keys]
    part.keys, part.values = [*compress(part.keys, is_kept)], [*compress(part.values, is_kept)]
    if part.present is not None:
        part.present |= forgotten
    return change._replace(keys=keys, values=values, old_values=old) if keys else None


class Effects:
    """The changes since a snapshot was taken.

    To store a constant that the call has found is a change even over an equal one, unless `by_value` is set.
    """

    def __init__(self, snapshot: Snapshot, by_value: bool = False) -> None:
        self.snapshot = snapshot
        self.renewed: dict[int, Any] = {}  # with `by_value`, the constants that have replaced equal ones
        are_alike = (
            partial(_are_equal_or_renewed, self.renewed)
            if by_value
            else partial(_are_alike, FoundConstants(snapshot))
        )
        self.changes: list[Change] = []
        for record in snapshot.all_records():
            for part in record.parts:
                change = _change_in(snapshot, record, part, are_alike)
                if snapshot.distinctions.counts_order(record, part):
                    change = _with_moves(record, part, change)
                if change is not None and part.is_trusted:
                    change = _users_share(change, snapshot.trust.assigned)
                if change is not None:
                    self.changes.append(change)
        self.moved_on = [
            probe for probe in snapshot.probes.values() if probe.read(probe.value) != probe.before
        ]
        self.reclassed = [each for each in snapshot.records.values() if type(each.value) is not each.rule.cls]
        self.reshaped = [
            record
            for record in snapshot.arrays
            if record.words
            and record.rule.reader
            and record.rule.reader.words(record.value)[0] != record.words
        ]

    def can_be_undone(self) -> bool:
        can_restore = all(probe.restore is not None for probe in self.moved_on)
        is_intact = not (self.reshaped or self.reclassed)
        return can_restore and is_intact and all(change.can_be_undone() for change in self.changes)

    def undo(self) -> None:
        """As far as that can be done."""
        self.undo_changes()
        for probe in self.moved_on:
            if probe.restore is not None:
                probe.restore(probe.value, probe.before)

    def undo_changes(self) -> None:
        for change in self.changes:
            if change.can_be_undone():
                change.undo()

    def unchanged_records(self, call_values: Sequence[Any]) -> set[int]:
        """The identities of the objects that are still where the snapshot found them."""
        snapshot = self.snapshot
        changed = {id(change.part) for change in self.changes}
        pending = [record for record in snapshot.all_records() if record.is_root]
        pending += filter(None, map(snapshot.record_of, call_values))
        found = {id(record.value) for record in pending}
        while pending:
            holder = pending.pop()
            for part in holder.parts:
                for value in _left_in_place(holder, part) if id(part) in changed else part.held():
                    if id(value) not in found and (record := snapshot.record_of(value)) is not None:
                        found.add(id(value))
                        pending.append(record)
        return found


def _left_in_place(record: Record, part: Part) -> Iterator[Any]:
    now = part.facet.read(record.value, part.keys)[1]
    yield from (was for was, current in zip(part.values, now, strict=False) if was is current)
    if isinstance(part.facet, facets.Entries):
        yield from part.keys


def undo_call(watch: Watch, effects: Effects) -> None:
    """As far as that can be done, and for what the user ignores too."""
    watch.tracer.unseen(effects.undo)
    watch.tracer.unseen(lambda: Effects(watch.vouched).undo())


def refusal_for_change(watch: Watch, change: Change, kind: Kind, detail: str) -> Refusal:
    """With an adapter's own words, if one knows the object that was changed."""
    holders = [record.value for record in change.record.holders()]
    names = [name.partition("[")[0] for name in reversed(change.path().split("."))]
    place = next(filter(None, map(watch.place_of, names)), "")
    for library in interop.libraries():
        if (advice := library.advice(holders)) is not None:
            return Refusal.of(kind, advice, place)
    return Refusal(kind, detail, place, MOVE_IT)


def refusals_for(watch: Watch, effects: Effects) -> Iterator[Refusal]:
    """For each effect that a replay could not have."""
    for probe in effects.moved_on:
        place = watch.place_of(probe.path.rpartition(".")[2].partition("[")[0])
        if probe.restore is None:
            yield replace(host.advanced(probe.path), place=place)
        else:
            detail = f"it draws random numbers on the host ({probe.path}), which a replay would repeat"
            yield replace(host.RANDOM, detail=detail, place=place)
    for record in effects.reclassed:
        detail = f"it changes the class of `{record.path}`, which a replay would not"
        yield Refusal(Kind.IRREVERSIBLE, detail, watch.place_of("__class__"), MOVE_IT)
    for record in effects.reshaped:
        detail = f"it changes the shape or the memory of `{record.path}` in place"
        yield Refusal(Kind.IRREVERSIBLE, detail, remedy="Give the array its final form before the call")
    for change in effects.changes:
        if not change.can_be_stored():
            kind = Kind.UNSTORABLE if change.can_be_undone() else Kind.IRREVERSIBLE
            yield refusal_for_change(
                watch, change, kind, f"it changes `{change.path()}`, which a replay would not"
            )


def refusal_for_settings(watch: Watch) -> Refusal | None:
    for library, setting, before in watch.settings:
        if watch.involves(library) and setting.counts_for(watch.snapshot.names) and setting.read() != before:
            detail = f"it leaves {setting.name} changed, which a replay would not"
            return Refusal(Kind.IRREVERSIBLE, detail, remedy="Set it outside the function")
    return None
