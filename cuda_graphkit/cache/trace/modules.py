"""Adds to a snapshot the modules that the user's code finds by name, by an import or in ``sys.modules``."""

from __future__ import annotations

import importlib.util
import sys
from contextlib import suppress
from types import CodeType
from typing import Any

from cuda_graphkit.cache.state.bytecode import Step, facts_of
from cuda_graphkit.cache.state.origins import package_of
from cuda_graphkit.cache.state.snapshot import Snapshot


def follow_modules(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    facts = facts_of(code)
    names, steps = [*facts.imports], facts.steps
    for index in range(1, len(steps)):
        if (steps[index - 1].argument, steps[index].argument) != ("sys", "modules"):
            continue
        if (key := _literal_key(steps, index, namespace)) is None:
            snapshot.add(sys.modules, "sys.modules", is_root=True)
        else:
            names.append(key)
    for name in names:
        with suppress(ImportError):
            full = importlib.util.resolve_name(name, namespace.get("__package__"))
            snapshot.add_modules((full,) if name.startswith(".") else (full, package_of(full)))


def _literal_key(steps: list[Step], index: int, namespace: dict[str, Any]) -> str | None:
    """Return the key of a lookup in ``sys.modules`` by `in`, `get` or a subscript, or None if computed."""
    after = steps[index + 1 :]
    if after[0].operation == "CONTAINS_OP":
        key, is_whole = steps[index - 2], "JUMP" not in steps[index - 3].operation
    elif after[0].argument == "get":
        key, is_whole = after[1], after[2].operation.startswith("CALL") or after[2].argument is None
    else:
        key, is_whole = after[0], len(after) > 1 and after[1].effect == -1
    if (key.operation, key.argument) == ("LOAD_GLOBAL", "__name__") and is_whole:
        return str(namespace.get("__name__"))
    return key.argument if is_whole and key.operation == "LOAD_CONST" and type(key.argument) is str else None
