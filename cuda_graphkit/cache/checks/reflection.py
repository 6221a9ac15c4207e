"""Follows the attributes that a call uses without naming them in its code, as the taps tell of them."""

from __future__ import annotations

import gc
import warnings
from types import FunctionType, MethodType, SimpleNamespace
from typing import NamedTuple

from cuda_graphkit.cache.checks._taps import OPENING_NAMES, Access
from cuda_graphkit.cache.checks.constants import is_constant
from cuda_graphkit.cache.checks.origins import Origin, is_definition, module_of, origin_of
from cuda_graphkit.cache.checks.reach import Walk
from cuda_graphkit.cache.checks.rules import rule_of

# These matter even if some code has named them before.
NOTABLE_NAMES = OPENING_NAMES | {"__repr__", "__init_subclass__"}
# With these, a look-up in a library by compiled code may be the user's doing, and not the library's own.
FETCHING_NAMES = frozenset({"attrgetter", "methodcaller", "format", "format_map"})


class Use(NamedTuple):
    """What a tap has heard, and about the innermost Python code at the time."""

    access: Access
    subject: object
    name: str
    function_name: str
    origin: Origin
    is_for_user: bool


class Reflection:
    """Grows one walk by what is heard."""

    def __init__(self, walk: Walk) -> None:
        self.walk, self.snapshot, self.reach = walk, walk.snapshot, walk.reach
        self.has_consulted_filters = False  # as Python does for a warning, hidden or not

    def hear(self, use: Use) -> None:
        base = rule_of(use.subject).base
        self.has_consulted_filters |= use.subject is warnings and use.name == "filters"
        if use.access is Access.IDENTITY:
            # Inside `__hash__` it only serves to find an entry, and equal objects find the same.
            if use.origin is Origin.USER and (use.name == "id" or use.function_name != "__hash__"):
                self.reach.takes_identities = True
                self._identify(use.subject, is_by_value=use.name != "id")
        elif use.name == "__repr__" and base in (object, FunctionType) and use.is_for_user:
            self._identify(use.subject)
        elif use.name in OPENING_NAMES or (use.name == "__repr__" and base is SimpleNamespace):
            self.open(use.subject, use.origin)
        elif use.name == "__init_subclass__" and type(use.subject) is super:  # the call makes a class
            self.snapshot.tap(use.subject.__self__, False)  # type: ignore[attr-defined]
        if use.access is not Access.IDENTITY and not self._is_librarys_own(use):
            self._follow(use)

    def open(self, holder: object, origin: Origin) -> None:
        """A library's own look at all attributes is among the internals that its adapter vouches for."""
        if origin is not Origin.LIBRARY:
            self.snapshot.expose_holder(holder)
        if origin is Origin.USER:
            self.snapshot.expose_library(holder)

    def _identify(self, value: object, is_by_value: bool = False) -> None:
        if is_by_value and type(value) in (tuple, frozenset, MethodType):
            for each in gc.get_referents(value):
                self._identify(each, is_by_value)
        elif not (is_by_value and is_constant(value)):
            record = self.snapshot.record_of(value)  # another object's, if this is a static input
            self.snapshot.distinctions.identified.add(id(value if record is None else record.value))

    def _is_librarys_own(self, use: Use) -> bool:
        """A compiled library has no frames, so its look-ups in other libraries seem to be the user's."""
        if use.access is not Access.LOOKUP or not is_definition(use.subject):
            return False
        has_means = self.snapshot.compiled_names or not FETCHING_NAMES.isdisjoint(self.reach.users_names)
        is_fetched = use.origin is Origin.USER and has_means
        return not (is_fetched or origin_of(module_of(use.subject)) is Origin.USER)

    def _follow(self, use: Use) -> None:
        snapshot, name = self.snapshot, use.name
        snapshot.add_names([name])
        if use.access is Access.DELETION:
            snapshot.distinctions.deleted_names.add(name)
        if use.origin is Origin.USER and use.access is not Access.LOOKUP:
            self.walk.add_users_names(frozenset([name]))
        if use.is_for_user and (use.access is not Access.LOOKUP or is_definition(use.subject)):
            snapshot.add_cues([name])
        if use.is_for_user and use.access in (Access.STORE, Access.DELETION):
            snapshot.trust.assigned.add(name)
