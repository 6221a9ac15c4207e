"""Passes a call's arguments and stream to the user's function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache._call import Call
from cuda_graphkit.cache._convention import convention_of
from cuda_graphkit.cache._entry import Slot
from cuda_graphkit.graph._stream import stream_handle


def invoke(call: Call, args: Sequence[Any], kwargs: dict[str, Any], switch_stream: bool = True) -> Any:
    if call.stream is None:
        return call.function(*args, **kwargs)
    if convention_of(call.function).wants_stream(len(args)):
        kwargs = {**kwargs, "stream": call.stream}
    stream = stream_handle(call.stream)
    if not switch_stream or interop.is_current_everywhere(stream):
        return call.function(*args, **kwargs)
    with interop.on_stream(stream):
        return call.function(*args, **kwargs)


def stage_named_inputs(call: Call, slot: Slot, names: frozenset[str]) -> bool:
    """Tell the hit path where this function takes the arguments in `names`. Return True if that is news."""
    convention = convention_of(call.function)
    unknown = names - convention.keywords - set(convention.positional)
    if unknown and not convention.takes_any_keyword:
        raise TypeError(f"copy_inputs names {sorted(unknown)}, but {call.key!r} has no such parameter.")
    positions = sum(1 << index for index, name in enumerate(convention.positional[:64]) if name in names)
    is_news = (slot.staged_positions, slot.staged_names) != (positions, names)
    slot.staged_positions, slot.staged_names = positions, names
    return is_news
