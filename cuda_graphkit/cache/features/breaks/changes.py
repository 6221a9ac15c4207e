"""Finds what a marked function has changed in the objects that the rest of the call can read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards._kinds import Flag
from cuda_graphkit.cache.guards.listing import Guard
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state.constants import are_equal
from cuda_graphkit.cache.state.records import FieldValues, Record
from cuda_graphkit.cache.state.rules import rule_of
from cuda_graphkit.cache.trace.effects import Change, change_in


def are_the_same(before: Sequence[Any], after: Sequence[Any]) -> bool:
    return len(before) == len(after) and all(map(are_equal, before, after))


def parts_of(value: Any) -> list[FieldValues]:
    """Read all that a container or a plain object holds."""
    rule = rule_of(value)
    parts = [FieldValues(each, *each.read(value, ())) for each in rule.accessors]
    if rule.fields:
        parts.append(FieldValues(accessors.FIELDS, *accessors.FIELDS.read(value, rule.fields)))
    if rule.namespace is accessors.ATTRIBUTES:
        table = accessors.ATTRIBUTES.table(value)
        parts.append(FieldValues(accessors.ATTRIBUTES, [*table], [*table.values()]))
        parts[-1].list_keys(table)
    return parts


def change_of(holder: Any, part: FieldValues) -> Change | None:
    return change_in(Record(holder, rule_of(holder), "", None), part, lambda record, key: True)


class ObjectContents:
    """The contents that some objects had when this was made."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._objects = {id(each): (each, parts_of(each)) for each in objects}

    def parts_of(self, value: Any) -> list[FieldValues]:
        """Return the contents that `value` had, or its present ones if it is not among the objects."""
        return self._objects[id(value)][1] if id(value) in self._objects else parts_of(value)

    def changes(self) -> list[Change]:
        found = (change_of(value, part) for value, parts in self._objects.values() for part in parts)
        return [each for each in found if each is not None]


def changes_to_guarded_state(guards: Guards, objects: Sequence[Any]) -> Iterator[Change]:
    """Compare the guarded state with what it was when `guards.objects_for` returned `objects`."""
    listing = guards.listing
    for guard in listing.guards:
        if guard.accessor is None:
            continue
        edges = (listing.edges[at] for at in guard.edges)
        values = [each.constant if each.register < 0 else objects[each.register] for each in edges]
        holder = objects[guard.register]
        names = None if guard.flags & Flag.ANY_NAME else guards.names
        change = change_in(
            Record(holder, rule_of(holder), guard.source, None),
            _part_of(guard, guard.accessor, holder, values),
            lambda record, key, names=names: names is None or key in names,  # type: ignore[misc]
        )
        if change is not None and change.can_be_undone():
            yield change


def _part_of(guard: Guard, accessor: accessors.Accessor, holder: Any, values: list[Any]) -> FieldValues:
    """Rebuild the part of a snapshot that `guard` was compiled from."""
    if isinstance(accessor, accessors.Entries):
        return FieldValues(accessor, values[::2], values[1::2])
    if not isinstance(accessor, accessors.Namespace):
        return FieldValues(accessor, guard.keys, values)
    count = len(values) - accessor.runs_python  # Such a guard ends with an edge for the new keys.
    part = FieldValues(accessor, guard.keys[:count], values[:count])
    part.present, part.order = guard.known_keys, [*accessor.table(holder)]
    return part
