"""The record of one key's misses, which explains them and keeps warnings from repeating."""

from __future__ import annotations

import itertools
import logging
import sys
import warnings
import weakref
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cuda_graphkit.cache.guards._guards import Guards
from cuda_graphkit.cache.guards.differences import remedy_for_change
from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.origins import place_of_definition
from cuda_graphkit.errors import EagerFallbackWarning
from cuda_graphkit.interop.library import Library

log = logging.getLogger("cuda_graphkit")

_serials = itertools.count()


class History:
    """The causes of a key's latest miss, and the warnings that it has given."""

    refusal: Refusal | None = None
    change: str | None = None  # how the latest miss differed from the call before it
    has_argument_changed = False  # whether that was an argument itself, and not state that it leads to
    own_change: str | None = None  # how the latest warm-up changed its own state
    note: str | None = None
    delay: str | None = None  # why its capture was last put off
    # The guards that describe the latest miss, and the table's clock at the time.
    latest: Guards | None = None
    latest_at = 0
    misses = warm_ups = 0
    has_captured = never_replays = is_submodule = False
    warned: frozenset[Kind] = frozenset()
    # What earlier calls have shown.
    arguments_move = False
    compared_paths: frozenset[str] = frozenset()  # the host arrays whose contents the function reads
    in_place_paths: frozenset[str] = frozenset()  # the host arrays that cannot have static inputs
    disabled: Mapping[int, Refusal] = MappingProxyType({})  # by the hash of a call's structure
    launchers: frozenset[str] = frozenset()  # the extensions' functions that a probe has seen launch
    warm_up_overhead = 0.0  # the seconds that the latest warm-up added
    reached_models: Sequence[tuple[str, weakref.ref[Any]]] = ()  # by the latest warm-up, each after its path
    repertoire: Any = None  # the kinds of its calls: see policy/time_budget.py
    searches: Any = None  # for modules that can replay: see features/submodules.py
    survivals = 0  # the captures whose temporaries outlived them

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.reserves: dict[Library, int] = {}  # the size of the first block of the next capture's pool
        self.branching: dict[int, Any] = {}  # by the hash of a call's structure
        self.trial_findings: dict[int, Any] = {}  # by the hash of a call's structure

    def explain(self) -> str:
        refusal = f"runs eagerly: {self.refusal}" if self.refusal else None
        return "\n".join(filter(None, (refusal, self.change, self.note))) or "the first call was the warm-up"

    def why_it_never_replays(self) -> Refusal:
        if self.refusal is not None:
            return self.refusal
        if self.delay is not None:
            return Refusal(
                Kind.NEVER_REPEATS, self.delay, remedy="Raise max_entries or max_bytes, or use buckets"
            )
        detail = f"no call has been like an earlier one ({self.change or 'its arguments change'})"
        remedy = remedy_for_change(self.change or "", self.has_argument_changed)
        return Refusal(Kind.NEVER_REPEATS, detail, remedy=remedy)

    def warn_of_copy_inputs(self, call: Call, problem: str | None) -> None:
        if problem:
            self.warn_once(call, Refusal(Kind.UNCOPYABLE, f"copy_inputs names {problem}"))

    def warn_once(self, call: Call, refusal: Refusal, postscript: str = "") -> None:
        """Give the consequence, the user's line, the cause and a remedy, in that order."""
        if refusal.kind in self.warned:
            return
        self.warned |= {refusal.kind}
        refusal = refusal.at(place_of_definition(call.function)).with_a_remedy()
        key, text = call.key, f"{refusal.kind.consequence}: {refusal}.{postscript}"
        log.info("%r %s", key, text)
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("cuda_graphkit."):
            frame, level = frame.f_back, level + 1
        warnings.warn(f"{key!r} {text}", EagerFallbackWarning, stacklevel=level)
