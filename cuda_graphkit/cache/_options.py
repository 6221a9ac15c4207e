"""The options of a cache, validated."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    max_entries: int
    max_bytes: int | None
    check: Literal["arguments", "graph"]
    strict: bool
    outputs: Literal["copy", "borrow"]
    copy_inputs: frozenset[str]
    keep_alive: tuple[object, ...]
    audit: int
    guard: bool | None

    def __post_init__(self) -> None:
        _check_count("max_entries", self.max_entries, 1)
        _check_count("audit", self.audit, 0)
        if self.max_bytes is not None:
            _check_count("max_bytes", self.max_bytes, 0)
        for name, choices in (
            ("check", ("arguments", "graph")),
            ("outputs", ("copy", "borrow")),
            ("guard", (None, True, False)),
        ):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")


def _check_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}.")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be from {least} to 2**63-1, not {value}.")


def parameter_names(names: str | Iterable[str]) -> frozenset[str]:
    found = frozenset([names] if isinstance(names, str) else names)
    if not all(isinstance(name, str) for name in found):
        raise TypeError("copy_inputs takes the names of parameters, such as ('x', 'labels').")
    return found
