"""What autograd saves during a capture. Afterwards the tape holds none of that memory, only its places."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from cuda_graphkit.interop.autograd import ActivationMemory, TapeContext
from cuda_graphkit.interop.base import Region, Uncacheable
from cuda_graphkit.interop.pytorch.tensors import Tensors, describe

WIDEST_COPY = 16


class Saved:
    """One saved tensor. It lies in a `region` of the graph's memory, in the call's array at `position`, or
    else is a constant.
    """

    tensor: Any = None
    region: Region | None = None
    position: int | None = None
    original: int | None = None  # the same, or the array that the region is a copy of
    is_seed = is_read_on_host = False  # see seeds.py
    _view: Callable[[Any], Any]

    def __init__(self, tensor: Any) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.version = tensor._version

    def is_needed(self) -> bool:
        """False if the node that saved it leads to no result."""
        return self.tensor is not None or self.position is not None

    def value(self, arrays: Mapping[int, Any]) -> Any:
        return self.tensor if self.position is None else self._view(arrays[self.position])

    def settle(self, tensor: Any, tensors: Tensors, arrays: TapeContext, backing: ActivationMemory) -> None:
        if tensor._version != self.version:
            raise Uncacheable(
                "it overwrites a tensor that its backward pass needs", "Clone that tensor first"
            )
        if not tensor.is_cuda:
            self.tensor = tensor
            return
        first, end = describe(tensor).span()
        source = arrays.source_of(first, end) if first < end else None
        self.original = None if source is None else source.position
        if first == end:
            self.tensor = torch.empty_strided(
                self.shape, tensor.stride(), dtype=self.dtype, device=self.device
            )
        elif backing.holds(first):
            start, stop = tensors.storage_of(tensor)
            storage = torch._C._construct_storage_from_data_pointer(start, self.device, stop - start)
            self.tensor = tensors.viewer(tensor, first - start)(
                tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            )
            self.region = first - first % WIDEST_COPY, end + -end % WIDEST_COPY
        elif source is not None:
            self.position, self._view = source.position, tensors.viewer(tensor, source.offset)
        else:
            self.tensor = tensor


class Packed:
    """What a node holds. Until the capture has ended that is the tensor too, so that it lives as in eager."""

    def __init__(self, saved: Saved, tensor: Any) -> None:
        self.saved, self.tensor = saved, tensor


class SavedTensors:
    """A capture's hooks. Nodes hold it out of the collector's sight, so it must not lead back to them."""

    def __init__(self) -> None:
        self.in_order: list[Saved] = []
        self.arrays: Mapping[int, Any] = {}  # those of the call whose backward pass is running
        self._packed: list[weakref.ref[Packed]] = []

    def pack(self, tensor: Any) -> Packed:
        # A host array may be a static input, which has to count as read.
        kept = tensor.detach() if tensor.is_cuda else tensor.detach().clone()
        packed = Packed(Saved(kept), kept)
        self.in_order.append(packed.saved)
        self._packed.append(weakref.ref(packed))
        return packed

    def unpack(self, packed: Packed) -> Any:
        if packed.tensor is not None:
            return packed.tensor
        value = packed.saved.value(self.arrays)
        if packed.saved.is_read_on_host and not torch.cuda.is_current_stream_capturing():
            return value.cpu()
        return value

    def settle(self, tensors: Tensors, arrays: TapeContext, backing: ActivationMemory) -> None:
        for reference in self._packed:
            if (packed := reference()) is not None:
                packed.saved.settle(packed.tensor, tensors, arrays, backing)
                packed.tensor = None
        self._packed = []


def saved_by(node: Any) -> list[Saved]:
    """As far as the node shows them."""
    found = []
    for name in dir(type(node)):
        if name.startswith("_raw_saved_"):
            slots = getattr(node, name)
            for slot in slots if isinstance(slots, tuple) else (slots,):
                if isinstance(packed := getattr(slot, "data", None), Packed):
                    found.append(packed.saved)
    return found
