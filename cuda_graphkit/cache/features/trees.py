"""Walks and rebuilds the containers and plain objects in an argument or a result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit.cache.replay.results import DEEPEST, FILLED_TYPES
from cuda_graphkit.cache.state import accessors
from cuda_graphkit.cache.state._arrays import describe_buffer
from cuda_graphkit.cache.state.accessors import ABSENT, Accessor
from cuda_graphkit.cache.state.rules import SCALARS, Rule, rule_of
from cuda_graphkit.interop.base import ArrayInfo, Field, Region, Uncacheable
from cuda_graphkit.interop.padding import Padding


class PathStep(NamedTuple):
    """One step of a path, from a container to one of its values."""

    accessor: Accessor
    key: Any

    def name(self) -> Any:
        return self.key.name if isinstance(self.key, Field) else self.key


Path = tuple[PathStep, ...]


def text_of(root: str, path: Path) -> str:
    """Return the path as a user would write it."""
    for step in path:
        root = step.accessor.label(root, step.key)
    return root


def span_of(value: Any) -> Region | None:
    """Return the memory of a device array, or of a host array that can be padded. Otherwise None."""
    if (reader := rule_of(value).reader) is not None:
        describe = reader.describe
    elif padding_of(value) is not None:
        describe = describe_buffer
    else:
        return None
    try:
        info: ArrayInfo = describe(value)
    except (Uncacheable, ValueError):  # it hides its memory, and the cache will say so
        return None
    return info.span()


def padding_of(value: Any) -> Padding | None:
    """Return the operations for `value`, or None unless it is an array that can be padded."""
    if type(value) in SCALARS:
        return None
    library = rule_of(value).library
    found = (each.padding(value) for each in ([library] if library else interop.libraries()))
    return next(filter(None, found), None)


def is_transparent(rule: Rule) -> bool:
    """Return whether `mapped` finds all that an object with this rule holds."""
    is_plain = rule.reader is None and not (rule.by_identity or rule.member_tables or rule.is_stream)
    is_whole = all(isinstance(accessor, accessors.Entries | accessors.Items) for accessor in rule.accessors)
    return is_plain and is_whole and (rule.base in FILLED_TYPES or issubclass(rule.base, tuple))


def _contents(value: Any, rule: Rule) -> Iterator[tuple[PathStep, Any]]:
    if not is_transparent(rule):
        return
    parts: list[tuple[Accessor, accessors.Contents]] = [
        (accessor, accessor.read(value, ())) for accessor in rule.accessors
    ]
    if rule.namespace is accessors.ATTRIBUTES:
        names = list(accessors.ATTRIBUTES.table(value))
        parts.append((accessors.ATTRIBUTES, accessors.ATTRIBUTES.read(value, names)))
    writable = [each for each in rule.fields if each.is_writable]
    parts.append((accessors.FIELDS, accessors.FIELDS.read(value, writable)))
    for accessor, (keys, values) in parts:
        for key, each in zip(keys, values, strict=True):
            if each is not ABSENT:
                yield PathStep(accessor, key), each


def _rebuilt(rule: Rule, contents: list[tuple[PathStep, Any]]) -> Any:
    base: Any = rule.base
    items = [each for step, each in contents if isinstance(step.accessor, accessors.Items)]
    made = base.__new__(rule.cls, items) if issubclass(base, tuple) else base.__new__(rule.cls)
    if base is list:
        list.extend(made, items)
    for step, each in contents:
        if not isinstance(step.accessor, accessors.Items):
            step.accessor.put(made, step.key, each)
    return made


def mapped(value: Any, change: Callable[[Path, Any], Any], opaque: Collection[int] = ()) -> Any:
    """Return `value` with `change` applied to each leaf. Only containers that change are rebuilt.

    An object that occurs twice is changed once. Objects whose ids are in `opaque` count as leaves.
    """
    done: dict[int, Any] = {}

    def visit(value: Any, path: Path) -> Any:
        if type(value) in SCALARS:
            return change(path, value)
        if id(value) not in done:
            done[id(value)] = value  # for a cycle
            rule = rule_of(value)
            contents = [] if id(value) in opaque or len(path) > DEEPEST else list(_contents(value, rule))
            new = [(step, visit(each, (*path, step))) for step, each in contents]
            if not contents:
                done[id(value)] = change(path, value)
            elif any(now is not was for (_, now), (_, was) in zip(new, contents, strict=True)):
                done[id(value)] = _rebuilt(rule, new)
        return done[id(value)]

    return visit(value, ())


def leaves(root: str, value: Any, opaque: Collection[int] = ()) -> dict[str, Any]:
    """Return the leaves of `value` by their paths, which start with `root`."""
    found: dict[str, Any] = {}

    def note(path: Path, leaf: Any) -> Any:
        found[text_of(root, path)] = leaf
        return leaf

    mapped(value, note, opaque)
    return found
