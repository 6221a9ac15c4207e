"""Turns the result of a capture into a recipe for the result of each replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from numbers import Number
from typing import Any

from cuda_graphkit.cache._containers import take_apart
from cuda_graphkit.cache._layout import Kind, layout_of
from cuda_graphkit.cache._located import Located, locate
from cuda_graphkit.interop.base import HOST, ArrayInfo, Library, Region, Uncacheable

Step = Callable[[Sequence[Any], dict[int, Any]], Any]

CONSTANT_TYPES = (type(None), str, bytes, Number, Enum, type)
DEEPEST = 100


def check_result(result: Any, inputs: Sequence[Any], depth: int = 0) -> None:
    """Raise Uncacheable unless a replay could produce this result."""
    if isinstance(result, CONSTANT_TYPES):
        return
    layout = layout_of(result)
    is_input = any(result is value for value in inputs)
    if layout.kind == Kind.ARRAY and not is_input:
        objection = layout.library and layout.library.objection_to_result(result)
        if objection:
            raise Uncacheable(objection)
        if locate(result).device == HOST:
            raise Uncacheable(
                "it returns a host array, which a replay would not compute. Return a device array"
            )
    elif not is_input:
        parts = take_apart(result)
        if parts is None or depth > DEEPEST:
            raise Uncacheable(
                f"it returns a {type(result).__name__}, which a replay cannot rebuild. "
                "Return device arrays and scalars, in tuples, lists, dicts or dataclasses"
            )
        for item in parts[0]:
            check_result(item, inputs, depth + 1)


class ResultRecipe:
    """An input comes back as that call's input, and a temporary as a copy. All else is constant."""

    def __init__(
        self,
        result: Any,
        positions: dict[int, int],
        temporaries: list[Region],
        inputs: list[Located],
        stream: int,
        borrow: bool,
    ) -> None:
        self._positions, self._temporaries, self._stream, self._borrow = (
            positions,
            temporaries,
            stream,
            borrow,
        )
        self._input_regions = [(each.first, each.end) for each in inputs]
        self.libraries: set[Library] = set()
        self.arrays: list[ArrayInfo] = []
        self.uses_inputs = False
        self._only_copy: Callable[[], Any] | None = None
        step = self._compile(result)
        self.build: Callable[..., Any] | None
        if step is None or (layout_of(result).kind == Kind.ARRAY and not self.uses_inputs):
            self.build = self._only_copy
        else:
            self.build = lambda values=(): step(values, {})

    def _compile(self, value: Any) -> Step | None:
        if isinstance(value, CONSTANT_TYPES):
            return None
        if (position := self._positions.get(id(value))) is not None:
            self.uses_inputs = True
            return lambda values, copies: values[position]
        if layout_of(value).kind == Kind.ARRAY:
            return self._compile_array(locate(value))
        parts = take_apart(value)
        assert parts is not None  # check_result has passed
        rebuild = parts[1]
        steps = [(step, None if step else item) for item in parts[0] for step in [self._compile(item)]]
        return lambda values, copies: rebuild(
            [step(values, copies) if step else item for step, item in steps]
        )

    def _compile_array(self, located: Located) -> Step | None:
        library = located.library
        self.arrays.append(layout_of(located.array).getter(located.array))
        is_temporary = located.overlaps(self._temporaries)
        if library is None and (is_temporary or not located.overlaps(self._input_regions)):
            raise Uncacheable(
                f"it returns a new {type(located.array).__name__}, which we can neither own nor copy. "
                "Write into an array that is passed in"
            )
        if library is None or not is_temporary or self._borrow:
            return None
        self.libraries.add(library)
        copy = self._only_copy = library.copier(located.array, self._stream)
        identity = id(located.array)

        def copy_once(values: Sequence[Any], copies: dict[int, Any]) -> Any:
            if identity not in copies:
                copies[identity] = copy()
            return copies[identity]

        return copy_once
