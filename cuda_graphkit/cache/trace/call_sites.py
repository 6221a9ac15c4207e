"""Reads a call in progress from its bytecode: its callee, its arguments, and the use of its result.

The hooks report at most a call's first argument, and nothing about what the caller will do next.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import sys
from collections.abc import Callable, Sequence, Set
from types import FrameType, MemberDescriptorType
from typing import NamedTuple, cast

from cuda_graphkit.cache.state.accessors import ABSENT, read_field
from cuda_graphkit.cache.state.bytecode import (
    ATTRIBUTE_LOADS,
    CONSTANT_LOADS,
    VARIABLE_LOADS,
    Step,
    facts_of,
)

CONTAINER_BUILDERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_CONST_KEY_MAP", "BUILD_MAP")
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
    return frame.f_locals.get(name, frame.f_globals.get(name, frame.f_builtins.get(name, ABSENT)))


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


def called_method(frame: FrameType) -> object:
    """Return the name of the method that the frame is calling without arguments, or None."""
    steps, index = _call_in_progress(frame)
    is_method = index and not steps[index].argument and steps[index - 1].operation.startswith(ATTRIBUTE_LOADS)
    return steps[index - 1].argument if index and is_method else None


def _uses_of_result(frame: FrameType) -> list[Sequence[Step]] | None:
    """Return the steps that follow each load of the call's result, or None if those cannot all be found."""
    steps, index = _call_in_progress(frame)
    if index is None:
        return None
    if steps[index + 1].operation != "STORE_FAST":
        return [steps[index + 1 :]]
    if not READS_LOCALS.isdisjoint(frame.f_code.co_names):
        return None
    name = steps[index + 1].argument
    is_load = [step.operation.startswith("LOAD_FAST") and step.argument == name for step in steps]
    return [steps[at + 1 :] for at in range(len(steps)) if is_load[at]]


def only_returns_result(frame: FrameType) -> bool:
    """Return whether the frame only returns the call's result, alone or in a tuple, a list or a dict."""
    uses = _uses_of_result(frame)
    return uses is not None and all(map(_leads_to_return, uses))


class NumberUses(NamedTuple):
    """All that a frame does with a number: it compares it with others, and perhaps returns it."""

    comparisons: list[tuple[str, float]]  # each operator, with the number on its right
    is_returned: bool


def uses_of_number(frame: FrameType, assigned_names: Set[str]) -> NumberUses | None:
    """Describe the uses of the call's result, or return None if it has others.

    `assigned_names` are the attributes and globals that the traced code could change before a comparison.
    """
    if (uses := _uses_of_result(frame)) is None:
        return None
    others = [each for each in uses if not _leads_to_return(each)]
    comparisons = [found for each in others if (found := _comparison(each, frame, assigned_names))]
    return NumberUses(comparisons, len(others) < len(uses)) if len(comparisons) == len(others) else None


def _comparison(
    steps: Sequence[Step], frame: FrameType, assigned_names: Set[str]
) -> tuple[str, float] | None:
    """Match steps that compare the top of the stack with a literal, or with a name such as ``self.tol``."""
    attributes = list(itertools.takewhile(lambda each: each.operation == "LOAD_ATTR", steps[1:]))
    first, last = steps[0], steps[: len(attributes) + 2][-1]
    if first.operation in CONSTANT_LOADS and not attributes:
        operand = first.argument
    elif first.operation.startswith(VARIABLE_LOADS) and _is_settled(frame, first.argument):
        is_assigned = any(each.argument in assigned_names for each in (first, *attributes))
        operand = ABSENT if is_assigned else _named_by(steps, frame)
    else:
        return None
    is_match = last.operation == "COMPARE_OP" and type(operand) in (int, float)
    return (str(last.argument), cast(float, operand)) if is_match else None


def _is_settled(frame: FrameType, name: object) -> bool:
    """Return whether the frame is past every assignment to a variable, and no loop leads back to one."""
    steps = facts_of(frame.f_code).steps
    targets = (cast(int, each.argument) for each in steps if "JUMP" in each.operation and each.argument)
    stores = (each.offset for each in steps if each.operation == "STORE_FAST" and each.argument == name)
    return max(stores, default=-1) < min([frame.f_lasti, *targets])


def _leads_to_return(steps: Sequence[Step]) -> bool:
    """Return whether `steps` return the value on top of the stack without using it."""
    above = 0
    for index, step in enumerate(steps):
        if step.operation.startswith((*VARIABLE_LOADS, *CONSTANT_LOADS)):
            above += 1
        elif step.operation in CONTAINER_BUILDERS:
            if step.operation == "BUILD_MAP" and above % 2 and above <= -step.effect:
                return False  # The value is a key.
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
