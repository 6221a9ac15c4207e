"""An import that fails is tried again by every eager call, and may then succeed."""

from __future__ import annotations

import importlib.util
import itertools
import sys

from cuda_graphkit.cache.checks.readings import Reading
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.cache.reasons import Kind, Refusal


def _can_be_found(module: str) -> bool:
    """It imports nothing, so it asks only about the outermost package that is missing."""
    names = itertools.accumulate(module.split("."), "{}.{}".format)
    missing = next((name for name in names if name not in sys.modules), None)
    try:
        return missing is None or importlib.util.find_spec(missing) is not None
    except ModuleNotFoundError:  # its parent is no package
        return False


def _reading(module: str) -> Reading:
    return Reading(("import", module), f"whether {module} can be imported", lambda: [_can_be_found(module)])


class Imports:
    """The modules that one call has looked for, and the user's line for each."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}

    def note(self, module: str, place: str) -> None:
        self._places.setdefault(module, place)

    def conclude(self, snapshot: Snapshot, refusals: list[Refusal]) -> None:
        for module, place in self._places.items():
            if not _can_be_found(module):
                snapshot.add_reading(_reading(module))
            elif module not in sys.modules:
                detail = f"importing `{module}` runs its code on every call, which a replay would not"
                refusals.append(
                    Refusal(Kind.IRREVERSIBLE, detail, place, "Try the import once, outside the function")
                )
