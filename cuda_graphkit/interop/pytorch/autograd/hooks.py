"""Passes a caller's saved-tensor hooks the tensors that an eager call would have passed them.

A checkpoint around the call can then drop the activations, and either of its two runs may be a replay.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from cuda_graphkit.interop.autograd import ActivationMemory
from cuda_graphkit.interop.pytorch.autograd.saved import Saved
from cuda_graphkit.interop.pytorch.tensors import Tensors

hooks_in_force: Callable[[], Any] = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


def _without_repeats(tensor: Any, like: Any) -> Any:
    """Drop the axes along which `like` is expanded, since such a tensor cannot be copied into."""
    strides = like.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


class PackedByUser:
    """One replay's saved tensors, as the caller's hooks have packed them."""

    def __init__(
        self,
        hooks: Any,
        saved: Sequence[Saved],
        arrays: Sequence[Any],
        tensors: Tensors,
        memory: ActivationMemory,
    ) -> None:
        pack, self._unpack = hooks
        copy = memory.copy_out({each.region for each in saved if each.region})
        by_position = dict(enumerate(arrays))

        def shown(each: Saved) -> Any:
            if each.is_seed:  # without dropout it has no value, and is not worth waiting for
                seed = each.tensor
                return seed.cpu() if each.is_read_on_host else torch.empty_like(seed, device="cpu")
            if each.region is not None:
                offset = copy.offsets[each.region] + each.tensor.data_ptr() - each.region[0]
                return tensors.viewer(each.tensor, offset)(copy.buffer)
            if each.is_needed():
                return each.value(by_position)
            return torch.empty(each.shape, dtype=each.dtype, device=each.device)

        with torch.no_grad():
            packed = [(each, pack(shown(each))) for each in saved]
        self._packed = [(each, token) for each, token in packed if each.is_needed()]

    def unpack(self) -> Callable[[], object]:
        """Call the unpack hook. Return a function that copies its tensors back into the graph's memory."""
        found = [(each, self._unpack(token)) for each, token in self._packed]
        pairs = [(each.tensor, tensor) for each, tensor in found if each.region and not each.is_seed]
        seeds = [(each.tensor, tensor) for each, tensor in found if each.is_read_on_host]
        places = [_without_repeats(place, place) for place, _ in pairs]
        values = [_without_repeats(tensor, place) for place, tensor in pairs]

        def put_back() -> None:
            if places:
                torch._foreach_copy_(places, values)
            for place, seed in seeds:  # a host tensor in the list above would turn off its fast path
                place.copy_(seed)

        return put_back
