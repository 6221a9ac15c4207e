"""The functions of the standard library that look something up in its own tables for their caller."""

from __future__ import annotations

from types import CodeType, FrameType
from typing import Any

from cuda_graphkit.cache.checks import modules
from cuda_graphkit.cache.checks.readings import AbstractAnswers, for_fields
from cuda_graphkit.cache.checks.snapshot import Snapshot

# By module and name.
FIND_OBJECTS = frozenset(
    {("logging", "getLogger"), ("inspect", "getmodule"), ("multiprocessing.process", "current_process")}
    | {("threading", "current_thread"), ("threading", "main_thread")}
)
FIND_MODULES = frozenset({("importlib", "import_module"), ("importlib.util", "find_spec")})
FIND_REGISTRATIONS = frozenset({("abc", "__instancecheck__"), ("abc", "__subclasscheck__")})
FIND_FIELDS = frozenset({("dataclasses", "fields")})
ALL = FIND_OBJECTS | FIND_FIELDS | FIND_MODULES | FIND_REGISTRATIONS
FIELD_TABLE = "__dataclass_fields__"


def is_finder(code: CodeType, namespace: dict[str, Any]) -> bool:
    return (namespace.get("__name__"), code.co_name) in ALL


class Finders:
    """Adds what they find to one call's snapshot, before the caller gets it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._answers = snapshot, AbstractAnswers()

    def hear(self, frame: FrameType, result: object) -> None:
        """As a frame begins, with no result, and as it ends."""
        code, variables = frame.f_code, frame.f_locals
        function = frame.f_globals.get("__name__"), code.co_name
        if function in FIND_OBJECTS:
            self.snapshot.add(result, f"{code.co_name}()", is_root=True)
        elif function in FIND_FIELDS and isinstance(result, tuple):
            self.snapshot.add_reading(for_fields(result))
        elif function in FIND_MODULES and isinstance(name := variables["name"], str):
            modules.add_imports(self.snapshot, [name], variables["package"])
        elif function in FIND_REGISTRATIONS and isinstance(result, bool):
            subject = type(variables["instance"]) if "instance" in variables else variables["subclass"]
            self._answers.note(variables["cls"], subject, result)
            self.snapshot.add_reading(self._answers.reading())

    def add_all_fields(self) -> None:
        """For code that goes to a dataclass's table itself."""
        tables = [each.value for each in self.snapshot.records.values() if each.path.endswith(FIELD_TABLE)]
        for table in (each for each in tables if type(each) is dict):
            self.snapshot.add_reading(for_fields([*table.values()]))
