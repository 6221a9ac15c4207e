"""Python itself, whose arithmetic and conversions heed settings without calling anything."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from cuda_graphkit.interop._processor import float_mode
from cuda_graphkit.interop.base import Setting
from cuda_graphkit.interop.duties import Library


class Interpreter(Library):
    """The adapter that every call involves."""

    name = "Python"
    packages = ("builtins",)

    def settings(self) -> Iterable[Setting]:
        yield Setting("the processor's floating-point mode", float_mode)
        yield Setting("sys.getrecursionlimit()", sys.getrecursionlimit)
        if hasattr(sys, "get_int_max_str_digits"):  # from Python 3.10.7
            yield Setting("sys.get_int_max_str_digits()", sys.get_int_max_str_digits)
