"""Grows a snapshot by the code that runs, and remembers enough to start the next one complete."""

from __future__ import annotations

import builtins
import enum
import gc
import weakref
from types import CodeType, FrameType, FunctionType
from typing import Any

from cuda_graphkit.cache.checks import modules, readings
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.checks.code import facts_of, nested_in
from cuda_graphkit.cache.checks.convention import convention_of
from cuda_graphkit.cache.checks.origins import Origin, origin_of_namespace, package_of
from cuda_graphkit.cache.checks.records import Record
from cuda_graphkit.cache.checks.rules import far_reaching_names, rule_of
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.interop.duties import Library

# It only finds a member, and older cuda-bindings run it in the driver calls that a capture adds. Its names,
# such as `values`, would make the capture read more state than the warm-up has.
ENUM_LOOKUP = enum.Enum.__new__.__code__


class Reach:
    """How far one call got: its code, and what that named. It holds none of the call's data."""

    def __init__(self) -> None:
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}
        self.names: set[str] = set()
        self.users_names: set[str] = set()
        self.takes_identities = False  # the user's code calls id() or hash(), so equal objects are not alike
        self.may_write_buffers = False
        self.has_drawn = False  # a default generator on the device moved while it ran
        self.rng_offsets: list[int] = []  # that generator's offsets at the warm-up's checkpoints
        self.taped: Library | None = None  # whose gradients its results need
        self.breaks: list[Any] = []  # its marked functions' calls
        self.exposing_names: set[str] = set()
        self.exposed_types: set[type] = set()
        self.exposed_paths: set[str] = set()
        self.exposed_globals: dict[int, dict[str, Any]] = {}
        self.folded: dict[int, frozenset[str]] = {}  # the names that are built into compiled codes
        self.hidden_functions: list[weakref.ref[FunctionType]] = []

    def literals(self) -> list[Any]:
        return [each for code, _ in self.codes.values() for each in code.co_consts]


def argument_names(call: Call) -> list[str]:
    """One for each positional argument, then the keywords."""
    known = convention_of(call.function).positional
    return [
        known[index] if index < len(known) else f"argument {index}" for index in range(len(call.args))
    ] + [*call.kwargs]


class Walk:
    """One call's snapshot, and the reach that it has so far."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.reach = snapshot, Reach()
        # The standard code that the user's has led to. It is no part of the reach, since a first call's
        # includes what compiled libraries run to set themselves up, and the next call shows its own in time.
        self.run_for_user: set[int] = set()
        self._nested: set[int] = set()

    def start(self, call: Call, earlier: Reach | None) -> None:
        snapshot = self.snapshot
        snapshot.given += call.values()
        if earlier is not None:
            snapshot.exposed_types |= earlier.exposed_types
            snapshot.exposed_paths |= earlier.exposed_paths
            snapshot.expose_under(earlier.exposing_names)
        for name, value in zip(argument_names(call), call.values(), strict=True):
            snapshot.add(value, name)
        rule = rule_of(call.function)
        is_function = rule.base is not object and not rule.member_tables
        name = str(getattr(call.function, "__name__", "the function")) if is_function else "self"
        snapshot.add(call.function, "model" if rule.member_tables else name)
        if earlier is not None:
            self._resume(earlier)

    def _resume(self, earlier: Reach) -> None:
        self.reach.taped, self.reach.takes_identities = earlier.taped, earlier.takes_identities
        self.reach.has_drawn, self.reach.rng_offsets = earlier.has_drawn, earlier.rng_offsets
        for code, namespace in earlier.codes.values():
            self.add_code(code, namespace)
        self.snapshot.add_names(earlier.names)
        self.reach.users_names |= earlier.users_names
        for namespace in earlier.exposed_globals.values():
            self.expose_globals(namespace)
        for reference in earlier.hidden_functions:
            if (function := reference()) is not None:
                self._add_hidden(function)
        for key, names in earlier.folded.items():
            self.add_folded(*earlier.codes[key], names)

    def finish(self) -> Reach:
        reach, snapshot = self.reach, self.snapshot
        reach.names, reach.exposing_names = snapshot.names, snapshot.exposing_names
        reach.exposed_types, reach.exposed_paths = snapshot.exposed_types, snapshot.exposed_paths
        return reach

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if id(code) in self.reach.codes:
            return
        self.reach.codes[id(code)] = code, namespace
        snapshot, origin = self.snapshot, origin_of_namespace(namespace)
        snapshot.enter(code)
        if origin is Origin.OURS or code is ENUM_LOOKUP:
            return
        facts = facts_of(code)
        snapshot.packages.add(package_of(namespace.get("__name__")))
        snapshot.add_names(facts.names)
        snapshot.distinctions.deleted_names |= facts.deleted_names
        if origin is Origin.STANDARD:
            modules.follow_settings(snapshot, code, namespace)
        else:
            snapshot.add_globals(namespace, facts.global_names)
        if origin is Origin.USER:
            self.add_users_names(facts.names)
            snapshot.distinctions.note_users_code(facts, namespace)
            self.reach.may_write_buffers |= facts.may_write_buffers
            self._nested.update(map(id, nested_in(code)))
            self._add_for_user(code, namespace)
            modules.follow_users_code(snapshot, code, namespace)
            for reading in readings.for_code(facts):
                snapshot.add_reading(reading)
        elif "environ" in facts.global_names:
            snapshot.add_globals(namespace, ["environ"])

    def add_users_names(self, names: frozenset[str]) -> None:
        self.reach.users_names |= names
        self.snapshot.add_names(far_reaching_names(names))

    def add_run_for_user(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Once, after `add_code`. Standard code that the user's has called is followed just as far."""
        if code is not ENUM_LOOKUP:
            self.run_for_user.add(id(code))
            facts = facts_of(code)
            self._add_for_user(code, namespace)
            # It may assign to one through its module, before other code reads it.
            assigned = sorted(facts.assigned_names & namespace.keys())
            self.snapshot.add_globals(namespace, [*facts.global_names, *assigned])
            modules.add_imports(self.snapshot, facts.imports, namespace.get("__package__"))

    def _add_for_user(self, code: CodeType, namespace: dict[str, Any]) -> None:
        facts = facts_of(code)
        self.snapshot.add_globals(
            vars(builtins), [name for name in facts.global_names if name not in namespace]
        )
        self.snapshot.trust.assigned |= facts.assigned_names
        self.snapshot.add_cues([id(code), *facts.names])

    def add_unreached_closure(self, frame: FrameType) -> None:
        """A function can run without the walk having met it, such as a hook that compiled code holds."""
        code = frame.f_code
        variables = [name for name in code.co_freevars if name != "__class__"]
        if not variables or id(code) in self._nested or id(code) in self.snapshot.functions:
            return
        functions = [each for each in gc.get_referrers(code) if type(each) is FunctionType]
        for function in functions:
            self._add_hidden(function)
        if not functions:  # frozen out of the collector's sight
            for name in variables:
                self.snapshot.add(frame.f_locals.get(name), name, is_root=True)

    def _add_hidden(self, function: FunctionType) -> None:
        self.reach.hidden_functions.append(weakref.ref(function))
        self.snapshot.add(function, function.__name__, is_root=True)

    def expose_globals(self, namespace: dict[str, Any]) -> None:
        self.reach.exposed_globals[id(namespace)] = namespace
        self.snapshot.expose_globals(namespace)

    def add_folded(self, code: CodeType, namespace: dict[str, Any], names: frozenset[str]) -> None:
        """A compiler has read these `names` for `code`, also through functions that it has inlined."""
        snapshot, opened = self.snapshot, set[Record]()
        self.reach.folded[id(code)] = names
        snapshot.add_names(names)
        snapshot.add_globals(namespace, sorted(names & namespace.keys()))
        snapshot.add_globals(vars(builtins), sorted(names & vars(builtins).keys() - {"_"}))
        while new := [each for group in snapshot.functions.values() for each in group if each not in opened]:
            opened.update(new)
            for function in (each.value for each in new):
                snapshot.enter(function.__code__)
                if origin_of_namespace(function.__globals__) is Origin.USER:
                    codes = function.__code__, *nested_in(function.__code__)
                    used = {name for each in codes for name in each.co_names}
                    snapshot.add_globals(
                        function.__globals__, sorted(used & names & function.__globals__.keys())
                    )

    def assume_all_code_ran(self) -> None:
        """For a call that is not to be run: take every function in reach."""
        known = -1
        while known != len(self.reach.codes):
            known = len(self.reach.codes)
            for records in list(self.snapshot.functions.values()):
                for function in [record.value for record in records]:
                    for code in (function.__code__, *nested_in(function.__code__)):
                        self.add_code(code, function.__globals__)
            # A library's own methods are not followed, and they lead on to the user's.
            for record in list(self.snapshot.records.values()):
                if record.rule.member_tables:
                    self.snapshot.add_names(["forward"])
                    self.snapshot.expose(record.value)
