"""What one call can tell apart, of states that hold equal values."""

from __future__ import annotations

import builtins
from typing import Any

from cuda_graphkit.cache.checks.code import CodeFacts
from cuda_graphkit.cache.checks.constants import is_constant
from cuda_graphkit.cache.checks.records import Part, Record


class Distinctions:
    """Each makes guards and effects stricter, so none is drawn unless the call gives cause."""

    def __init__(self) -> None:
        self.identified: set[int] = set()  # the call has seen these addresses
        self.deleted_names: set[str] = set()
        self.tells_equals_apart = False  # the user's code may compare constants with `is`

    def note_users_code(self, facts: CodeFacts, namespace: dict[str, Any]) -> None:
        # A global that holds a class or a sentinel is guarded as that object.
        compared = (namespace.get(name, vars(builtins).get(name)) for name in facts.globals_after_is)
        self.tells_equals_apart |= facts.may_compare_identities or any(map(is_constant, compared))

    def counts_order(self, record: Record, part: Part) -> bool:
        """Whether the call can list a namespace's keys, or move one to the end by deleting it first."""
        if part.present is None or part.is_trusted:
            return False
        return record.is_exposed or not self.deleted_names.isdisjoint(part.keys)
