"""The tensors that autograd saves during a capture.

Once the capture has ended, the tape owns none of their memory. It knows only where each one lies, so that it
keeps neither the user's arrays alive nor the graph's temporaries allocated.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from cuda_graphkit.interop.autograd import TapeContext
from cuda_graphkit.interop.base import Region, Uncacheable
from cuda_graphkit.interop.pytorch.tensors import Tensors, describe

WIDEST_COPY = 16
SHOWS_PACKED_VALUES = hasattr(torch._C._autograd.SavedTensor, "data")  # from PyTorch 2.10


def latest_node_number() -> int:
    """Return the sequence number of the autograd node that this thread has made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


class Saved:
    """One saved tensor.

    It lies in a `region` of the graph's memory, or in the call's array at `position`, or else is a constant.
    """

    tensor: Any = None
    region: Region | None = None
    position: int | None = None
    original: int | None = None  # `position`, or that of the array whose static input `region` is
    is_seed = is_read_on_host = False  # see seeds.py
    _view: Callable[[Any], Any]

    def __init__(self, tensor: Any) -> None:
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        self.version, self.node_number = tensor._version, latest_node_number()

    def is_needed(self) -> bool:
        """Return False if no result depends on the node that saved the tensor."""
        return self.tensor is not None or self.position is not None

    def value(self, arrays: Mapping[int, Any]) -> Any:
        return self.tensor if self.position is None else self._view(arrays[self.position])

    def locate(self, tensor: Any, tensors: Tensors, context: TapeContext) -> None:
        """Find where `tensor` lies, at the end of the capture."""
        if tensor._version != self.version:
            raise Uncacheable(
                "it overwrites a tensor that its backward pass needs", "Clone that tensor first"
            )
        if not tensor.is_cuda:
            self.tensor = tensor
            return
        first, end = describe(tensor).span()
        source = context.source_of(first, end) if first < end else None
        self.original = None if source is None else source.position
        if first == end:
            self.tensor = torch.empty_strided(
                self.shape, tensor.stride(), dtype=self.dtype, device=self.device
            )
        elif context.memory.holds(first):
            start, stop = tensors.storage_of(tensor)
            storage = torch._C._construct_storage_from_data_pointer(start, self.device, stop - start)
            base = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            self.tensor = tensors.viewer(tensor, first - start)(base)
            self.region = first - first % WIDEST_COPY, end + -end % WIDEST_COPY
        elif source is not None:
            self.position, self._view = source.position, tensors.viewer(tensor, source.offset)
        else:
            self.tensor = tensor


class Packed:
    """What a node holds for a saved tensor. During the capture it keeps the tensor alive, as eager would."""

    def __init__(self, saved: Saved, tensor: Any) -> None:
        self.saved, self.tensor = saved, tensor


class SavedTensors:
    """A capture's saved-tensor hooks.

    Nodes hold this object where the garbage collector cannot see it, so it must not refer to them.
    """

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

    def locate(self, tensors: Tensors, context: TapeContext) -> None:
        """Release the tensors at the end of the capture, and keep only their locations."""
        for reference in self._packed:
            if (packed := reference()) is not None:
                packed.saved.locate(packed.tensor, tensors, context)
                packed.tensor = None
        self._packed = []

    def by_node(self, nodes: Iterable[Any]) -> Iterator[tuple[Any, Saved]]:
        """Pair each tensor that one of `nodes` has saved with that node."""
        if not SHOWS_PACKED_VALUES:
            # In later releases a checkpoint saves its inputs without a node, which would mislead this search.
            numbered = {node._sequence_nr(): node for node in nodes}
            yield from (
                (numbered[each.node_number], each) for each in self.in_order if each.node_number in numbered
            )
            return
        for node in nodes:
            for slots in (getattr(node, name) for name in dir(type(node)) if name.startswith("_raw_saved_")):
                for slot in slots if isinstance(slots, tuple) else (slots,):
                    if isinstance(packed := getattr(slot, "data", None), Packed):
                        yield node, packed.saved
