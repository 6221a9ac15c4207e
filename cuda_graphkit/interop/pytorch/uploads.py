"""Turns PyTorch's uploads from a static input on the host into copies from its staging buffer on the device.

An upload from pageable memory waits for the stream, which a capture forbids. A torch function mode would see
every upload, but its mere presence makes attention layers choose other kernels. A patch of `torch.Tensor`
would change what subclasses return in every thread. So only the static inputs and their views are of a
subclass, `HostTensor`. An upload that is not recognised here fails the capture, and the call runs eagerly.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Set
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Staging
from cuda_graphkit.interop.pytorch.tensors import Tensors, describe

Function = Callable[..., Any]
# These take NumPy arrays, and do not consult their argument's `__torch_function__`.
CONSTRUCTORS = frozenset({"as_tensor", "asarray", "from_numpy", "tensor"})

_thread = threading.local()  # has `uploads` while this thread captures


class HostTensor(torch.Tensor):  # type: ignore[misc]
    """A static input on the host, or a view of one. Outside its capture it acts as a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not {HostTensor, torch.Tensor}.issuperset(types):  # so that the other subclass gets its turn
            args, kwargs = tree_map_only(HostTensor, _plain, (args, kwargs))
            return function(*args, **kwargs)
        uploads = getattr(_thread, "uploads", None)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs) if uploads is None else uploads.call(function, args, kwargs)

    def __repr__(self) -> str:
        return repr(_plain(self))


def _plain(tensor: HostTensor) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def _is_on_gpu(device: Any) -> bool:
    return device is not None and (type(device) is int or torch.device(device).type == "cuda")


class Uploads:
    """The diverted uploads of one capture."""

    def __init__(self, tensors: Tensors, staging: Staging) -> None:
        self._tensors, self._staging = tensors, staging
        self._handlers: dict[Function, Function] = {
            torch.Tensor.to: self._to,
            torch.Tensor.cuda: self._cuda,
            torch.Tensor.copy_: self._copy,
            torch.Tensor.__setitem__: self._assign,
        }

    def divert(self, stack: ExitStack, code_names: Set[str]) -> None:
        """Divert this thread's uploads until `stack` closes. Wrap only the constructors that are named."""
        stack.callback(setattr, _thread, "uploads", None)
        _thread.uploads = self
        for name in CONSTRUCTORS & code_names:
            intercept(stack, torch, name, self._construct)

    def call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function that was given a HostTensor."""
        handler = self._handlers.get(function)
        result = handler(function, *args, **kwargs) if handler else function(*args, **kwargs)
        if type(result) in (tuple, list):
            return type(result)(map(self._wrapped, result))
        return self._wrapped(result)

    def _is_static(self, value: Any) -> bool:
        is_dense = type(value) in (torch.Tensor, HostTensor) and value.layout == torch.strided
        return is_dense and value.is_cpu and not value.requires_grad and self._staging.holds(value.data_ptr())

    def _wrapped(self, value: Any) -> Any:
        is_static = type(value) is torch.Tensor and self._is_static(value)
        return value.as_subclass(HostTensor) if is_static else value

    def _staged(self, source: Any) -> Any:
        """Return a tensor like `source` in a staging buffer, or None if it is no static input."""
        if not (self._is_static(source) and torch.cuda.is_current_stream_capturing()):
            return None
        source = _plain(source)
        if (memory := self._staging.stage(describe(source))) is None:
            return None
        return self._tensors.viewer(source, 0)(self._tensors.bytes_over(memory, source, 0))

    def _to(self, to: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        options = {name: value for name, value in kwargs.items() if name != "copy"}
        try:
            device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **options)
        except (TypeError, RuntimeError):  # a form that only `to` itself accepts or explains
            device = None
        if _is_on_gpu(device) and (staged := self._staged(tensor)) is not None:
            return to(staged, device, dtype, copy=True, memory_format=memory_format or torch.preserve_format)
        return to(tensor, *args, **kwargs)

    def _cuda(self, cuda: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        staged = self._staged(tensor)
        return cuda(tensor, *args, **kwargs) if staged is None else cuda(staged, *args, **kwargs).clone()

    def _source_for(self, target: Any, source: Any) -> Any:
        staged = self._staged(source) if target.is_cuda else None
        return source if staged is None else staged

    def _copy(self, copy: Function, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return copy(target, *(self._source_for(target, each) for each in args[:1]), *args[1:], **kwargs)

    def _assign(self, assign: Function, target: Any, index: Any, source: Any, /) -> Any:
        return assign(target, index, self._source_for(target, source))

    def _construct(self, construct: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and kwargs.keys() <= {"device", "dtype"} and _is_on_gpu(kwargs.get("device")):
            source = args[0]
            if type(source) is getattr(sys.modules.get("numpy"), "ndarray", None):
                source = torch.from_numpy(source) if self._staging.holds(source.ctypes.data) else None
            if (staged := self._staged(source)) is not None:
                return staged.to(kwargs["device"], kwargs.get("dtype"), copy=True)
        return self._wrapped(construct(*args, **kwargs))
