"""Loads the adapter for a library that is supported, and one that keeps its calls eager for any other."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator

from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.duties import Library
from cuda_graphkit.interop.needs import Needs

NAME = re.compile(r"([\w.]+):([\w.]+)(?:\((.*)\))?")
# Wrapping graphs and labelling them rely on little, and go on working.
DUTIES_BESIDE_THE_CACHE = (
    *("graph_handles", "capture_token", "stream_reader", "current_stream", "passed_stream_types"),
    *("label_modules", "wrap_model", "forward_of"),
)


class Unsupported(Library):
    """Stands in for an adapter, so that calls which use its library run eagerly."""

    def __init__(self, needs: Needs, problem: str, adapter: Library | None) -> None:
        self.name, self.packages = needs.title, needs.packages
        self.objection = Uncacheable(problem, remedy_for(needs))
        for duty in DUTIES_BESIDE_THE_CACHE if adapter else ():
            setattr(self, duty, getattr(adapter, duty))

    def objection_to_surroundings(self) -> Uncacheable | None:
        return self.objection


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def range_of(needs: Needs) -> str:
    return " to ".join(".".join(map(str, each)) for each in (needs.oldest, needs.newest)) + ".x"


def remedy_for(needs: Needs) -> str:
    return (
        f"Install {needs.title} {range_of(needs)}" if needs.oldest else "Use numba-cuda for cached functions"
    )


def problem_with_version(needs: Needs, version: str) -> str | None:
    numbers = numbers_of(version)
    is_within = numbers >= needs.oldest and numbers[: len(needs.newest)] <= needs.newest
    return None if needs.adapter and is_within else f"{needs.title} {version} is not supported"


def _takes(function: object, keywords: list[str]) -> bool:
    try:
        known = list(inspect.signature(function).parameters)  # type: ignore[arg-type]
    except ValueError:  # a compiled one, with its signature in its docstring
        known = re.findall(r"\w+", str(function.__doc__))
    return set(keywords) <= set(known)


def missing_names(needs: Needs, imports: bool = False) -> Iterator[str]:
    """Without `imports`, modules that have not been imported are passed over."""
    has_cuda = getattr(getattr(sys.modules.get(needs.packages[0]), "version", None), "cuda", None)
    for name in (*needs.names, *(needs.cuda_names if has_cuda else ())):
        parts = NAME.fullmatch(name)
        assert parts is not None
        if imports or parts[1] in sys.modules:
            try:
                found = functools.reduce(getattr, parts[2].split("."), importlib.import_module(parts[1]))
            except (AttributeError, ImportError):
                yield name
            else:
                yield from [name] if parts[3] and not _takes(found, parts[3].split(",")) else ()


def load(needs: Needs) -> Library:
    version = str(getattr(sys.modules.get(needs.packages[0]), "__version__", "of an unknown version"))
    adapter: Library | None = None
    problem = problem_with_version(needs, version)
    try:
        if not problem and (missing := next(missing_names(needs), None)):
            problem = f"{needs.title} {version} lacks `{missing.replace(':', '.')}`"
        if needs.adapter:
            adapter = importlib.import_module(f"{__package__}.{needs.adapter}").Adapter()
    except Exception as error:
        problem = problem or f"the adapter for {needs.title} {version} did not load ({error!r})"
    return adapter if adapter and not problem else Unsupported(needs, str(problem), adapter)
