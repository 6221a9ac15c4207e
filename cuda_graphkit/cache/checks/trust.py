"""How far the check looks into the libraries' modules and classes.

What they hold under a name counts as the object that it is. The check looks inside that object if a user
could have put it there, or if it is the standard library's and code that runs for the user mentions it.
"""

from __future__ import annotations

import builtins
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit.cache.checks.origins import (
    Origin,
    is_definition,
    is_standard_library,
    module_of,
    origin_of,
)
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.rules import MemoisedFunction

# By module and name. They change with all that the process does, and are memos or are followed in another
# way. One that is missing here costs captures, and never a wrong result.
BOOKKEEPING = frozenset(
    {("builtins", "_"), ("sys", "modules"), ("re", "_cache"), ("re", "_cache2"), ("typing", "_caches")}
    | {("threading", "_active"), ("inspect", "modulesbyfile"), ("inspect", "_filesbymodname")}
)


class Held(NamedTuple):
    """A value in one of the standard library's namespaces."""

    holder: Record
    value: Any
    path: str


def is_users_business(holder: Record, name: str, value: Any) -> bool:
    return (
        is_definition(value)
        or value is sys.argv
        or (origin_of(module := module_of(value)) is Origin.USER and module is not None)
        or (holder.value is vars(builtins) and name != "_" and not callable(value))
        or any(library.is_public_state(name) for library in interop.libraries())
    )


def _module_name(holder: Record) -> object:
    return module_of(holder.value) if is_definition(holder.value) else holder.value.get("__name__")


class Trust:
    """The names that code has used for the user during one call, and the values that wait for theirs."""

    def __init__(self) -> None:
        self.assigned: set[str] = set()  # a change under any other name is a library's own affair
        self._mentioned: set[str] = set()
        self._waiting: defaultdict[str, list[Held]] = defaultdict(list)

    def offer(self, name: str, held: Held) -> bool:
        """Whether to look into it now. `mention` may hand it back later."""
        module = _module_name(held.holder)
        is_bookkeeping = (module, name) in BOOKKEEPING or type(held.value) is MemoisedFunction
        if is_bookkeeping or not is_standard_library(module):
            return False
        if name not in self._mentioned:
            self._waiting[name].append(held)
        return name in self._mentioned

    def mention(self, names: Iterable[str]) -> list[Held]:
        new = set(names) - self._mentioned
        self._mentioned |= new
        return [held for name in sorted(new & self._waiting.keys()) for held in self._waiting.pop(name)]
