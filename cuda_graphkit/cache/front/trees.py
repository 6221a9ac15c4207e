"""Goes through the containers and plain objects in an argument or a result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit.cache.checks import facets
from cuda_graphkit.cache.checks.facets import ABSENT, Facet
from cuda_graphkit.cache.checks.rules import SCALARS, Rule, rule_of
from cuda_graphkit.cache.replay.recipes import DEEPEST, FILLED_TYPES
from cuda_graphkit.interop.base import Field
from cuda_graphkit.interop.padding import Padding


class Step(NamedTuple):
    """From a holder to one of its values."""

    facet: Facet
    key: Any

    def name(self) -> Any:
        return self.key.name if isinstance(self.key, Field) else self.key


Path = tuple[Step, ...]


def text_of(root: str, path: Path) -> str:
    for step in path:
        root = step.facet.label(root, step.key)
    return root


def padding_of(value: Any) -> Padding | None:
    if type(value) in SCALARS:
        return None
    library = rule_of(value).library
    found = (each.padding(value) for each in ([library] if library else interop.libraries()))
    return next(filter(None, found), None)


def _contents(value: Any, rule: Rule) -> Iterator[tuple[Step, Any]]:
    is_plain = rule.reader is None and not (rule.by_identity or rule.member_tables or rule.is_stream)
    if not is_plain or not (rule.base in FILLED_TYPES or issubclass(rule.base, tuple)):
        return
    parts: list[tuple[Facet, facets.Contents]] = [
        (facet, facet.read(value, ()))
        for facet in rule.facets
        if isinstance(facet, facets.Entries | facets.Items)
    ]
    if rule.namespace is facets.ATTRIBUTES:
        parts.append((facets.ATTRIBUTES, facets.ATTRIBUTES.read(value, list(facets.ATTRIBUTES.table(value)))))
    parts.append(
        (facets.FIELDS, facets.FIELDS.read(value, [each for each in rule.fields if each.is_writable]))
    )
    for facet, (keys, values) in parts:
        yield from (
            (Step(facet, key), each) for key, each in zip(keys, values, strict=True) if each is not ABSENT
        )


def _rebuilt(rule: Rule, contents: list[tuple[Step, Any]]) -> Any:
    base: Any = rule.base
    items = [each for step, each in contents if isinstance(step.facet, facets.Items)]
    made = base.__new__(rule.cls, items) if issubclass(base, tuple) else base.__new__(rule.cls)
    if base is list:
        list.extend(made, items)
    for step, each in contents:
        if not isinstance(step.facet, facets.Items):
            step.facet.put(made, step.key, each)
    return made


def mapped(value: Any, change: Callable[[Path, Any], Any], opaque: Collection[int] = ()) -> Any:
    """`value` with `change` applied to each leaf. Only holders in which something has changed are made anew.

    An object that is met twice is changed once. The `opaque` ones, by identity, count as leaves.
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
    found: dict[str, Any] = {}

    def note(path: Path, leaf: Any) -> Any:
        found[text_of(root, path)] = leaf
        return leaf

    mapped(value, note, opaque)
    return found
