"""Guards the decimal module's context, which its arithmetic reads without a call that could be traced."""

from __future__ import annotations

import decimal
import operator
from collections.abc import Iterable

from cuda_graphkit.interop.base import Setting
from cuda_graphkit.interop.library import Library

_rules_of = operator.attrgetter("prec", "rounding", "Emin", "Emax")


class Decimal(Library):
    """The adapter for the decimal module."""

    name = "decimal"
    packages = ("decimal",)

    def settings(self) -> Iterable[Setting]:
        return (Setting("decimal.getcontext()", lambda: _rules_of(decimal.getcontext())),)
