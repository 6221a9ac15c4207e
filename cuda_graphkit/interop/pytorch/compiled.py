"""Lets the cache guard code that runs under torch.compile.

Our guards cover the attributes and globals that the running code names. Dynamo replaces a function's code
with code that has those values built in, and no longer names them. But its own guards do, so we read the
names there.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from cuda_graphkit.interop.base import Uncacheable

MADE_BY_THE_COMPILER = ("__compiled_fn", "__resume_at")
TABLE_OF_BUILTINS = "__builtins"
NAME = re.compile(r"[^\W\d]\w*")
QUOTED = re.compile(r"'([^'\n]*)'")
# The entry points of Dynamo, AOTAutograd and Triton, by name and the end of their files' paths.
COMPILERS = {
    "__call__": ("_dynamo/convert_frame.py",),
    "_wrapped_bw_compiler": ("_dynamo/backends/common.py",),
    "try_save_cache_entry": ("graph_compile.py", "jit_compile_runtime_wrappers.py"),
    "_do_compile": ("runtime/jit.py",),
}


def _texts_of(manager: Any) -> Iterator[str]:
    """Yield the source text of all guards in and below one of Dynamo's guard managers."""
    yield manager.get_source()
    for guard in manager.get_leaf_guards():
        yield from (part.partition("  #")[0] for part in guard.verbose_code_parts())
    children = list(manager.get_child_managers())
    if isinstance(manager, torch._C._dynamo.guards.DictGuardManager):
        children += [each for pair in manager.get_key_value_managers().values() for each in pair if each]
    for child in children:
        yield from _texts_of(child)


def is_a_guard(code: CodeType) -> bool:
    """Return whether `code` is one of Dynamo's guards. Tracing it would guard a whole module's globals."""
    return (code.co_name, code.co_filename, code.co_varnames[:1]) == ("guard", "<string>", ("L",))


def is_a_compiler(code: CodeType) -> bool:
    """Return whether `code` starts a compilation, which no replay needs and would take minutes to trace."""
    return code.co_filename.endswith(COMPILERS.get(code.co_name, ()))


def guarded_names(code: CodeType) -> frozenset[str] | None:
    """Return the names in Dynamo's guards for `code`, or None if Dynamo did not generate it."""
    dynamo = vars(torch).get("_dynamo")
    original = None if dynamo is None else dynamo.utils.orig_code_map.get(code)
    entries = [] if original is None else torch._C._dynamo.eval_frame._debug_get_cache_entry_list(original)
    for entry in entries:
        if entry.code is code:
            root = entry.guard_manager.root
            last = (
                part for guard in root.get_epilogue_lambda_guards() for part in guard.verbose_code_parts()
            )
            text = "\n".join({*_texts_of(root), *(part.partition("  #")[0] for part in last)})
            names = {*NAME.findall(text), *QUOTED.findall(text)}
            return frozenset(each for each in names if not each.startswith(TABLE_OF_BUILTINS))
    if any(name.startswith(MADE_BY_THE_COMPILER) for name in code.co_names):
        raise Uncacheable("it runs compiled code whose guards cannot be read", "Compile it in this process")
    return None


class Compilations:
    """Counts compilations through Dynamo's start callback, which torch.compiler.reset() removes."""

    latest: Compilations | None = None

    def __init__(self) -> None:
        self.count = 0
        torch._dynamo.callback_handler.register_start_callback(self)

    def __call__(self, details: object) -> None:
        self.count += 1

    @classmethod
    def current(cls) -> Compilations:
        if cls.latest is None or not cls.latest.was_not_reset():
            cls.latest = cls()
        return cls.latest

    def was_not_reset(self) -> bool:
        return self in torch._dynamo.callback_handler.start_callbacks

    def unchanged_test(self) -> Callable[[], bool]:
        """Return a test that fails after a recompile, a reset or a new stance: kernels may then differ."""
        frames = torch._dynamo.eval_frame
        count, stance = self.count, frames._stance
        return lambda: self.count == count and frames._stance == stance and self.was_not_reset()
