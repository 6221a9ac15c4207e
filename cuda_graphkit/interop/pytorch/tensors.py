"""Describes tensors for the guards, and allocates the static inputs and the results of replays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import HOST, ArrayInfo, Blank, DeviceMemory, Field, Region, Uncacheable
from cuda_graphkit.interop.library import Allocating
from cuda_graphkit.interop.padding import Padding
from cuda_graphkit.interop.pytorch.padding import TensorPadding
from cuda_graphkit.interop.pytorch.settings import has_native_allocator

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
STORAGE_QUERIES = ("storage_offset", "is_set_to", "_is_view", "_version", "is_pinned", "is_shared")
# Inductor's generated code allocates with this. It skips the dispatcher, and uses the current device.
EMPTY_STRIDED = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
# Only emptying the caches frees a released graph pool, and that is slow, so pools are freed in batches.
MOST_RELEASED_BYTES = 64 << 20
MOST_RELEASED_POOLS = 64  # even an empty one takes 50 KB of host memory, for its pool in the pinned allocator

_base = vars(torch._C.TensorBase)
BACKWARD = ("run_backward",)
REQUIRES_GRAD = Field("requires_grad", _base["requires_grad"])
IS_LEAF = Field("is_leaf", _base["is_leaf"])
GRAD = Field("grad", _base["grad"], is_writable=True, named_by=("grad", "_grad", *BACKWARD))
HOOKS = tuple(
    Field(name, _base[name], named_by=BACKWARD) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
)
LAZY_SIGNS = tuple(Field(f"{name}()", _base[name]) for name in ("is_conj", "is_neg"))
VERSION = Field("_version", _base["_version"], named_by=("_version",))


def describe(tensor: Any) -> ArrayInfo:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps_others or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Uncacheable(
            "a sparse, nested, quantised or wrapper tensor hides its memory", "Use plain tensors"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise Uncacheable(f"a tensor is on the {tensor.device.type} device", "Move it to the GPU")
    size = tensor.element_size()
    return ArrayInfo(
        tensor.data_ptr(),
        tuple(tensor.shape),
        tuple([stride * size for stride in tensor.stride()]),
        str(tensor.dtype).removeprefix("torch."),
        size,
        tensor.get_device() if tensor.is_cuda else HOST,
    )


def fields(tensor: Any) -> Iterator[Field]:
    """Yield the properties of `tensor`, besides its memory layout, that a guard has to compare."""
    yield REQUIRES_GRAD
    if tensor.requires_grad:
        yield from HOOKS
        if type(tensor) is not torch.nn.Parameter:
            yield IS_LEAF
    if tensor.is_leaf:
        yield GRAD
    if not tensor.is_inference():
        yield VERSION
    # A lazily negated tensor is the imaginary part of a conjugate, so its last stride is never 1.
    if tensor.is_complex() or tensor.is_neg() or (tensor.ndim and tensor.stride(-1) != 1):
        yield from LAZY_SIGNS


def _in_mode_of(tensor: Any, make: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `make` to create inference tensors exactly if `tensor` is one, whatever the caller's mode."""
    mode = tensor.is_inference()
    return make if mode == torch.is_inference_mode_enabled() else torch.inference_mode(mode)(make)


class Tensors(Allocating):
    """The part of the adapter that allocates tensors, and gives released graph pools back to the device."""

    widening_names = ("_base", "storage", "untyped_storage", "as_strided", "as_strided_")
    storage_names = widening_names + STORAGE_QUERIES
    makes_scalars = True
    released_bytes = released_pools = 0
    _has_oom_observer = False

    def storage_of(self, array: Any) -> Region:
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()

    def is_view(self, array: Any) -> bool:
        return array._base is not None

    def blank(self, array: Any, size: int, stream: int) -> Blank:
        is_final = (
            type(array) is torch.Tensor
            and size == array.nbytes
            and describe(array).is_dense()
            and not (array.is_conj() or array.is_neg())
        )
        shape, strides = (
            (tuple(array.shape), array.stride()) if is_final else ((-(-size // array.itemsize),), (1,))
        )
        if EMPTY_STRIDED is None:
            allocate = partial(torch.empty_strided, shape, strides, dtype=array.dtype, device=array.device)
        else:  # the guard on the context keeps the current device the same
            allocate = partial(EMPTY_STRIDED, shape, strides, array.dtype)
        return Blank(_in_mode_of(array, allocate), is_final)

    def viewer(self, array: Any, offset: int) -> Callable[[Any], Any]:
        cls, shape, strides, dtype = type(array), tuple(array.shape), array.stride(), array.dtype
        is_conj, is_neg, itemsize = array.is_conj(), array.is_neg(), array.itemsize

        def view(base: Any) -> Any:
            with torch._C.DisableTorchFunction():
                start = (base.storage_offset() * base.itemsize + offset) // itemsize
                if base.dtype == dtype:
                    result = (base.detach() if base.requires_grad else base).as_strided(shape, strides, start)
                else:
                    result = base.new_empty(0, dtype=dtype)
                    result.set_(base.untyped_storage(), start, shape, strides)
                torch._C._set_conj(result, is_conj)
                torch._C._set_neg(result, is_neg)
                return result if cls is torch.Tensor else result.as_subclass(cls)

        return _in_mode_of(array, view)

    def is_copyable(self, array: Any) -> bool:
        return type(array) is torch.Tensor and not array.requires_grad and array.grad is None

    def watch_memory(self, array: Any) -> Callable[[], bool] | None:
        return StorageWeakRef(array.untyped_storage()).expired if type(array) is torch.Tensor else None

    def bytes_over(self, memory: DeviceMemory, array: Any, stream: int) -> Any:
        make = torch.as_tensor if array is None else _in_mode_of(array, torch.as_tensor)
        return make(memory, device="cuda")

    def is_copyable_on_host(self, array: Any) -> bool:
        return self.is_copyable(array) and not (array.is_conj() or array.is_neg())

    def scalar(self, value: complex, dtype: str, stream: int) -> Any:
        return torch.full((), value, dtype=getattr(torch, dtype), device="cuda")

    def padding(self, array: Any) -> Padding | None:
        return TensorPadding() if type(array) in PLAIN_TYPES and array.layout == torch.strided else None

    def call_on_shortage(self, give_back: Callable[[], object]) -> None:
        # PyTorch calls the observer after it has given up, so only the user's next attempt finds room.
        if not self._has_oom_observer and torch.cuda.is_initialized() and has_native_allocator():
            self._has_oom_observer = True
            torch._C._cuda_attach_out_of_memory_observer(lambda *_: give_back())

    def headroom(self) -> int | None:
        if not torch.cuda.is_initialized() or (fraction := torch.cuda.get_per_process_memory_fraction()) >= 1:
            return None
        return int(fraction * torch.cuda.mem_get_info()[1]) - int(torch.cuda.memory_reserved())

    def note_released_pool(self, size: int) -> None:
        self.released_bytes += size
        self.released_pools += 1
        if self.released_pools >= MOST_RELEASED_POOLS:
            self.released_pools = 0
            with calls.relaxed_capture_mode():
                torch._C._host_emptyCache()
            self.trim(is_urgent=True)
        elif self.released_bytes >= MOST_RELEASED_BYTES:
            self.trim(is_urgent=False)

    def trim(self, is_urgent: bool) -> None:
        if self.released_bytes or is_urgent:
            self.released_bytes = 0
            with calls.relaxed_capture_mode():
                torch.cuda.empty_cache()
