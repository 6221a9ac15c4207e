"""Follows code to the modules that it finds by name, and to the standard library's settings."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType
from typing import Any

from cuda_graphkit.cache.checks.code import CONSTANT_LOADS, VARIABLE_LOADS, Step, facts_of
from cuda_graphkit.cache.checks.facets import read_field
from cuda_graphkit.cache.checks.origins import package_of
from cuda_graphkit.cache.checks.rules import SCALARS
from cuda_graphkit.cache.checks.snapshot import Snapshot

CELL_CONTENTS = vars(CellType)["cell_contents"]
SUBSCRIPT = 26  # the argument of BINARY_OP for it, from Python 3.14


def follow_users_code(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    facts = facts_of(code)
    add_imports(snapshot, facts.imports, namespace.get("__package__"))
    keys = [*_keys_looked_up(facts.steps, namespace.get("__name__"), _has_sys(snapshot, code, namespace))]
    if None in keys:
        snapshot.add(sys.modules, "sys.modules", is_root=True)
    add_imports(snapshot, filter(None, keys), None)


def follow_settings(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    """A plain value among standard code's globals, such as ``tempfile.tempdir``, counts whoever calls it."""
    if names := [name for name in facts_of(code).global_names if type(namespace.get(name, ...)) in SCALARS]:
        snapshot.add_globals(namespace, names)


def add_imports(snapshot: Snapshot, names: Iterable[str], package: str | None) -> None:
    for name in names:
        with suppress(ImportError):
            full = importlib.util.resolve_name(name, package)
            snapshot.add_modules((full,) if name.startswith(".") else (full, package_of(full)))


def _has_sys(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> bool:
    named: list[Any] = [*map(namespace.get, facts_of(code).global_names)]
    for function in (record.value for record in snapshot.functions.get(id(code), ())):
        named += [read_field(CELL_CONTENTS, cell) for cell in function.__closure__ or ()]
    return "sys" in (*code.co_names, *code.co_freevars, *code.co_varnames) or any(
        each is sys for each in named
    )


def _keys_looked_up(steps: list[Step], module: object, has_sys: bool) -> Iterator[str | None]:
    """For each use of ``sys.modules`` or ``__import__``. None stands for a key that is computed."""
    for index, step in enumerate(steps[:-1]):
        following = steps[index + 1 : index + 5]
        if (step.operation, step.argument) == ("LOAD_GLOBAL", "__import__"):
            yield _literal(_first_argument(following), module)
        elif not (has_sys and step.argument == "modules") or _is_call(following[0], 0):  # a model's method
            continue
        elif following[0].operation == "CONTAINS_OP":
            yield _literal(_operand_before(steps, index - 1), module)
        elif following[0].argument == "get":
            yield _literal(_first_argument(following[1:]), module)
        else:
            yield _literal(following[0] if any(map(_is_subscript, following[1:2])) else None, module)


def _literal(step: Step | None, module: object) -> str | None:
    if step is None:
        return None
    if (step.operation, step.argument) == ("LOAD_GLOBAL", "__name__"):
        return str(module)
    return step.argument if step.operation == "LOAD_CONST" and type(step.argument) is str else None


def _is_call(step: Step, count: int) -> bool:
    return step.operation in ("CALL", "CALL_METHOD", "CALL_FUNCTION") and step.argument == count


def _is_subscript(step: Step) -> bool:
    return step.operation == "BINARY_SUBSCR" or (step.operation, step.argument) == ("BINARY_OP", SUBSCRIPT)


def _first_argument(steps: list[Step]) -> Step | None:
    """Of a call that takes one step, and perhaps a constant after it."""
    count = 2 if steps[1:] and steps[1].operation in CONSTANT_LOADS else 1
    return steps[0] if steps[count:] and _is_call(steps[count], count) else None


def _operand_before(steps: list[Step], index: int) -> Step | None:
    """None where that step may be jumped over, as in ``("a" if x else "b") in sys.modules``."""
    is_target = any(step.argument == steps[index].offset for step in steps if "JUMP" in step.operation)
    return None if is_target or not steps[index].operation.startswith(VARIABLE_LOADS) else steps[index - 1]
