"""State that the interpreter or the standard library keeps where no walk leads, and how to ask for it."""

from __future__ import annotations

import abc
import contextvars
import dataclasses
import itertools
import locale
import operator
import sys
import time
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from cuda_graphkit.cache.checks import registries
from cuda_graphkit.cache.checks.code import CodeFacts
from cuda_graphkit.cache.checks.rules import list_variables

# These take no argument and change nothing, so a guard can call them again.
GETTERS = frozenset(
    {"getswitchinterval", "getdlopenflags", "getdefaulttimeout"}
    | {"get_threshold", "get_debug", "get_cache_token", "getencoding"}
)
CONTEXT_READERS = frozenset({"items", "keys", "values", "len"})  # `get` and `[]` need the variable itself
LOCAL_TIMES = frozenset({"fromtimestamp", "timestamp", "astimezone"})


class Reading(NamedTuple):
    """`key` tells it from the others, and `path` is how the user would ask."""

    key: Hashable
    path: str
    list_values: Callable[[], Iterable[Any]]


def _describe_decimal_contexts() -> list[str]:
    decimal = sys.modules["decimal"]
    return [repr((decimal.getcontext(), decimal.DefaultContext))]


def _describe(getter: Callable[[], object]) -> list[str]:
    return [repr(getter())]


def _filter_part(part: object) -> object:
    """Two categories can have one name, and a pattern's repr is cut short."""
    return (part, id(part)) if isinstance(part, type) else getattr(part, "pattern", part)


class FilterDescription:
    """The warning filters as text, which is written again only when they have changed."""

    def __init__(self) -> None:
        self._latest: tuple[object, list[str]] = None, []

    def __call__(self) -> list[str]:
        filters, text = self._latest
        if filters != warnings.filters:
            filters = [*warnings.filters]
            text = [repr([*map(_filter_part, itertools.chain(*filters))])]
            self._latest = filters, text
        return text


def has_shown_a_warning(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Python notes that by the line, and then hides the same warning without a look at the filters."""
    shown = {key[2] for key in [*namespace.get("__warningregistry__", ())] if type(key) is tuple}
    return bool(shown) and any(line in shown for _, _, line in code.co_lines())


def _of_getter(getter: Callable[[], object]) -> Reading:
    return Reading(getter, f"{getter.__name__}()", partial(_describe, getter))


# Arithmetic on a Decimal reads it without calling anything.
DECIMAL_CONTEXT = Reading("decimal", "decimal.getcontext()", _describe_decimal_contexts)
TIME_ZONE = Reading("time", "the time zone", partial(_describe, lambda: (time.tzname, time.timezone)))
WARNING_FILTERS = Reading("warnings", "warnings.filters", FilterDescription())
LOCALE = Reading("locale", "the locale", lambda: [locale.setlocale(locale.LC_NUMERIC)])
CODECS = Reading("codecs", "the registered codecs", registries.list_codecs)
REDUCERS = Reading("copyreg", "copyreg.dispatch_table", registries.list_reducers)
CONTEXT = Reading("context", "copy_context()", lambda: list_variables(contextvars.copy_context()))
HANDLED_ERROR = Reading(
    "exc_info", "the exception being handled", partial(_describe, lambda: sys.exc_info()[1])
)


def is_decimal(constant: Any) -> bool:
    return bool(type(constant).__module__ == "decimal")


def for_fields(fields: Collection[Any]) -> Reading:
    read = operator.attrgetter(*dataclasses.Field.__slots__)
    return Reading(
        tuple(map(id, fields)), "a dataclass's fields", lambda: itertools.chain(*map(read, fields))
    )


def for_builtin(builtin: Any, module: str) -> Reading | None:
    name, owner = builtin.__name__, builtin.__self__
    if name == "__subclasses__" and isinstance(owner, type):
        return Reading((id(owner), name), f"{owner.__name__}.{name}()", builtin)
    if module == "datetime" and name in LOCAL_TIMES:
        return TIME_ZONE
    if module == "_warnings" and name.startswith("warn"):  # they decide whether it raises
        return WARNING_FILTERS
    if module == "_codecs" or (name in ("encode", "decode") and isinstance(owner, str | bytes | bytearray)):
        return CODECS
    if module == "_pickle" and name in ("dump", "dumps"):
        return REDUCERS
    return _of_getter(builtin) if name in GETTERS and module in sys.stdlib_module_names else None


def for_code(facts: CodeFacts) -> Iterator[Reading]:
    if "get_printoptions" in facts.names and (numpy := sys.modules.get("numpy")):
        yield _of_getter(numpy.get_printoptions)
    if "catch_warnings" in facts.names:  # now, since inside the block they are others
        yield WARNING_FILTERS
    if "copy_context" in facts.names and ("run" not in facts.names or facts.names & CONTEXT_READERS):
        yield CONTEXT
    if facts.may_convert_text:
        yield CODECS
    if facts.may_format_by_locale:
        yield LOCALE
    if "sys" in facts.names and not facts.names.isdisjoint(("exc_info", "exception")):
        yield HANDLED_ERROR
    if any(step.operation in ("MATCH_SEQUENCE", "MATCH_MAPPING") for step in facts.steps):
        yield _of_getter(abc.get_cache_token)  # a registration changes what a pattern matches


class AbstractAnswers:
    """What abstract classes have told one call about other classes.

    Most imports register some class, so a registration counts only if it changes one of these answers.
    """

    def __init__(self) -> None:
        self._answers: dict[tuple[int, int], tuple[abc.ABCMeta, type, bool]] = {}
        self._token = abc.get_cache_token()

    def note(self, abstract: abc.ABCMeta, subject: type, answer: bool) -> None:
        self._answers.setdefault((id(abstract), id(subject)), (abstract, subject, answer))

    def reading(self) -> Reading:
        return Reading("abc", "what is registered with an abstract class", self._list_outdated)

    def _list_outdated(self) -> list[str | None]:
        if (token := abc.get_cache_token()) != self._token:
            for abstract, subject, answer in self._answers.values():
                if not _would_answer(abstract, subject, answer):
                    return [f"{subject.__name__} with {abstract.__name__}"]
            self._token = token
        return [None]


def _would_answer(abstract: abc.ABCMeta, subject: type, answer: bool) -> bool:
    try:
        return abc.ABCMeta.__subclasscheck__(abstract, subject) == answer
    except TypeError:  # a protocol that only instances can be held against
        return False
