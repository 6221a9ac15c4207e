"""What a code object mentions, worked out once."""

from __future__ import annotations

import bisect
import dis
import itertools
import re
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

LOOKUPS = frozenset({"getattr", "hasattr", "setattr", "delattr"})
# Code that mentions one of these can read attributes that no code names.
REFLECTIVE_NAMES = frozenset({"__dict__", "__getattribute__", "attrgetter", "methodcaller", "__reduce_ex__"})
CALLS_FOR_OTHERS = frozenset({"reduce", "map", "partial", "starmap"})
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_CLASSDEREF")
CONSTANT_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT")
BOOKKEEPING = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "KW_NAMES", "NOT_TAKEN")
WORD = re.compile(r"[^\W\d]\w*")


class Step(NamedTuple):
    """An instruction, with the differences between Python's releases taken out."""

    offset: int
    line: int | None
    operation: str
    argument: object


class Chain(NamedTuple):
    """An expression such as ``self.config.name``. A constant has no variable."""

    variable: str | None
    attributes: tuple[str, ...] = ()


def _steps(code: CodeType) -> Iterator[Step]:
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for each in dis.get_instructions(code):
        line = lines.get(each.offset) or line
        if each.opname.count("_FAST") == 2:  # two instructions in one
            for half, name in zip(each.opname.split("_FAST")[:2], each.argval, strict=True):
                yield Step(each.offset, line, "STORE_FAST" if half.endswith("STORE") else "LOAD_FAST", name)
        elif each.opname not in BOOKKEEPING:
            yield Step(each.offset, line, each.opname, each.argval)


def _words_in(constant: object) -> Iterator[str]:
    """A string such as "scale" or "config.scale" may be on its way to getattr, and a sentence is not."""
    if isinstance(constant, str) and " " not in constant:
        yield from WORD.findall(constant)
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from _words_in(each)


class CodeFacts:
    """The names in one code object. It holds nothing that would keep the code alive."""

    def __init__(self, code: CodeType) -> None:
        steps = [
            each if type(each.argument) in (str, int) else each._replace(argument=None)
            for each in _steps(code)
        ]
        self.steps, self._offsets = steps, [each.offset for each in steps]
        self.global_names = tuple(
            dict.fromkeys(
                str(each.argument) for each in steps if each.operation.endswith(("_GLOBAL", "_NAME"))
            )
        )
        self.imports = tuple(self._imports())
        self.names = frozenset((code.co_name, *code.co_names, *_words_in(code.co_consts)))
        self.is_reflective = (
            not REFLECTIVE_NAMES.isdisjoint(code.co_names)
            or not (LOOKUPS.isdisjoint(code.co_names) or CALLS_FOR_OTHERS.isdisjoint(code.co_names))
            or any(each.operation == "MATCH_CLASS" for each in steps)
        )
        # What the code hands on whole: `config` in f(config), and `cache` in f(self.cache).
        self.whole_variables: set[str] = set(code.co_varnames[:1] if "super" in code.co_names else ())
        self.whole_attributes: set[str] = set()
        for step, after in itertools.pairwise(steps):
            if not after.operation.startswith(ATTRIBUTE_LOADS) or after.argument in REFLECTIVE_NAMES:
                if step.operation.startswith(VARIABLE_LOADS):
                    self.whole_variables.add(str(step.argument))
                elif step.operation.startswith(ATTRIBUTE_LOADS):
                    self.whole_attributes.add(str(step.argument))

    def _imports(self) -> Iterator[str]:
        """Each with a leading dot for every level of a relative import."""
        for index, step in enumerate(self.steps):
            if step.operation == "IMPORT_NAME":
                level = self.steps[index - 2].argument
                yield "." * (level if isinstance(level, int) else 0) + str(step.argument)

    def steps_before(self, offset: int) -> list[Step]:
        """The instructions that lead up to the one at `offset`, the nearest first."""
        return self.steps[: bisect.bisect_right(self._offsets, offset) - 1][::-1]

    def lookup_name(self, offset: int) -> Chain | None:
        """The second argument of the getattr-like call at `offset`, or None if it is computed."""
        chains: list[Chain] = []
        attributes: tuple[str, ...] = ()
        for step in self.steps_before(offset):
            if step.operation == "LOAD_GLOBAL" and step.argument in LOOKUPS and not attributes:
                return chains[-2] if len(chains) >= 2 else None
            if step.operation == "LOAD_ATTR":
                attributes = (str(step.argument), *attributes)
            elif step.operation.startswith(VARIABLE_LOADS):
                chains.append(Chain(str(step.argument), attributes))
                attributes = ()
            elif step.operation in CONSTANT_LOADS or (
                step.operation.startswith("BUILD_") and not step.argument
            ):
                chains.append(Chain(None))
            else:
                return None
        return None

    def calls_before_lookup(self, offset: int) -> bool:
        """Whether a call supplies one of that lookup's arguments, which could then be any object."""
        steps = itertools.takewhile(lambda step: step.argument not in LOOKUPS, self.steps_before(offset))
        return any(step.operation.startswith("CALL") for step in steps)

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
