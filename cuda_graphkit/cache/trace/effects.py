"""Finds what a call changed on the host, by comparing its snapshot with the objects as they are now."""

from __future__ import annotations

import contextvars
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from types import CellType, ModuleType
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state.accessors import ABSENT, member_label
from cuda_graphkit.cache.state.constants import are_equal, is_constant
from cuda_graphkit.cache.state.origins import module_of
from cuda_graphkit.cache.state.records import FieldValues, Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.cache.trace import side_effects
from cuda_graphkit.cache.trace.trace import Trace
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.interop.base import Field

MOVE_IT = (
    "Move that change out of the function, or name the state in `ignore=` if it has no bearing on the work"
)


class Change(NamedTuple):
    """A change to one part of a record: new values under `keys`, or all the new contents if `is_whole`."""

    record: Record
    part: FieldValues
    keys: Sequence[Any]
    values: Sequence[Any]
    old_values: Sequence[Any]
    is_whole: bool

    def path(self) -> str:
        label = member_label if self.record.is_member_table else self.part.accessor.label
        return self.record.path if self.is_whole else label(self.record.path, self.keys[0])

    def only(self, chosen: Sequence[bool]) -> Change | None:
        """Return the change under the `chosen` keys alone, or None if none is chosen."""
        keys, values, old = ([*compress(each, chosen)] for each in (self.keys, self.values, self.old_values))
        return self._replace(keys=keys, values=values, old_values=old) if keys else None

    def signatures(self) -> list[Hashable]:
        """Return an identifier for each key, or one for a whole change, that is the same in every run."""
        keys = [len(self.values) - len(self.old_values)] if self.is_whole else self.keys
        names = (key.name if isinstance(key, Field) else key if is_constant(key) else None for key in keys)
        return [(self.record.last_name(), name) for name in names]

    def appended(self) -> Sequence[Any]:
        """Return the new items if this change only appends to a list, and otherwise nothing."""
        is_list = self.is_whole and self.part.accessor is accessors.LIST_ITEMS
        has_grown = is_list and all(map(operator.is_, self.old_values, self.values))
        return self.values[len(self.old_values) :] if has_grown else ()

    def can_be_undone(self) -> bool:
        if self.record.is_memo:
            return True
        if self.record.rule.cls is contextvars.ContextVar:  # Only the token from `set` can unset one.
            return self.old_values[0] is not ABSENT
        if self.is_whole:
            return self.part.accessor.can_refill
        return not isinstance(self.part.accessor, accessors.Fields) or all(
            key.is_writable for key in self.keys
        )

    def can_be_stored(self) -> bool:
        # A replay cannot store into a host array, because a download into it may be pending.
        is_plain = not self.record.is_memo and not isinstance(self.part.accessor, accessors.HostContents)
        return is_plain and self.can_be_undone()

    def redo(self, translate: Callable[[Any], Any]) -> None:
        """Make the change again, with each object replaced by what `translate` gives for it."""
        holder, accessor = translate(self.record.value), self.part.accessor
        if appended := self.appended():
            list.extend(holder, map(translate, appended))
        elif self.is_whole:
            accessor.refill(holder, self.keys, [*map(translate, self.values)])
        else:
            for key, value in zip(self.keys, self.values, strict=True):
                accessor.put(holder, key, translate(value))

    def undo(self) -> None:
        holder, accessor = self.record.value, self.part.accessor
        if self.record.clear_memo is not None:
            self.record.clear_memo()
        elif self.appended():
            list.__delitem__(holder, slice(len(self.old_values), len(self.values)))
        elif self.is_whole:
            accessor.refill(holder, self.part.keys, self.old_values)
        else:
            for key, value in zip(self.keys, self.old_values, strict=True):
                accessor.put(holder, key, value)
            if isinstance(accessor, accessors.Namespace | accessors.Entries):
                accessor.reorder(holder, self.part.order or self.part.keys)


def _change_of_keys(
    record: Record, part: FieldValues, keys: Sequence[Any], values: Sequence[Any]
) -> Change | None:
    """Describe a dict's added, removed or moved keys one by one, so that other threads' entries are kept."""
    old, new = dict(zip(part.keys, part.values, strict=True)), dict(zip(keys, values, strict=True))
    last = dict.fromkeys(accessors.out_of_order(new, old))
    stores = [(key, ABSENT) for key in old if key not in new or key in last]
    stores += [(key, value) for key, value in new.items() if key in last or not are_equal(old[key], value)]
    keys, values = [key for key, _ in stores], [value for _, value in stores]
    return Change(record, part, keys, values, [old.get(key, ABSENT) for key in keys], False) if keys else None


def change_in(record: Record, part: FieldValues, is_guarded: Callable[[Record, Any], bool]) -> Change | None:
    """Compare one part with its object as it is now. A new name counts only if it `is_guarded`."""
    accessor, holder, keys, old = part.accessor, record.value, part.keys, part.values
    if part.present is not None and isinstance(accessor, accessors.Namespace):
        table = accessor.table(holder)
        if not part.present.issuperset(table):
            added = [key for key in table if key not in part.present and is_guarded(record, key)]
            keys, old = [*keys, *added], [*old, *[ABSENT] * len(added)]
    new_keys, new = accessor.read(holder, keys)
    is_computed = accessor is accessors.PROPERTIES or (
        isinstance(accessor, accessors.Listed) and not accessor.can_refill
    )
    if is_computed and len(new) == len(old):  # A getter returns a new container at each read.
        new = [was if type(was) in (list, tuple, dict) else now for was, now in zip(old, new, strict=True)]
    if len(new) == len(old) and (new_keys is keys or all(map(are_equal, keys, new_keys))):
        differing = [
            index
            for index, (was, now) in enumerate(zip(old, new, strict=True))
            if was is not now and not are_equal(was, now)
        ]
        if not differing:
            return None
        if accessor.can_put:
            pick = [[each[index] for index in differing] for each in (keys, new, old)]
            return Change(record, part, pick[0], pick[1], pick[2], False)
    if isinstance(accessor, accessors.Entries):
        return _change_of_keys(record, part, new_keys, new)
    return Change(record, part, new_keys, new, old, True)


def _is_import(key: str, value: object) -> bool:
    """Return whether this is a module under its own name, as an import stores it."""
    return issubclass(type(value), ModuleType) and f".{module_of(value)}".endswith(f".{key}")


def _keep_users_assignments(change: Change, assigned: Collection[str]) -> Change | None:
    """Return the part of a change to a library's namespace that the user's code assigned.

    The other keys are imports or the library's own bookkeeping. They are removed from the snapshot, so that
    they are neither guarded nor replayed.
    """
    is_users = [
        key in assigned and not _is_import(key, value)
        for key, value in zip(change.keys, change.values, strict=True)
    ]
    users = change.only(is_users)
    part, forgotten = change.part, set(change.keys).difference(users.keys if users else ())
    is_kept = [key not in forgotten for key in part.keys]
    part.keys, part.values = [*compress(part.keys, is_kept)], [*compress(part.values, is_kept)]
    if part.present is not None:
        part.present |= forgotten
    return users


def _could_write(trace: Trace, change: Change) -> list[bool]:
    """Return, for each of the change's signatures, whether the traced code could have caused it."""
    record, accessor = change.record, change.part.accessor
    if record.rule.cls is CellType:
        return [record.path in trace.assigned_names]
    if isinstance(accessor, accessors.Namespace) and not record.is_exposed:
        return [key in trace.assigned_names for key in change.keys]
    if isinstance(accessor, accessors.Fields) and not record.is_exposed and record.array is None:
        return [key.name in trace.assigned_names for key in change.keys]
    is_container = isinstance(
        accessor, accessors.Entries | accessors.Items | accessors.Members | accessors.DequeItems
    )
    return [trace.may_write_items or not is_container] * len(change.signatures())


class Effects:
    """The changes that a call has made since its snapshot was taken.

    If other threads or a signal handler ran, a difference need not come from the call. It then counts only if
    the call's code could have made it and, in a capture, if the warm-up made it too. The paths of the other
    differences are in `foreign`, and they are neither undone nor repeated.
    """

    def __init__(self, tracer: Tracer, snapshot: Snapshot | None = None) -> None:
        snapshot = self.snapshot = snapshot or tracer.snapshot
        self._disturbed_trace = tracer.trace if tracer.is_disturbed else None
        self.changes: list[Change] = []
        self.foreign: list[str] = []
        for record in snapshot.all_records():
            for part in record.parts:
                change = change_in(record, part, self._is_guarded)
                if change is not None and part.is_trusted:
                    change = _keep_users_assignments(change, snapshot.users_assignments)
                if change is not None and (change := self._without_foreign(change)) is not None:
                    self.changes.append(change)
        consumed, records = snapshot.consumed.values(), snapshot.records.values()
        self.moved_on = [
            each for each in consumed if each.read(each.value) != each.before and self._is_own(each.path)
        ]
        self.reclassed = [
            each for each in records if type(each.value) is not each.rule.cls and self._is_own(each.path)
        ]
        self.reshaped = [
            each
            for each in snapshot.arrays
            if each.words and each.rule.reader and each.rule.reader.words(each.value)[0] != each.words
            if self._is_own(each.path)
        ]

    def _is_guarded(self, record: Record, key: Any) -> bool:
        is_reached = record.is_exposed or key in self.snapshot.names
        return is_reached and key not in self.snapshot.ignored.keys_of(record.value)

    def _is_own(self, path: str) -> bool:
        trace = self._disturbed_trace
        is_own = trace is None or trace.writes is None or path in trace.writes
        self.foreign += [] if is_own else [path]
        return is_own

    def _without_foreign(self, change: Change) -> Change | None:
        if (trace := self._disturbed_trace) is None or change.record.is_memo:
            return change
        is_own = [
            is_possible and (trace.writes is None or signature in trace.writes)
            for is_possible, signature in zip(_could_write(trace, change), change.signatures(), strict=True)
        ]
        if all(is_own):
            return change
        self.foreign.append(change.path())
        return None if change.is_whole else change.only(is_own)

    def signatures(self) -> set[Hashable]:
        """Return the signatures of all the changes, which a warm-up stores in `Trace.writes`."""
        return {
            *(each for change in self.changes for each in change.signatures()),
            *(each.path for each in self.moved_on),
        }

    def can_be_undone(self) -> bool:
        can_restore = all(probe.restore is not None for probe in self.moved_on)
        is_intact = not (self.reshaped or self.reclassed)
        return can_restore and is_intact and all(change.can_be_undone() for change in self.changes)

    def undo(self) -> None:
        """Undo the changes that can be undone, and rewind the host's random generators."""
        self.undo_changes()
        for probe in self.moved_on:
            if probe.restore is not None:
                probe.restore(probe.value, probe.before)

    def undo_changes(self) -> None:
        for change in self.changes:
            if change.can_be_undone():
                change.undo()

    def unchanged_records(self, call_values: Sequence[Any]) -> set[int]:
        """Return the IDs of the objects that can still be reached where the snapshot found them."""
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


def _left_in_place(record: Record, part: FieldValues) -> Iterator[Any]:
    now = part.accessor.read(record.value, part.keys)[1]
    yield from (was for was, current in zip(part.values, now, strict=False) if was is current)
    if isinstance(part.accessor, accessors.Entries):
        yield from part.keys


def clear_memos_of_temporaries(tracer: Tracer) -> None:
    """Clear each ``lru_cache`` that the call has filled under an array which it made itself.

    No later call can hit such an entry, so the function runs every time, and a replay can do without it.
    """

    def is_temporary(value: Any) -> bool:
        return rule_of(value).reader is not None and tracer.snapshot.record_of(value) is None

    for record in () if tracer.has_exempted else tracer.snapshot.all_records():
        if record.clear_memo is not None:
            known = {id(key) for part in record.parts for key in part.keys}
            added = [
                key if isinstance(key, tuple) else (key,) for key in [*record.value] if id(key) not in known
            ]
            if any(is_temporary(each) for key in added for each in key):
                record.clear_memo()
                record.parts = []  # It needs no guard either.


def undo_call(tracer: Tracer, effects: Effects) -> None:
    """Undo the call's effects as far as possible, including those on the state in `ignore=`."""
    tracer.without_modes(effects.undo)
    tracer.without_modes(lambda: Effects(tracer, tracer.ignored_state).undo())


def refusal_for_change(tracer: Tracer, change: Change, kind: Kind, detail: str) -> Refusal:
    """Return the refusal for a change, with an adapter's advice if it has some for the changed object."""
    holders = [record.value for record in change.record.holders()]
    names = [name.partition("[")[0] for name in reversed(change.path().split("."))]
    place = next(filter(None, map(tracer.place_of, names)), "")
    for library in interop.libraries():
        if (advice := library.advice(holders)) is not None:
            return Refusal.of(kind, advice, place)
    return Refusal(kind, detail, place, MOVE_IT)


def refusals_for(tracer: Tracer, effects: Effects) -> Iterator[Refusal]:
    """Yield a refusal for each effect that a replay could not repeat."""
    if effects.foreign and tracer.trace.writes is not None:  # The graph may have the old value or the new.
        yield Refusal(
            Kind.DISTURBED,
            f"another thread or a signal handler changed `{effects.foreign[0]}` during its capture",
        )
    for probe in effects.moved_on:
        place = tracer.place_of(probe.path.rpartition(".")[2].partition("[")[0])
        if probe.restore is None:
            yield replace(side_effects.advanced(probe.path), place=place)
        else:
            detail = f"it draws random numbers on the host ({probe.path}), which a replay would repeat"
            yield replace(side_effects.RANDOM, detail=detail, place=place)
    for record in effects.reclassed:
        detail = f"it changes the class of `{record.path}`, which a replay would not"
        yield Refusal(Kind.IRREVERSIBLE, detail, tracer.place_of("__class__"), MOVE_IT)
    for record in effects.reshaped:
        detail = f"it changes the shape or the memory of `{record.path}` in place"
        yield Refusal(Kind.IRREVERSIBLE, detail, remedy="Give the array its final form before the call")
    for change in effects.changes:
        if not change.can_be_stored():
            kind = Kind.UNSTORABLE if change.can_be_undone() else Kind.IRREVERSIBLE
            yield refusal_for_change(
                tracer, change, kind, f"it changes `{change.path()}`, which a replay would not"
            )


def refusal_for_settings(tracer: Tracer) -> Refusal | None:
    for library, setting, before in tracer.settings:
        if (
            tracer.involves(library)
            and setting.counts_for(tracer.snapshot.names)
            and setting.read() != before
        ):
            detail = f"it leaves {setting.name} changed, which a replay would not"
            return Refusal(Kind.IRREVERSIBLE, detail, remedy="Set it outside the function")
    return None
