"""Finds the memory and code that a graph borrows from cuBLAS, cuFFT, cuDNN and torch.compile.

PyTorch keeps workspaces, FFT plans and the dropout state of RNNs in caches of its own, and may free them
while a graph still uses them. Python cannot keep most of them alive. So each replay first tests that they
still exist.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cuda_graphkit.interop.base import Uncacheable, Usage
from cuda_graphkit.interop.pytorch import workspaces
from cuda_graphkit.interop.pytorch.clear_counter import ClearCounter
from cuda_graphkit.interop.pytorch.compiled import Compilations

OWN_KERNEL = re.compile(r"_ZN2at")
RECURRENT_OPERATORS = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
FFT_NAMES = frozenset({"fft", "stft", "istft"})


@functools.cache
def _plan_clears() -> ClearCounter:
    return ClearCounter(torch, "_cufft_clear_plan_cache", "_cufft_set_plan_cache_max_size")


def _fft_plans_live() -> Callable[[], bool]:
    """Return a test that no FFT plan has been dropped, by clearing the cache or by overfilling it."""
    device = torch.cuda.current_device()
    size, room = torch._cufft_get_plan_cache_size, torch._cufft_get_plan_cache_max_size(device)
    if size(device) >= room:
        raise Uncacheable(
            "PyTorch's cache of FFT plans is full, so it may drop one that the graph uses",
            "Raise torch.backends.cuda.cufft_plan_cache.max_size",
        )
    was_not_cleared = _plan_clears().unchanged_test()
    return lambda: was_not_cleared() and size(device) < room


class DropoutState(TorchDispatchMode):  # type: ignore[misc]
    """Finds cuDNN's dropout state by running an RNN of one layer, which is passed it but draws nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: Any = None
        with torch.inference_mode(False):
            self.network = torch.nn.RNN(1, 1, bias=False, device="meta").to_empty(device="cuda")
            self.network.dropout, self.input = 0.5, torch.zeros(1, 1, 1, device="cuda")

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._cudnn_rnn.default:
            self.seen = args[-1]
        return operator(*args, **(kwargs or {}))

    def find(self) -> Any:
        """Return the state, or None if the next RNN would make a new one, as it does after reseeding."""
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        before, offset = generator.get_state(), generator.get_offset()
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False), self:
            self.network(self.input, self.input)
        if generator.get_offset() == offset:
            return self.seen
        generator.set_state(before)  # this counts as reseeding, so the next RNN still makes a new state
        return None


class LibraryBuffers:
    """The buffers that one graph borrows. `tests` check that they still exist, and `addresses` has some.

    `workspace_segments` is passed on to `workspaces.tests_for`.
    """

    def __init__(self, usage: Usage, workspace_segments: list[dict[str, Any]] | None) -> None:
        self.tests: list[Callable[[], bool]] = []
        self.addresses: list[int] = []
        self._code_tests: list[Callable[[], bool]] = []
        if "compile_wrapper" in usage.code_names:
            compilations = Compilations.current()
            self.tests.append(compilations.unchanged_test())
            self._code_tests.append(compilations.was_not_reset)
        library_kernels = [name for name in usage.kernel_names if not OWN_KERNEL.match(name)]
        if not library_kernels or "torch" not in usage.packages:
            return
        self.tests += workspaces.tests_for(usage, workspace_segments)
        has_fft_kernel = any("fft" in name.lower() for name in library_kernels)
        if has_fft_kernel or not FFT_NAMES.isdisjoint(usage.code_names):
            self._code_tests.append(plans_live := _fft_plans_live())  # a plan has kernels of its own
            self.tests.append(plans_live)
        if not RECURRENT_OPERATORS.isdisjoint(usage.code_names):
            self._add_dropout_state(usage.words)

    def has_loaded_code(self) -> bool:
        """Return whether the graph's kernels are still loaded. If not, even reading its nodes is unsafe."""
        return all(test() for test in self._code_tests)

    def _add_dropout_state(self, words: Collection[int]) -> None:
        finder = DropoutState()
        state = finder.find()
        if state is not None and any(0 <= word - state.data_ptr() < state.nbytes for word in words):
            self.addresses.append(state.data_ptr())
            self.tests.append(lambda: finder.find() is state)
