"""Chooses each formula's expression, by comparing it with the installed library's own kernel."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from cuda_graphkit._driver import calls
from cuda_graphkit.cache.features.fusion.compiler import CompileError, Compiler
from cuda_graphkit.cache.features.fusion.groups import kernel_for
from cuda_graphkit.cache.features.fusion.source import BLOCK, Kernel
from cuda_graphkit.interop.elementwise import Formula, Step
from cuda_graphkit.interop.operators import OperatorLog

log = logging.getLogger("cuda_graphkit")

_chosen: dict[tuple[Formula, str], str | None] = {}  # by architecture too. None if no expression matches.


def packed(kernel: Kernel) -> ctypes.Array[ctypes.c_char_p]:
    """Return the kernel's arguments as the driver takes them."""
    return (ctypes.c_char_p * len(kernel.pointers))(*(each.to_bytes(8, "little") for each in kernel.pointers))


class FormulaChecks:
    """Compares the formulas of one capture's `steps`, on the `stream` that is the library's current one."""

    def __init__(
        self, steps: Iterable[Step], operator_log: OperatorLog, compiler: Compiler, stream: int
    ) -> None:
        self._steps = {each.formula: each for each in steps}
        self._log, self._compiler, self._stream = operator_log, compiler, stream

    def _unchecked(self) -> list[Step]:
        keys = ((each, self._compiler.architecture) for each in self._steps if each.check is not None)
        return [self._steps[key[0]] for key in keys if key not in _chosen]

    def kernels(self) -> Iterator[Kernel]:
        """Yield the kernels that `run` needs."""
        for step in map(self._log.sample_step, self._unchecked()):
            yield from (kernel_for([step], 0, {step.formula: each}) for each in step.formula.expressions)

    def run(self) -> None:
        for step in self._unchecked():
            matching = (each for each in step.formula.expressions if self._matches(step, each))
            chosen = _chosen[step.formula, self._compiler.architecture] = next(matching, None)
            if chosen is None:
                log.info(
                    "`%s` in %s is not fused: its formula has other bits", step.name, step.formula.common
                )

    def _matches(self, step: Step, expression: str) -> bool:
        def prepare(sample: Step) -> Callable[[], object]:
            kernel = kernel_for([sample], 0, {step.formula: expression})
            arguments, shape = packed(kernel), (kernel.blocks, 1, 1, BLOCK, 1, 1)
            launch = partial(calls.call, "cuLaunchKernel", self._compiler.function_of(kernel), *shape, 0)
            return lambda: launch(self._stream, ctypes.addressof(arguments), 0)

        with suppress(CompileError):  # The expression is not for this dtype, or the GPU lacks the dtype.
            return self._log.has_eagers_bits(step, prepare)
        return False

    def expressions(self) -> dict[Formula, str]:
        """Return the expression of each usable formula. Before its comparison, that is a guess."""
        architecture = self._compiler.architecture
        found = {each: _chosen.get((each, architecture), each.expressions[0]) for each in self._steps}
        return {formula: each for formula, each in found.items() if each is not None}
