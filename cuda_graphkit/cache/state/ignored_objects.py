"""Finds the state that ``ignore=`` leads to, and the code whose side effects it exempts from refusal."""

from __future__ import annotations

from contextlib import suppress
from types import FrameType
from typing import Any

from cuda_graphkit.cache.reasons import Refused
from cuda_graphkit.cache.state.ignoring import Ignored
from cuda_graphkit.cache.state.snapshot import Snapshot

MOST_IGNORED_ITEMS = 20_000


def snapshot_of(values: list[Any]) -> Snapshot:
    """Return a lenient snapshot of all that `values` hold, cut short if they hold very much."""
    snapshot = Snapshot(Ignored(), is_lenient=True, most_items=MOST_IGNORED_ITEMS)
    with suppress(Refused):
        for value in values:
            snapshot.add(value, "", is_exposed=True)
    return snapshot


def snapshot_of_ignored(ignored: Ignored) -> Snapshot:
    ignored_state = snapshot_of([*ignored.objects.values()])
    ignored_state.limit.most_items = MOST_IGNORED_ITEMS * 2
    with suppress(Refused):
        for holder, key in ignored.pairs:
            ignored_state.add_one(holder, key)
    return ignored_state


def covers_builtin(ignored: Ignored, ignored_state: Snapshot, builtin: Any) -> bool:
    """Return whether the compiled function is ignored, or the object or module that it belongs to."""
    owners = builtin, getattr(builtin, "__self__", None)
    return any(id(each) in ignored.objects or id(each) in ignored_state.records for each in owners)


def covers_frame(ignored: Ignored, ignored_state: Snapshot, frame: FrameType) -> bool:
    """Return whether `frame` runs an ignored function, or a method of an ignored object."""
    code = frame.f_code
    receiver = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    owner = ignored_state.records.get(id(receiver))
    is_method = owner is not None and owner.is_exposed and hasattr(type(receiver), code.co_name)
    return is_method or any(getattr(each, "__code__", None) is code for each in ignored.objects.values())
