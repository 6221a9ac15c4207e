"""Records each operator's nodes and tensors through a dispatch mode."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.elementwise import Step
from cuda_graphkit.interop.operators import Operator, OperatorLog
from cuda_graphkit.interop.pytorch import transfers
from cuda_graphkit.interop.pytorch.operators import steps
from cuda_graphkit.interop.pytorch.operators.allocations import (
    Allocations,
    Counters,
    read_counters,
    sizes_freed,
)
from cuda_graphkit.interop.pytorch.operators.lifetimes import Lifetimes
from cuda_graphkit.interop.pytorch.operators.quarantine import Quarantine
from cuda_graphkit.interop.pytorch.operators.schemas import Writes, tensors_in, writes_of
from cuda_graphkit.interop.pytorch.tensors import PLAIN_TYPES

# PyTorch's own kernels use only their operator's tensors. cuBLAS and cuDNN have further buffers.
OWN_KERNEL = re.compile(r"_ZN2at6native")


class StartedOperator(NamedTuple):
    """The state just before an operator runs, which the log compares with the state after it."""

    declared: Writes
    first_node: int
    counters: Counters
    tensors: list[tuple[Any, bool]]  # each with whether it is written
    regions: list[Region | None]  # before the operator could resize or replace them


def _region_of(tensor: Any) -> Region | None:
    """Return the tensor's whole storage, if it shows one. Some operators reach beyond their view."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return None
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class TorchOperatorLog(OperatorLog):
    """An operator log that pushes itself on PyTorch's stack of dispatch modes.

    It is no TorchDispatchMode, because entering one sets global flags that torch.compile reads in any thread.
    """

    supports_higher_order_operators = False

    def __init__(self, count_nodes: Callable[[], int], spare_bytes: int, has_steps: bool) -> None:
        self.count_nodes, self.device = count_nodes, torch.cuda.current_device()
        self.allocations, self.quarantine = Allocations(self.device), Quarantine(spare_bytes)
        self._lifetimes = Lifetimes(self.quarantine.is_only_holder) if has_steps else None
        self._logged_nodes = 0  # how many nodes there were when the latest operator ended
        self._operators: list[Operator] = []
        self._allocated: dict[range, range] = {}  # by an operator's nodes, the numbers of its allocations

    def record(self, stack: ExitStack, hide: Callable[[Callable[..., Any]], object]) -> None:
        for bookkeeping in (self._begin, self._end):
            hide(bookkeeping)
        stack.callback(self.quarantine.release)
        stack.callback(self._end_run)
        self.allocations.record(stack)
        torch._C._push_on_torch_dispatch_stack(self)
        stack.callback(torch._C._pop_torch_dispatch_stack, None)

    def _end_run(self, nodes: int | None = None) -> None:
        """End a run of element-wise operators. A node that no operator has added may have read anything."""
        if self._lifetimes is not None:
            self._lifetimes.end_run((self.count_nodes() if nodes is None else nodes) == self._logged_nodes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._end_run()
        depth = torch._C._len_torch_dispatch_stack()
        with ExitStack() as stack:
            if depth and torch._C._get_dispatch_stack_at(depth - 1) is self:
                torch._C._pop_torch_dispatch_stack(None)
                stack.callback(torch._C._push_on_torch_dispatch_stack, self)
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        started = self._begin(operator, args, kwargs)
        result = transfers.call_from_dispatch_mode(operator, args, kwargs)
        self._end(started, (operator, args, kwargs, result))
        return result

    def _begin(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StartedOperator:
        declared = writes_of(operator)
        places: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        tensors = [(each, declared.includes(place)) for place, value in places for each in tensors_in(value)]
        with torch._C.DisableTorchFunction():
            regions = [_region_of(each) for each, _ in tensors]
        if (first_node := self.count_nodes()) != self._logged_nodes:
            self._end_run(first_node)
            self._logged_nodes = first_node
        return StartedOperator(declared, first_node, read_counters(self.device), tensors, regions)

    def _end(self, started: StartedOperator, call: tuple[Any, Any, Any, Any]) -> None:
        """`call` has the operator, its positional and its keyword arguments, and its result."""
        nodes, after = range(started.first_node, self.count_nodes()), read_counters(self.device)
        with torch._C.DisableTorchFunction():
            results = [(each, _region_of(each)) for each in tensors_in(call[-1])]
            new = [(each, region) for each, region in results if region not in started.regions]
            if nodes:
                step = self._step_for(call, nodes, is_new=bool(new))
                self._add_operator(started, nodes, [region for _, region in new], step)
                self._allocated[nodes] = range(started.counters.allocations, after.allocations)
            for (tensor, _), region in zip(started.tensors, started.regions, strict=True):
                if region is not None:
                    self.quarantine.mark_used(tensor.untyped_storage())
            for tensor, region in new:
                if region is not None and tensor.is_cuda:
                    self.quarantine.hold(tensor.untyped_storage())
        for size in sizes_freed(started.counters, after):
            self.quarantine.hold_freed_block(size)
        self.quarantine.sweep()

    def _step_for(self, call: tuple[Any, Any, Any, Any], nodes: range, is_new: bool) -> Step | None:
        if self._lifetimes is None:
            return None
        with torch._C._ExcludeDispatchKeyGuard(transfers.KEYS):
            step = steps.step_for(*call)
        if step is None:
            self._end_run(nodes.start)
        else:
            self._lifetimes.note_step(step, nodes[-1], call[-1].untyped_storage() if is_new else None)
        self._logged_nodes = nodes.stop
        return step

    def _add_operator(
        self, started: StartedOperator, nodes: range, results: list[Region | None], step: Step | None
    ) -> None:
        reads: list[Region | None] = []
        writes = results
        for (tensor, is_written), region in zip(started.tensors, started.regions, strict=True):
            (writes if is_written else reads).extend({region, _region_of(tensor)})
        is_known = started.declared.is_known and None not in (*reads, *writes)
        self._operators.append(
            Operator(
                started.declared.name, nodes, [*filter(None, reads)], [*filter(None, writes)], is_known, step
            )
        )

    def operators(self) -> Sequence[Operator]:
        made = (self._allocated[each.nodes] for each in self._operators)
        return [
            each._replace(writes=[*each.writes, *self.allocations.between(numbers.start, numbers.stop)])
            for each, numbers in zip(self._operators, made, strict=True)
        ]

    def block_around(self, address: int, operator: Operator) -> Region | None:
        return self.allocations.block_around(address, self._allocated[operator.nodes].stop)

    def declares_all(self, kernel_name: str) -> bool:
        return bool(OWN_KERNEL.match(kernel_name))

    sample_step = staticmethod(steps.sample_step)
    has_eagers_bits = staticmethod(steps.has_eagers_bits)
