"""The adapter for PyTorch: its graphs, streams and modules. Its base classes cover tensors and autograd."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from cuda_graphkit.interop.base import CaptureRequest, Handles, Switch, Synchronizer
from cuda_graphkit.interop.library import Library, Scope
from cuda_graphkit.interop.operators import OperatorLog
from cuda_graphkit.interop.pytorch import labels, module, scope, settings, transfers
from cuda_graphkit.interop.pytorch.autograd.tape import TorchAutograd
from cuda_graphkit.interop.pytorch.operators.log import TorchOperatorLog
from cuda_graphkit.interop.pytorch.submodules import TorchSubmodules
from cuda_graphkit.interop.pytorch.tracing import EXCHANGE_API, TorchTracing

CURRENT_DEVICE = -1

WHOLE_FUNCTORS = re.compile(r"at::native::(FillFunctor|CUDAFunctor\w*_add)<(float|double|long|int)>")
SCALAR_FUNCTORS = re.compile(r"at::native::[AB]UnaryFunctor<.*::(Mul|Div)Functor<(float|double|long)> ?>")


def _or_zero(read: Callable[[], int]) -> int:
    try:
        return read()
    except RuntimeError:  # PyTorch has no other way to ask whether the handle exists
        return 0


def _handle_of_any_stream(stream: Any) -> int:
    """Return the handle of a torch.Stream, the class that torch.accelerator uses for all devices."""
    if stream.device.type != "cuda":
        raise ValueError(f"That stream is on the {stream.device.type} device. Pass a CUDA stream.")
    numbers = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
    return int(torch.cuda.Stream(**numbers).cuda_stream)


class Adapter(TorchAutograd, TorchTracing, TorchSubmodules, Library):
    """The adapter for PyTorch."""

    name = "PyTorch"
    has_current_stream = True
    exchange_api = EXCHANGE_API

    def graph_handles(self, obj: Any) -> Handles | None:
        if not isinstance(obj, torch.cuda.CUDAGraph):
            return None
        executable = getattr(obj, "raw_cuda_graph_exec", lambda: 0)  # from 2.9
        return Handles(_or_zero(obj.raw_cuda_graph), _or_zero(executable))

    def capture_token(self, obj: Any) -> object:
        return obj.pool()

    def may_enqueue(self, function: Any) -> bool:
        """An operator outside PyTorch's own namespaces comes from an extension."""
        is_operator = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        return is_operator and not function.__module__.endswith((".aten", ".prims", ".profiler"))

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        if issubclass(cls, torch.cuda.Stream):
            return operator.attrgetter("cuda_stream")
        return _handle_of_any_stream if issubclass(cls, torch.Stream) else None

    def current_stream(self) -> object | None:
        if not torch.cuda.is_initialized():
            return None
        # torch.cuda.current_stream() builds an object, and costs more than a launch.
        handle: int = torch._C._cuda_getCurrentRawStream(CURRENT_DEVICE)
        return handle

    def label_modules(
        self, model: Any, label: Callable[..., Any], span: Callable[..., Any]
    ) -> ExitStack | None:
        return labels.label_modules(model, label, span) if isinstance(model, torch.nn.Module) else None

    def is_on_stream(self, stream: int) -> bool:
        return self.current_stream() in (None, stream)

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        return scope.on_stream(stream)

    def wrap_model(self, model: Any, cached: Any) -> Any:
        return module.wrap_module(model, cached) if isinstance(model, torch.nn.Module) else None

    def forward_of(self, model: Any) -> Callable[..., Any] | None:
        return model.forward if isinstance(model, torch.nn.Module) else None

    def synchronizers(self) -> Iterable[Synchronizer]:
        if torch.cuda.is_initialized():
            yield Synchronizer(torch._C, "_cuda_synchronize", torch.cuda.synchronize.__code__)
            yield Synchronizer(
                torch._C, "_accelerator_synchronizeDevice", torch.accelerator.synchronize.__code__
            )

    def scope(self, request: CaptureRequest, previous: Scope | None) -> Scope | None:
        if not torch.cuda.is_initialized() or not settings.has_native_allocator():
            return None
        return scope.TorchScope(self, request, previous if isinstance(previous, scope.TorchScope) else None)

    def operator_log(
        self, count_nodes: Callable[[], int], spare_bytes: int, has_steps: bool
    ) -> OperatorLog | None:
        return TorchOperatorLog(count_nodes, spare_bytes, has_steps) if torch.cuda.is_initialized() else None

    def host_view(self, array: Any, pages: Any, offset: int) -> Any:
        with torch.inference_mode(array.is_inference()):
            whole = torch.frombuffer(pages, dtype=torch.uint8)
            return self.viewer(array, offset)(whole)

    def transfer_switch(self) -> Switch | None:
        return transfers.switch()

    def take_layout(self, array: Any, other: Any) -> None:
        array.data = other.data

    def meaningful_bytes(self, type_name: str, size: int) -> slice | None:
        if WHOLE_FUNCTORS.fullmatch(type_name):
            return slice(0, size)
        # The struct has an empty functor and its padding, and then the scalar.
        return slice(size // 2, size) if SCALAR_FUNCTORS.fullmatch(type_name) else None
