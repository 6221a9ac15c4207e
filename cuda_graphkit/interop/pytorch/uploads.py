"""Turns PyTorch's copies from a sealed host array into copies from its mirror on the device.

A function mode would see the same calls, but its presence makes PyTorch's modules choose other kernels.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Stage
from cuda_graphkit.interop.pytorch.tensors import Tensors, describe

Original = Callable[..., Any]


def _is_on_gpu(device: Any) -> bool:
    return device is not None and (type(device) is int or torch.device(device).type == "cuda")


class Uploads:
    """Whatever it does not recognise goes to the original, which breaks the seal or the capture."""

    def __init__(self, tensors: Tensors, stage: Stage) -> None:
        self.tensors, self.stage = tensors, stage

    def divert(self, stack: ExitStack) -> None:
        for name, replacement in (
            ("to", self._to),
            ("cuda", self._cuda),
            ("copy_", self._copy),
            ("__setitem__", self._assign),
        ):
            intercept(stack, torch.Tensor, name, replacement)
        for name in ("as_tensor", "asarray", "tensor"):
            intercept(stack, torch, name, self._construct)

    def _mirror(self, source: Any) -> Any:
        if (
            type(source) is not torch.Tensor
            or not source.is_cpu
            or source.requires_grad
            or source.layout != torch.strided
        ):
            return None
        memory = self.stage(describe(source)) if torch.cuda.is_current_stream_capturing() else None
        return (
            None
            if memory is None
            else self.tensors.viewer(source, 0)(self.tensors.bytes_over(memory, source, 0))
        )

    def _to(self, to: Original, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cpu:
            known = {name: value for name, value in kwargs.items() if name != "copy"}
            try:
                device, dtype, _, layout = torch._C._nn._parse_to(*args, **known)
            except (TypeError, RuntimeError):
                device = None
            if _is_on_gpu(device) and (mirror := self._mirror(tensor)) is not None:
                return to(mirror, device, dtype, copy=True, memory_format=layout or torch.preserve_format)
        return to(tensor, *args, **kwargs)

    def _cuda(self, cuda: Original, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        mirror = self._mirror(tensor)
        return cuda(tensor, *args, **kwargs) if mirror is None else cuda(mirror, *args, **kwargs).clone()

    def _source_for(self, target: Any, source: Any) -> Any:
        mirror = self._mirror(source) if target.is_cuda else None
        return source if mirror is None else mirror

    def _copy(self, copy: Original, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        return copy(target, *(self._source_for(target, each) for each in args[:1]), *args[1:], **kwargs)

    def _assign(self, assign: Original, target: Any, index: Any, source: Any, /) -> Any:
        return assign(target, index, self._source_for(target, source))

    def _construct(self, construct: Original, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and kwargs.keys() <= {"device", "dtype"} and _is_on_gpu(kwargs.get("device")):
            is_ndarray = type(args[0]) is getattr(sys.modules.get("numpy"), "ndarray", None)
            mirror = self._mirror(torch.from_numpy(args[0]) if is_ndarray else args[0])
            if mirror is not None:
                return mirror.to(kwargs["device"], kwargs.get("dtype"), copy=True)
        return construct(*args, **kwargs)
