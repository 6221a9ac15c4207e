"""Follows the user's code to the modules that it finds by name, and to the standard library's own data."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, MethodType, ModuleType
from typing import Any

from cuda_graphkit.cache.checks.code import CodeFacts, Step, facts_of
from cuda_graphkit.cache.checks.origins import Origin, origin_of_namespace, package_of
from cuda_graphkit.cache.checks.rules import SCALARS
from cuda_graphkit.cache.checks.snapshot import Snapshot

SUBSCRIPT = 26  # the argument of BINARY_OP for it, from Python 3.14
TABLE_TYPES = (list, dict, set, MethodType)
# Their modules offer objects that a user sets up: a context, and the root logger.
CONFIGURED_PACKAGES = ("decimal", "logging")


def follow_users_code(snapshot: Snapshot, code: CodeType, namespace: dict[str, Any]) -> None:
    facts = facts_of(code)
    add_imports(snapshot, facts.imports, namespace.get("__package__"))
    modules = [*_standard_modules(code, facts, namespace)]
    keys = [*_keys_looked_up(facts.steps, namespace, any(each is sys for each in modules))]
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


def _standard_modules(code: CodeType, facts: CodeFacts, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    named: list[Any] = [*map(namespace.get, facts.global_names), *map(sys.modules.get, facts.imports)]
    if "sys" in (*code.co_names, *code.co_freevars, *code.co_varnames):
        named.append(sys)
    for each in named:
        is_standard = type(each) is ModuleType and origin_of_namespace(vars(each)) is Origin.STANDARD
        if is_standard and package_of(each.__name__) in sys.stdlib_module_names:
            yield each


def _keys_looked_up(steps: list[Step], namespace: dict[str, Any], has_sys: bool) -> Iterator[str | None]:
    """For each use of ``sys.modules`` or ``__import__``. None stands for a key that is computed."""

    def literal(step: Step) -> str | None:
        if step.operation == "LOAD_GLOBAL" and step.argument == "__name__":
            return str(namespace.get("__name__"))
        return step.argument if step.operation == "LOAD_CONST" and type(step.argument) is str else None

    for index, step in enumerate(steps):
        is_table = has_sys and step.argument == "modules"
        if not (is_table or (step.argument == "__import__" and step.operation.startswith("LOAD"))):
            continue
        after = [each for each in steps[index + 1 : index + 4] if each.argument != "get"]
        if is_table and after[0].operation == "CONTAINS_OP" and steps[index - 1].operation != "LOAD_ATTR":
            yield literal(steps[index - 2]) if _is_only_way_to(steps, index - 1) else None
        elif after[0].operation.startswith("CALL") and after[0].argument == 0:
            continue  # a method of that name, as a model has
        else:
            yield literal(after[0]) if _is_lookup(after[1:2]) else None


def _is_only_way_to(steps: list[Step], index: int) -> bool:
    """False where the step before may have been jumped over, as in ``("a" if x else "b") in table``."""
    return all(step.argument != steps[index].offset for step in steps if "JUMP" in step.operation)


def _is_lookup(steps: list[Step]) -> bool:
    """Whether the step after a key uses it as it is."""
    return any(
        step.operation in ("BINARY_SUBSCR", "CALL", "CALL_METHOD", "CALL_FUNCTION")
        or (step.operation, step.argument) == ("BINARY_OP", SUBSCRIPT)
        for step in steps
    )
