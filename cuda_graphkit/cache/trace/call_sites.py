"""Reads a call in progress from its bytecode: its callee, its arguments, and the use of its result.

The hooks report at most a call's first argument, and nothing about what the caller will do next.
"""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType, MemberDescriptorType
from typing import cast

from cuda_graphkit.cache.state.accessors import ABSENT, read_field
from cuda_graphkit.cache.state.bytecode import (
    ATTRIBUTE_LOADS,
    CONSTANT_LOADS,
    VARIABLE_LOADS,
    Step,
    facts_of,
)

SEQUENCE_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST")
# A return from inside a `with` block calls its __exit__ first.
LEAVING_A_BLOCK = ("LOAD_CONST", "LOAD_CONST", "LOAD_CONST", "CALL", "POP_TOP")
READS_LOCALS = frozenset({"locals", "vars", "eval", "exec", "f_locals"})


def _call_in_progress(frame: FrameType) -> tuple[list[Step], int | None]:
    steps = facts_of(frame.f_code).steps
    index = max((at for at, step in enumerate(steps) if step.offset <= frame.f_lasti), default=0)
    return steps, index if steps[index].operation.startswith("CALL") else None


def callee(frame: FrameType) -> object:
    """Return what the frame is calling if it has a plain name like ``self.log``, or else ABSENT."""
    steps, index = _call_in_progress(frame)
    depth = 0
    for start in range(index or 0, -1, -1):
        depth += steps[start].effect
        if "JUMP" in steps[start].operation:
            break
        if depth >= 1 and steps[start].operation.startswith(VARIABLE_LOADS):
            return _named_by(steps[start:], frame)
    return ABSENT


def variable(frame: FrameType, name: str) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name, ABSENT))


def argument_count(frame: FrameType) -> int | None:
    """Return the call's number of arguments, or None if it uses keywords or unpacking."""
    steps, index = _call_in_progress(frame)
    is_plain = index is not None and steps[index].operation in ("CALL", "CALL_METHOD", "CALL_FUNCTION")
    return cast(int, steps[index].argument) if index is not None and is_plain else None


def argument(frame: FrameType, position: int) -> tuple[object, bool]:
    """Return an argument's value and whether it is a literal. A computed argument gives ABSENT."""
    (steps, end), count = _call_in_progress(frame), argument_count(frame)
    if end is None or count is None or not -count <= position < count:
        return ABSENT, False
    # Each argument adds one value to the stack, so its steps can be counted back from the call.
    start = end
    for _ in range(count - position % count):
        end, depth = start, 0
        while depth < 1:
            start -= 1
            depth += steps[start].effect
            if start < 1 or "JUMP" in steps[start - 1].operation or steps[start - 1].operation == "POP_TOP":
                return ABSENT, False
    first, *rest = steps[start:end]
    if first.operation in CONSTANT_LOADS and not rest:
        return first.argument, True
    is_name = first.operation.startswith(VARIABLE_LOADS) and all(
        each.operation == "LOAD_ATTR" for each in rest
    )
    return _named_by(steps[start:end], frame) if is_name else ABSENT, False


def _named_by(steps: Sequence[Step], frame: FrameType) -> object:
    value = variable(frame, str(steps[0].argument))
    for step in steps[1:]:
        if not step.operation.startswith(ATTRIBUTE_LOADS):
            break
        found = inspect.getattr_static(value, str(step.argument), ABSENT)
        value = read_field(found, value) if type(found) is MemberDescriptorType else found
    return value


def discards_result(frame: FrameType) -> bool:
    steps, index = _call_in_progress(frame)
    return index is not None and steps[index + 1].operation == "POP_TOP"


def only_returns_result(frame: FrameType) -> bool:
    """Return whether the frame only returns the call's result, alone or in a tuple or a list."""
    steps, index = _call_in_progress(frame)
    if index is None:
        return False
    if steps[index + 1].operation != "STORE_FAST":
        return _leads_to_return(steps[index + 1 :])
    loads = (
        at
        for at, step in enumerate(steps)
        if step.operation.startswith("LOAD_FAST") and step.argument == steps[index + 1].argument
    )
    return READS_LOCALS.isdisjoint(frame.f_code.co_names) and all(
        _leads_to_return(steps[at + 1 :]) for at in loads
    )


def _leads_to_return(steps: Sequence[Step]) -> bool:
    """Return whether `steps` return the value on top of the stack without using it."""
    above = 0
    for index, step in enumerate(steps):
        if step.operation.startswith((*VARIABLE_LOADS, *CONSTANT_LOADS)):
            above += 1
        elif step.operation in SEQUENCE_BUILDERS:
            above = max(above + step.effect, 0)
        elif step.operation == "SWAP" and not above:
            following = tuple(each.operation for each in steps[index + 1 : index + 6])
            return following == LEAVING_A_BLOCK and _leads_to_return(steps[index + 6 :])
        elif not (step.operation == "LOAD_ATTR" and above):
            return step.operation == "RETURN_VALUE" and not above
    return False


def is_inside_try(frame: FrameType) -> bool:
    """Return whether an exception here would run an `except` or `finally` block. `with` does not count."""
    handlers: Callable[[FrameType], list[int]] = (
        _handlers if sys.version_info >= (3, 11) else _handlers_of_blocks
    )
    operations = [(each.offset, each.opname) for each in dis.get_instructions(frame.f_code)]
    for handler in handlers(frame):
        first = [name for offset, name in operations if offset >= handler][:2]
        if sys.version_info < (3, 11) or (first[0] == "PUSH_EXC_INFO" and first[1] != "WITH_EXCEPT_START"):
            return True
    return False


def _handlers(frame: FrameType) -> list[int]:
    """Return the offsets of the exception handlers around the current instruction, innermost first."""
    entries, offset, found = getattr(dis.Bytecode(frame.f_code), "exception_entries", ()), frame.f_lasti, []
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        if entry.target in found:
            break
        found.append(offset := entry.target)
    return found


def _handlers_of_blocks(frame: FrameType) -> list[int]:
    blocks = (each for each in dis.get_instructions(frame.f_code) if each.opname == "SETUP_FINALLY")
    return [each.argval for each in blocks if each.offset < frame.f_lasti < each.argval]
