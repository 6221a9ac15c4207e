"""Follows the user's code to the modules that it finds by name, and to the standard library's own data."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, MethodType, ModuleType
from typing import Any

from cuda_graphkit.cache.checks.code import CONSTANT_LOADS, VARIABLE_LOADS, Step, facts_of
from cuda_graphkit.cache.checks.facets import read_field
from cuda_graphkit.cache.checks.origins import Origin, origin_of_namespace, package_of
from cuda_graphkit.cache.checks.rules import SCALARS
from cuda_graphkit.cache.checks.snapshot import Snapshot

CELL_CONTENTS = vars(CellType)["cell_contents"]
SUBSCRIPT = 26  # the argument of BINARY_OP for it, from Python 3.14
TABLE_TYPES = (list, dict, set, MethodType)
# Their modules offer objects that a user sets up: a context, and the root logger.
CONFIGURED_PACKAGES = ("decimal", "logging")


def follow_users_code(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    facts = facts_of(code)
    add_imports(snapshot, facts.imports, namespace.get("__package__"))
    modules = [*_standard_modules(snapshot, code, namespace)]
    keys = [*_keys_looked_up(facts.steps, namespace.get("__name__"), any(each is sys for each in modules))]
    if None in keys:
        snapshot.add(sys.modules, "sys.modules", is_root=True)
    add_imports(snapshot, filter(None, keys), None)
    for module in modules:
        for name in sorted(facts.names & vars(module).keys()):
            value = vars(module)[name]
            is_table = type(value) in TABLE_TYPES or type(value).__module__ in CONFIGURED_PACKAGES
            if is_table and value is not sys.modules:
                snapshot.add(value, f"{module.__name__}.{name}", is_root=True)


def follow_standard_code(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    """A plain value among its globals is a setting, such as ``tempfile.tempdir``. The rest are its own."""
    if names := [name for name in facts_of(code).global_names if type(namespace.get(name, ...)) in SCALARS]:
        snapshot.add_globals(namespace, names)


def add_imports(snapshot: Snapshot, names: Iterable[str], package: str | None) -> None:
    for name in names:
        with suppress(ImportError):
            full = importlib.util.resolve_name(name, package)
            snapshot.add_modules((full,) if name.startswith(".") else (full, package_of(full)))
            if full not in sys.modules:  # it could be found later
                snapshot.add(sys.path, "sys.path", is_root=True)


def _standard_modules(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    facts = facts_of(code)
    named: list[Any] = [*map(namespace.get, facts.global_names), *map(sys.modules.get, facts.imports)]
    for function in (record.value for record in snapshot.functions.get(id(code), ())):
        named += [read_field(CELL_CONTENTS, cell) for cell in function.__closure__ or ()]
    if "sys" in (*code.co_names, *code.co_freevars, *code.co_varnames):
        named.append(sys)
    for each in named:
        is_standard = type(each) is ModuleType and origin_of_namespace(vars(each)) is Origin.STANDARD
        if is_standard and package_of(each.__name__) in sys.stdlib_module_names:
            yield each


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
