"""The options of a cache, validated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, TypedDict

from cuda_graphkit.cache.bucket_spec import BucketSpec
from cuda_graphkit.cache.reasons import Kind, Refusal


class Keywords(TypedDict, total=False):
    """The options as a user passes them, for type checkers."""

    max_entries: int
    max_bytes: int | None
    check: Literal["arguments", "graph"]
    strict: bool
    outputs: Literal["copy", "borrow"]
    copy_inputs: str | Iterable[str]
    keep_alive: Sequence[object]
    audit: int
    guard: bool | None
    ignore: Sequence[object]
    buckets: Mapping[str, Any] | None
    overlap: bool
    fuse: bool


@dataclass(frozen=True)
class Options:
    """The options of one cache. docs/cache.md explains each."""

    max_entries: int
    max_bytes: int | None
    check: Literal["arguments", "graph"]
    strict: bool
    outputs: Literal["copy", "borrow"]
    copy_inputs: frozenset[str]
    keep_alive: tuple[object, ...]
    audit: int
    guard: bool | None
    ignore: tuple[object, ...]
    buckets: Mapping[str, Any] | None
    overlap: bool
    fuse: bool

    def __post_init__(self) -> None:
        _check_count("max_entries", self.max_entries, 1)
        _check_count("audit", self.audit, 0)
        if self.max_bytes is not None:
            _check_count("max_bytes", self.max_bytes, 0)
        for name, choices in (
            ("check", ("arguments", "graph")),
            ("outputs", ("copy", "borrow")),
            ("guard", (None, True, False)),
            ("overlap", (True, False)),
            ("fuse", (True, False)),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")

    @cached_property
    def bucket_spec(self) -> BucketSpec | None:
        return None if self.buckets is None else BucketSpec(self.buckets)

    def is_stopped_by(self, refusal: Refusal) -> bool:
        """Return whether `refusal` applies. With check="graph" the function runs, and may read a clock."""
        return self.check == "arguments" or refusal.kind is not Kind.HOST_SOURCE

    def keywords(self, copies: dict[int, Any]) -> dict[str, Any]:
        """Return the arguments for another cache. `copies` maps objects' ids to their replacements."""

        def follow(entry: Any) -> Any:
            return tuple(map(follow, entry)) if type(entry) is tuple else copies.get(id(entry), entry)

        return {
            **{each.name: getattr(self, each.name) for each in fields(self)},
            "keep_alive": list(follow(self.keep_alive)),
            "ignore": list(follow(self.ignore)),
        }


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63-1, not {value}.")


def objects(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, list | tuple) else (given,)


def ignored(given: object) -> tuple[object, ...]:
    """Return the entries of ``ignore=``. A lone (object, name) pair is one entry, and not two objects."""
    is_pair = type(given) is tuple and len(given) == 2 and isinstance(given[1], str)
    entries = (given,) if is_pair else objects(given)
    for entry in entries:
        if entry is None or isinstance(entry, str | int | float):
            raise TypeError(
                f"ignore takes objects and (object, name) pairs, not the {type(entry).__name__} {entry!r}. "
                "Name it through what holds it, as in ignore=[(trainer, 'steps')]."
            )
    return entries


def parameter_names(names: str | Iterable[str]) -> frozenset[str]:
    found = frozenset([names] if isinstance(names, str) else names)
    if not all(isinstance(name, str) for name in found):
        raise TypeError("copy_inputs takes the names of parameters, such as ('x', 'labels').")
    return found
