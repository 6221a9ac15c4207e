"""The adapter for NumPy, whose arrays a call may upload or have padded."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import numpy

from cuda_graphkit.interop.base import Setting, Uncacheable
from cuda_graphkit.interop.library import Library
from cuda_graphkit.interop.padding import NdarrayPadding, Padding


class ErrorMode:
    """Reads NumPy's handling of floating-point errors.

    `numpy.geterr` is slow. From NumPy 2 on each mode is an immutable object, so the text is kept until that
    object changes.
    """

    def __init__(self) -> None:
        self._variable = getattr(sys.modules.get("numpy._core.umath"), "_extobj_contextvar", None)
        self._latest: tuple[object, str] = None, ""

    def read(self) -> str:
        known, text = self._latest
        mode = self._variable and self._variable.get()
        if mode is None or mode is not known:
            text = repr(numpy.geterr())
            self._latest = mode, text
        return text


ERROR_MODE = Setting("np.geterr()", ErrorMode().read)


class Adapter(Library):
    """The adapter for NumPy."""

    name = "NumPy"
    packages = ("numpy",)
    storage_names = ("base", "owndata", "OWNDATA")

    def settings(self) -> Iterable[Setting]:
        return (ERROR_MODE,)

    def refusal_for_context(self) -> Uncacheable | None:
        if "print" not in numpy.geterr().values():  # the one mode that writes from compiled code
            return None
        return Uncacheable(
            "NumPy prints its errors, which a replay would not", "Have `np.seterr` warn instead"
        )

    def is_copyable_on_host(self, array: Any) -> bool:
        return type(array) is numpy.ndarray

    def host_view(self, array: Any, pages: Any, offset: int) -> Any:
        view: Any = numpy.ndarray(array.shape, array.dtype, pages, offset, array.strides)
        view.flags.writeable = array.flags.writeable
        return view

    def padding(self, array: Any) -> Padding | None:
        return NdarrayPadding(numpy) if type(array) is numpy.ndarray else None
