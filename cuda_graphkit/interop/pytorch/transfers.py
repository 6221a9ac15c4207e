"""Passes PyTorch's reads, uploads and host draws to the cache while a call is traced.

Every read ends in one of three operators, and every upload in `copy_`, however the code spells it. A torch
function mode or a dispatch mode would see them, but the mere presence of either makes other operators choose
other kernels. So these few operators get kernels under a dispatch key that PyTorch does not use. The key is
on only in a thread that is being traced, and all other operators fall through it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.interop.base import Switch
from cuda_graphkit.interop.pytorch import draws
from cuda_graphkit.interop.pytorch.tensors import Tensors, describe
from cuda_graphkit.interop.transfers import Transfers, this_thread

KEY_NAME = "TESTING_ONLY_GenericMode"
KEY = torch._C._dispatch_key_parse(KEY_NAME)
KEYS = torch._C.DispatchKeySet(KEY)
DROPOUT_ARGUMENT = 8  # the position of `dropout_p` in `_efficient_attention_forward`

_tensors = Tensors()
_seeds = threading.local()  # has `found` while this thread collects the seeds of attention


def _is_plain(tensor: Any, device_type: str) -> bool:
    """Return whether `tensor` is dense memory on such a device. A wrapped number arrives as a number."""
    return bool(
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.device.type == device_type
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and torch._C._has_storage(tensor)
        and tensor.numel()
    )


def _read(transfers: Transfers, tensor: Any) -> Any:
    """Return a host tensor like `tensor`, or a number for `item`, or None if it has to be read as usual."""
    # The autograd engine restores its own streams, so a call could not go on eagerly from there.
    if not _is_plain(tensor, "cuda") or torch._C._current_graph_task_id() != -1:
        return None
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    answer = transfers.read(describe(dense), torch._C._cuda_getCurrentRawStream(dense.get_device()))
    if not isinstance(answer, bytes):
        return answer
    return torch.frombuffer(bytearray(answer), dtype=dense.dtype).view(dense.shape)


def _item(transfers: Transfers, operator: Any, tensor: Any) -> Any:
    if type(tensor) is draws.Drawn:
        return draws.read(tensor)
    if (answer := _read(transfers, tensor)) is None:
        return operator(tensor)
    return operator(answer) if isinstance(answer, torch.Tensor) else answer


def _staged(transfers: Transfers, source: Any) -> Any:
    """Return a device tensor with the contents of `source`, or None if it has to be uploaded as usual."""
    is_lazy = source.is_conj() or source.is_neg()
    # A graph can read pinned memory by itself, and the device may still be writing to it.
    if is_lazy or buffer_id(source.data_ptr()) or (memory := transfers.upload(describe(source))) is None:
        return None
    return _tensors.viewer(source, 0)(_tensors.bytes_over(memory, source, 0))


def _copy(transfers: Transfers, operator: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
    replacement = None
    if isinstance(source, torch.Tensor) and not (source.requires_grad and torch.is_grad_enabled()):
        if _is_plain(target, "cuda") and _is_plain(source, "cpu"):
            replacement = _staged(transfers, source)
        elif _is_plain(target, "cpu") and not (non_blocking and buffer_id(target.data_ptr())):
            replacement = _read(transfers, source)
    return operator(target, source if replacement is None else replacement, non_blocking)


def _nonzero(transfers: Transfers, operator: Any, tensor: Any) -> Any:
    """Read the size of the result, which is all that `nonzero` waits for."""
    if not (_is_plain(tensor, "cuda") and tensor.ndim):
        return operator(tensor)
    if (count := _read(transfers, torch.count_nonzero(tensor))) is None:
        return operator(tensor)
    indices = tensor.new_empty((tensor.ndim, int(count)), dtype=torch.int64).t()  # laid out as eager's are
    return indices.copy_(torch.nonzero_static(tensor, size=int(count))) if count else indices


def _attention(transfers: Transfers, operator: Any, *args: Any, **kwargs: Any) -> Any:
    results = operator(*args, **kwargs)
    if args[DROPOUT_ARGUMENT]:
        getattr(_seeds, "found", []).extend(results[2:4])
    return results


def collect_attention_seeds(stack: ExitStack) -> list[Any]:
    """Return a list that gets the seed and the offset of each memory-efficient attention with dropout."""
    _seeds.found = found = list[Any]()
    stack.callback(delattr, _seeds, "found")
    return found


HANDLERS: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": _item,
    "copy_": _copy,
    "nonzero": _nonzero,
    "_efficient_attention_forward": _attention,
    **dict.fromkeys(("rand", "randn", "randint", "randint.low"), draws.draw),
}


def _kernel(handler: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(KEYS), torch._C.DisableTorchFunction():
        if handler is _item and not isinstance(args[0], torch.Tensor):
            return args[0]
        if this_thread.transfers is None:
            return operator(*args, **kwargs)
        return handler(this_thread.transfers, operator, *args, **kwargs)


def call_from_dispatch_mode(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator with these kernels on inside it. PyTorch turns them off for a mode's handler."""
    has_passed_its_kernel = operator.__name__.removesuffix(".default") in HANDLERS
    with torch._C._SetExcludeDispatchKeyGuard(KEY, has_passed_its_kernel):
        return operator._op(*args, **kwargs)


def _register() -> tuple[Any, Any]:
    """Register the kernels for good, since the dispatcher cannot safely change under other threads."""
    fallback, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallback.fallback(torch.library.fallthrough_kernel, KEY_NAME)
    for name, handler in HANDLERS.items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")._op
        kernels.impl(name, partial(_kernel, handler, operator), KEY_NAME)
    return fallback, kernels


# This happens before any call is traced, since the number of registered kernels is a guarded setting.
_registrations = _register()


def switch() -> Switch:
    """Return the switch that turns the kernels on for the calling thread."""
    include = partial(torch._C._dispatch_tls_set_dispatch_key_included, KEY)
    return Switch(partial(include, True), partial(include, False))
