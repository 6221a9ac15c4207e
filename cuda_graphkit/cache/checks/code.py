"""What a code object mentions, worked out once."""

from __future__ import annotations

import dis
import itertools
import re
import weakref
from collections.abc import Iterator
from types import CodeType, EllipsisType, NoneType
from typing import NamedTuple

BINARY_OPERATORS = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
OTHER_OPERATORS = "neg pos abs invert lt le eq ne gt ge bool len contains getitem setitem delitem"
CONVERSIONS = "repr str format hash int float complex bytes index round trunc floor ceil fspath buffer"
PROTOCOLS = "iter next reversed length_hint enter exit aenter aexit aiter anext await"
CLASS_HOOKS = "new init del module instancecheck subclasscheck class_getitem mro_entries get set delete"
ARRAY_HOOKS = "array array_interface array_ufunc array_function array_priority cuda_array_interface dlpack"
OTHER_HOOKS = "call getattr getattribute setattr delattr dir missing"
# Python and the array libraries call these without any code naming them.
IMPLICIT_NAMES = frozenset(
    {f"__{variant}{name}__" for name in BINARY_OPERATORS.split() for variant in ("", "r", "i")}
    | {f"__{name}__" for name in f"{OTHER_OPERATORS} {CONVERSIONS} {PROTOCOLS}".split()}
    | {f"__{name}__" for name in f"{CLASS_HOOKS} {ARRAY_HOOKS} {OTHER_HOOKS}".split()}
    | {"keys"}  # for `**`
)
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_CLASSDEREF")
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
BOOKKEEPING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "KW_NAMES", "NOT_TAKEN")
ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
DELETIONS = ("DELETE_ATTR", "DELETE_GLOBAL")
NAMED_STORES = ("STORE_ATTR", "STORE_GLOBAL", *DELETIONS)
TEXT_TYPES = ("str", "bytes", "bytearray")
IN_PLACE_OPERATORS = range(13, 26)
BUFFER_WRITERS = frozenset(
    {"memmove", "memset", "pack_into", "readinto", "reverse", "byteswap", "__setitem__", "setitem"}
    | {"fill", "copyto", "put", "putmask", "sort", "fill_", "zero_", "copy_", "add_", "sub_", "mul_", "neg_"}
)
LOCAL_NUMBER = re.compile(r"(^|:)[^a-zA-Z{}:]{0,16}n(}|$)")  # as in "{:8n}"
WORD = re.compile(r"[^\W\d]\w*")


class Step(NamedTuple):
    """An instruction, with the differences between Python's releases taken out."""

    offset: int
    line: int | None
    operation: str
    argument: object
    effect: int  # on the depth of the stack


class Whole(NamedTuple):
    """The names of what is used whole: `config` in ``f(config)``, and `cache` in ``f(self.cache)``."""

    variables: set[str]
    attributes: set[str]


def _steps(code: CodeType) -> Iterator[Step]:
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    carried = 0
    for each in dis.get_instructions(code):
        line = lines.get(each.offset) or line
        carried += dis.stack_effect(each.opcode, each.arg)
        if each.opname.count("_FAST") == 2:  # two instructions in one
            for half, name in zip(each.opname.split("_FAST")[:2], each.argval, strict=True):
                operation, effect = ("STORE_FAST", -1) if half.endswith("STORE") else ("LOAD_FAST", 1)
                yield Step(each.offset, line, operation, name, effect)
            carried = 0
        elif each.opname not in BOOKKEEPING:
            yield Step(each.offset, line, each.opname, each.argval, carried)
            carried = 0


def _words_in(constant: object) -> Iterator[str]:
    """A string such as "scale" or "config.scale" may be on its way to getattr, and a sentence is not."""
    if isinstance(constant, str) and " " not in constant:
        yield from WORD.findall(constant)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from _words_in(each)


def _count_arguments(steps: list[Step]) -> int:
    """Of the function that was just loaded, up to where they branch."""
    count = depth = 0
    for step in steps:
        depth += step.effect
        if "JUMP" in step.operation or depth <= 0:
            break
        count = depth
    return count


def _is_singleton(step: Step) -> bool:
    return step.operation in CONSTANT_LOADS and type(step.argument) in (bool, NoneType, EllipsisType)


def _used_whole(steps: list[Step]) -> Whole:
    whole = Whole(set(), set())
    for step, after in itertools.pairwise(steps):
        if not after.operation.startswith(ATTRIBUTE_LOADS):
            if step.operation.startswith(VARIABLE_LOADS):
                whole.variables.add(str(step.argument))
            elif step.operation.startswith(ATTRIBUTE_LOADS):
                whole.attributes.add(str(step.argument))
    return whole


class CodeFacts:
    """The names in one code object. It holds nothing that would keep the code alive."""

    def __init__(self, code: CodeType) -> None:
        exact_steps = list(_steps(code))
        steps = [
            each if type(each.argument) in (str, int) else each._replace(argument=None)
            for each in exact_steps
        ]
        self.steps = steps
        self.global_names = tuple(
            dict.fromkeys(
                str(each.argument) for each in steps if each.operation.endswith(("_GLOBAL", "_NAME"))
            )
        )
        self.imports = tuple(self._imports())
        self.names = frozenset((code.co_name, *code.co_names, *_words_in(code.co_consts)))
        self.assigned_names = frozenset(
            str(each.argument) for each in steps if each.operation in NAMED_STORES
        )
        self.deleted_names = frozenset(str(each.argument) for each in steps if each.operation in DELETIONS)
        self.may_convert_text = any(
            _count_arguments(steps[index + 1 :]) > 1
            for index, each in enumerate(steps)
            if each.operation == "LOAD_GLOBAL" and each.argument in TEXT_TYPES
        )
        self.may_format_by_locale = any(
            type(each) is str and LOCAL_NUMBER.search(each) for each in code.co_consts
        ) and ("format" in code.co_names or any(each.operation.startswith("FORMAT") for each in steps))
        self.may_write_buffers = not BUFFER_WRITERS.isdisjoint(code.co_names) or any(
            each.operation in ITEM_STORES
            or each.operation.startswith("INPLACE")
            or (each.operation == "BINARY_OP" and each.argument in IN_PLACE_OPERATORS)
            or (each.operation == "STORE_ATTR" and each.argument in ("value", "raw"))
            for each in steps
        )
        after_is = [step for step, after in itertools.pairwise(exact_steps) if after.operation == "IS_OP"]
        self.globals_after_is = [str(each.argument) for each in after_is if each.operation == "LOAD_GLOBAL"]
        self.may_compare_identities = not {"is_", "is_not"}.isdisjoint(code.co_names) or not all(
            each.operation == "LOAD_GLOBAL" or _is_singleton(each) for each in after_is
        )
        self.mentions_streams = any(
            "stream" in name.lower() for name in (code.co_name, *code.co_names, *code.co_varnames)
        )
        self.whole = _used_whole(steps)
        self.whole.variables.update(code.co_varnames[:1] if "super" in code.co_names else ())

    def _imports(self) -> Iterator[str]:
        """Each with a leading dot for every level of a relative import."""
        for index, step in enumerate(self.steps):
            if step.operation == "IMPORT_NAME":
                level = self.steps[index - 2].argument
                yield "." * (level if isinstance(level, int) else 0) + str(step.argument)

    def line_of(self, name: str) -> tuple[int | None, bool]:
        """The line that best stands for a change to `name`, and whether it assigns to it."""
        found = [each for each in self.steps if type(each.argument) is str and each.argument == name]
        stores = [each for each in found if each.operation.startswith(("STORE", "DELETE"))]
        return ((stores or found)[0].line if found else None), bool(stores)


_known: weakref.WeakKeyDictionary[CodeType, CodeFacts] = weakref.WeakKeyDictionary()


def facts_of(code: CodeType) -> CodeFacts:
    facts = _known.get(code)
    if facts is None:
        facts = _known[code] = CodeFacts(code)
    return facts


def nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_in(constant)
