"""How far the check looks into the libraries' modules and classes.

What they hold under a name counts as the object that it is. The check looks inside that object if a user
could have put it there, or if code that runs for the user mentions it. For an array library, that has to be
plain data under a public name.
"""

from __future__ import annotations

import builtins
import sys
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from cuda_graphkit import interop
from cuda_graphkit.cache.checks.origins import (
    Origin,
    is_definition,
    module_of,
    origin_of,
    package_of,
)
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.rules import MemoisedFunction, rule_of

# By module and name. They change with all that the process does, and are memos or are followed in another
# way. One that is missing here costs captures, and never a wrong result.
BOOKKEEPING = frozenset(
    {("builtins", "_"), ("sys", "modules"), ("re", "_cache"), ("re", "_cache2"), ("typing", "_caches")}
    | {("threading", "_active"), ("inspect", "modulesbyfile"), ("inspect", "_filesbymodname")}
)
Cue = str | int  # a name that is mentioned, or the identity of code that runs


class Held(NamedTuple):
    """A value in a library's namespace."""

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


def is_typings_memo(memo: Any) -> bool:
    """Before Python 3.12 these are found in closures, and not under a name."""
    return module_of(memo.__wrapped__) == "typing"


def _module_name(holder: Record) -> object:
    return module_of(holder.value) if is_definition(holder.value) else holder.value.get("__name__")


def _may_be_looked_into(name: str, held: Held) -> bool:
    value, module = held.value, _module_name(held.holder)
    if origin_of(module) is Origin.STANDARD:
        is_compiled_function = callable(value) and package_of(type(value).__module__) == "numpy"
        return not ((module, name) in BOOKKEEPING or type(value) is MemoisedFunction or is_compiled_function)
    is_code = callable(value) or hasattr(type(value), "__get__")
    is_plain = origin_of(module_of(value)) is Origin.STANDARD and not (is_code or rule_of(value).by_identity)
    return is_plain and not name.startswith("_")


class Trust:
    """What has been mentioned or run for the user during one call, and the values that wait for that."""

    def __init__(self) -> None:
        self.assigned: set[str] = set()  # a change under any other name is a library's own affair
        self._heard: set[Cue] = set()
        self._waiting: defaultdict[Cue, list[Held]] = defaultdict(list)

    def offer(self, name: str, held: Held) -> bool:
        """Whether to look into it now. `hear` may hand it back later."""
        if not _may_be_looked_into(name, held):
            return False
        # Most functions whose names occur somewhere never run.
        cue = id(held.value.__code__) if type(held.value) is FunctionType else name
        if cue not in self._heard:
            self._waiting[cue].append(held)
        return cue in self._heard

    def has_heard(self, names: Iterable[str]) -> bool:
        return not self._heard.isdisjoint(names)

    def hear(self, cues: Iterable[Cue]) -> list[Held]:
        new = set(cues) - self._heard
        self._heard |= new
        return [
            held for cue in sorted(new & self._waiting.keys(), key=str) for held in self._waiting.pop(cue)
        ]
