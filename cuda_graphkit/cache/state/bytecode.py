"""Finds the names in a code object's bytecode, and how the code uses them. Results are cached."""

from __future__ import annotations

import dis
import itertools
import re
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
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
    {f"__{prefix}{name}__" for name in BINARY_OPERATORS.split() for prefix in ("", "r", "i")}
    | {f"__{name}__" for name in f"{OTHER_OPERATORS} {CONVERSIONS} {PROTOCOLS}".split()}
    | {f"__{name}__" for name in f"{CLASS_HOOKS} {ARRAY_HOOKS} {OTHER_HOOKS}".split()}
    | {"keys"}  # for `**`
)
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_CLASSDEREF")
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
BOOKKEEPING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "KW_NAMES", "NOT_TAKEN")
ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "INPLACE")
NAMED_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_DEREF")
MODULO, IN_PLACE_OPERATORS = 6, range(13, 26)  # arguments of BINARY_OP
# Compiled functions that write to a buffer or a container.
ITEM_WRITERS = frozenset(
    {"memmove", "memset", "pack_into", "readinto", "reverse", "byteswap", "__setitem__", "setitem"}
    | {"fill", "copyto", "put", "putmask", "sort", "fill_", "zero_", "copy_", "add_", "sub_", "mul_", "neg_"}
)
CONTAINER_WRITERS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "move_to_end", "rotate"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "heappush", "heappop", "insort"}
)
CONTAINER_READERS = frozenset({"get", "items", "values", "pop", "popleft", "setdefault", "copy"})
REFLECTIVE_BUILTINS = frozenset({"getattr", "hasattr", "setattr", "delattr", "vars", "dir"})
COMPARING_OR_PRINTING_NAMES = frozenset({"str", "repr", "format", "count", "index"})
COMPARING_OR_PRINTING_OPERATIONS = ("FORMAT", "CONVERT_VALUE", "CONTAINS_OP", "BINARY_MODULO")
WORD = re.compile(r"[^\W\d]\w*")


class Step(NamedTuple):
    """An instruction, with the differences between Python's releases taken out."""

    offset: int
    line: int | None
    operation: str
    argument: object
    effect: int  # on the depth of the stack


class Whole(NamedTuple):
    """The names of objects used whole: `config` in ``f(config)``, `cache` in ``f(self.cache)``."""

    variables: set[str]
    attributes: set[str]


def _steps(code: CodeType) -> Iterator[Step]:
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    carried = 0
    for each in dis.get_instructions(code):
        line = lines.get(each.offset) or line
        carried += dis.stack_effect(each.opcode, each.arg)
        if each.opname.count("_FAST") == 2:  # two instructions in one
            effects = [-1 if half.endswith("STORE") else 1 for half in each.opname.split("_FAST")[:2]]
            for effect, name, extra in zip(effects, each.argval, (carried - sum(effects), 0), strict=True):
                yield Step(
                    each.offset, line, "LOAD_FAST" if effect > 0 else "STORE_FAST", name, effect + extra
                )
            carried = 0
        elif each.opname not in BOOKKEEPING:
            argument = each.argval if type(each.argval) in (str, int, float) else None
            yield Step(each.offset, line, each.opname, argument, carried)
            carried = 0


def words_in(constant: object) -> Iterator[str]:
    """Yield the words in a constant such as "config.scale", which may go to `getattr`. Sentences do not."""
    if isinstance(constant, str) and " " not in constant:
        yield from WORD.findall(constant)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from words_in(each)


def _is_called(steps: Sequence[Step]) -> bool:
    """Return whether the value that the first step loads is called, rather than passed on."""
    depth = steps[0].effect
    for step in steps[1:]:
        depth += step.effect
        if "JUMP" in step.operation:
            break
        if depth <= 1:
            return depth == 1 and step.operation.startswith("CALL")
    return True


def _used_whole(steps: list[Step]) -> Whole:
    whole = Whole(set(), set())
    for step, after in itertools.pairwise(steps):
        takes_one_attribute = after.operation.startswith(ATTRIBUTE_LOADS) and not (
            after.argument in CONTAINER_READERS or after.argument == "__dict__"
        )
        if not takes_one_attribute and step.operation.startswith(VARIABLE_LOADS):
            whole.variables.add(str(step.argument))
        elif not takes_one_attribute and step.operation.startswith(ATTRIBUTE_LOADS):
            whole.attributes.add(str(step.argument))
    return whole


class CodeFacts:
    """The names in one code object, and how it uses them. It holds nothing that would keep the code alive."""

    def __init__(self, code: CodeType) -> None:
        steps = self.steps = list(_steps(code))
        self.global_names = tuple(
            dict.fromkeys(
                str(each.argument) for each in steps if each.operation.endswith(("_GLOBAL", "_NAME"))
            )
        )
        self.imports = tuple(self._imports())
        self.names = frozenset((code.co_name, *code.co_names, *words_in(code.co_consts)))
        self.assigned_names = frozenset(
            str(each.argument) for each in steps if each.operation in NAMED_STORES
        )
        self.may_write_buffers = not ITEM_WRITERS.isdisjoint(code.co_names) or any(
            each.operation.startswith(ITEM_STORES)
            or (each.operation == "BINARY_OP" and each.argument in IN_PLACE_OPERATORS)
            or (each.operation == "STORE_ATTR" and each.argument in ("value", "raw"))
            for each in steps
        )
        self.may_write_items = self.may_write_buffers or not CONTAINER_WRITERS.isdisjoint(code.co_names)
        self.may_compare_or_print = not COMPARING_OR_PRINTING_NAMES.isdisjoint(code.co_names) or any(
            each.operation.startswith(COMPARING_OR_PRINTING_OPERATIONS)
            or (each.operation, each.argument)
            in (("COMPARE_OP", "=="), ("COMPARE_OP", "!="), ("BINARY_OP", MODULO))
            for each in steps
        )
        self.mentions_streams = any(
            "stream" in name.lower() for name in (code.co_name, *code.co_names, *code.co_varnames)
        )
        self.whole = _used_whole(steps)
        self.whole.variables.update(code.co_varnames[:1] if "super" in code.co_names else ())

        stored = {each.argument for each in steps if each.operation.startswith("STORE")}
        owners = [
            step
            for step, after in itertools.pairwise(steps)
            if after.argument == "__dict__" and after.operation == "LOAD_ATTR"
        ]
        fixed = [
            each
            for each in owners
            if each.operation.startswith(VARIABLE_LOADS) and each.argument not in stored
        ]
        # The variables, such as `self`, whose `__dict__` the code reads.
        self.dict_owners = {str(each.argument) for each in fixed}
        # Whether the code reflects on objects that neither a variable nor a call event will identify.
        self.reflects_on_unknown = len(fixed) < len(owners) or any(
            (each.operation == "MATCH_CLASS" and each.argument != 0)
            or (
                each.operation == "LOAD_GLOBAL"
                and each.argument in REFLECTIVE_BUILTINS
                and not _is_called(steps[index:])
            )
            for index, each in enumerate(steps)
        )

    def _imports(self) -> Iterator[str]:
        """Yield the imported modules' names, with a leading dot for each level of a relative import."""
        for index, step in enumerate(self.steps):
            if step.operation == "IMPORT_NAME":
                level = self.steps[index - 2].argument
                yield "." * (level if isinstance(level, int) else 0) + str(step.argument)

    def line_of(self, name: str) -> tuple[int | None, bool]:
        """Return the first line that assigns to `name`, or else mentions it, and whether it assigns."""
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
