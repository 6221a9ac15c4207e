"""PyTorch."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import copy_on_stream
from cuda_graphkit.interop.base import (
    HOST,
    ArrayInfo,
    AsArray,
    AsState,
    AsValue,
    Handles,
    Library,
    Region,
    Rule,
    Scope,
    Setting,
    Uncacheable,
)

# Only empty_cache() frees a released graph pool, and it is slow, so pools are freed in batches.
TRIM_THRESHOLD = 64 << 20
CURRENT_DEVICE = -1
# What torch.compile's code allocates with: it skips the dispatcher, and takes the current device.
EMPTY_STRIDED = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

WHOLE_FUNCTORS = re.compile(r"at::native::(FillFunctor|CUDAFunctor\w*_add)<(float|double|long|int)>")
SCALAR_FUNCTORS = re.compile(r"at::native::[AB]UnaryFunctor<.*::(Mul|Div)Functor<(float|double|long)> ?>")


def _describe(tensor: Any) -> ArrayInfo:
    wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if wraps_others or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Uncacheable(
            "a sparse, nested, quantised or wrapper tensor hides its memory. Pass plain tensors"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise Uncacheable(f"a tensor is on the {tensor.device.type} device. Move it to the GPU")
    size = tensor.element_size()
    return ArrayInfo(
        tensor.data_ptr(),
        tuple(tensor.shape),
        tuple(stride * size for stride in tensor.stride()),
        str(tensor.dtype).removeprefix("torch."),
        size,
        tensor.device.index if tensor.is_cuda else HOST,
    )


def _autograd_state(tensor: Any) -> dict[str, object]:
    return {
        "requires_grad": tensor.requires_grad,
        "grad": tensor.grad if tensor.is_leaf else "not a leaf",
        "lazy_sign": (tensor.is_conj(), tensor.is_neg()),
    }


def _is_just_its_bytes(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cuda
        and tensor.numel() > 0
        and tensor.is_contiguous()
        and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        and not any(getattr(tensor, "names", ()))
    )


def _autocast_dtype() -> str | None:
    return str(torch.get_autocast_dtype("cuda")) if torch.is_autocast_enabled("cuda") else None


def _or_zero(read: Callable[[], int]) -> int:
    try:
        return read()
    except RuntimeError:  # PyTorch has no other way to ask whether the handle exists
        return 0


class TorchScope(Scope):
    """A PyTorch graph that holds the pool and the random-number state, but none of the work.

    PyTorch begins the capture, so that its allocator and generator know of it. We end it and keep the
    graph, then let PyTorch end an empty one. That leaves PyTorch in order even after a failed capture.
    """

    def __init__(
        self, adapter: Adapter, stream: int, tensors: list[Any], previous: TorchScope | None
    ) -> None:
        self.adapter, self.stream = adapter, stream
        self.pool: Any = (previous and previous.pool) or torch.cuda.graph_pool_handle()
        self.shell: Any = torch.cuda.CUDAGraph(keep_graph=True)
        self.began = False
        self.versions = [(tensor, tensor._version) for tensor in tensors if not tensor.is_inference()]
        self.old_grads = [(leaf, leaf.grad) for leaf in tensors if leaf.requires_grad and leaf.is_leaf]
        self.new_grads: list[tuple[Any, Any]] = []
        self.stepped_with_old_grads = False
        self.segments: list[Region] = []

    def redirect(self, stack: ExitStack) -> None:
        # A cast cached outside the capture would be freed under the graph; one cached inside is not computed.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        if self.old_grads:
            stack.callback(register_optimizer_step_pre_hook(self._note_step).remove)

    def _note_step(self, optimizer: Any, *_: object) -> None:
        old = {id(grad) for _, grad in self.old_grads if grad is not None}
        self.stepped_with_old_grads |= any(
            id(parameter.grad) in old for group in optimizer.param_groups for parameter in group["params"]
        )

    def begin(self) -> bool:
        self.shell.capture_begin(pool=self.pool, capture_error_mode="thread_local")
        self.began = True
        return True

    def end(self) -> None:
        if not self.began:
            return
        calls.begin_capture(self.stream)
        with warnings.catch_warnings(), self.adapter.on_stream(self.stream):
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self.shell.capture_end()
        # Given a pool, PyTorch 2.11's snapshot drops a reference to its ID, and corrupts the heap.
        self.segments = [
            (each["address"], each["address"] + each["total_size"])
            for each in torch.cuda.memory_snapshot(include_traces=False)
            if each["segment_pool_id"] == self.pool
        ]

    def undo(self) -> None:
        for leaf, grad in self.old_grads:
            leaf.grad = grad

    def regions(self) -> list[Region]:
        return self.segments

    def replaced(self) -> list[Any]:
        changed = [
            (leaf, grad) for leaf, grad in self.old_grads if leaf.grad is not grad and grad is not None
        ]
        self.new_grads = [(leaf, leaf.grad) for leaf, _ in changed]
        return [] if self.stepped_with_old_grads else [grad for _, grad in changed]

    def reattach(self) -> None:
        for leaf, grad in self.new_grads:
            leaf.grad = grad

    def writes(self) -> tuple[Callable[[tuple[Any, ...]], object], list[Any]] | None:
        # Autograd relies on version counters to refuse a backward pass over overwritten values.
        written = [tensor for tensor, version in self.versions if tensor._version != version]
        return (torch._C._increment_version, written) if written else None

    def prepare_first_launch(self) -> Callable[[], object] | None:
        self.versions, self.old_grads = [], []
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        offset = generator.get_offset()
        replay: Callable[[], object] = self.shell.replay
        replay()
        if generator.get_offset() != offset:
            return replay
        # PyTorch had no part in this graph. Even once reset, a shell holds the generator's device memory.
        if not self.segments:
            self.shell = self.pool = None
        return None

    def release(self) -> None:
        if self.shell is not None:
            self.shell.reset()
        self.adapter.released_bytes += sum(end - start for start, end in self.segments)
        if self.adapter.released_bytes >= TRIM_THRESHOLD:
            self.adapter.trim()


class Hook:
    """An object, because the cache compares that far faster than a closure."""

    def __init__(self, action: Callable[[], object]) -> None:
        self.action = action

    def __call__(self, *_: object) -> None:
        self.action()


class Adapter(Library):
    name = "PyTorch"
    has_current_stream = True
    exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    settings = (
        Setting("grad mode", torch.is_grad_enabled),
        Setting("autocast", torch._C._is_any_autocast_enabled, _autocast_dtype),
    )
    released_bytes = 0

    def graph_handles(self, obj: Any) -> Handles | None:
        if not isinstance(obj, torch.cuda.CUDAGraph):
            return None
        return Handles(_or_zero(obj.raw_cuda_graph), _or_zero(obj.raw_cuda_graph_exec))

    def capture_token(self, obj: Any) -> object:
        return obj.pool()

    def stream_reader(self, cls: type) -> Callable[[Any], Any] | None:
        return operator.attrgetter("cuda_stream") if issubclass(cls, torch.cuda.Stream) else None

    def rule(self, cls: type) -> Rule | None:
        if issubclass(cls, torch.Tensor):
            exchange_api = self.exchange_api if cls in (torch.Tensor, torch.nn.Parameter) else None
            extra = operator.attrgetter("grad") if cls is torch.nn.Parameter else _autograd_state
            return AsArray(_describe, exchange_api, flag="requires_grad", extra=extra)
        if issubclass(cls, torch.nn.Module):
            return AsState("forward")
        if issubclass(cls, torch.optim.Optimizer):
            return AsState()
        return AsValue(str) if cls in (torch.device, torch.dtype) else None

    def current_stream(self) -> object | None:
        if not torch.cuda.is_initialized():
            return None
        # torch.cuda.current_stream() builds an object, and costs more than a launch.
        handle: int = torch._C._cuda_getCurrentRawStream(CURRENT_DEVICE)
        return handle

    def label_modules(self, model: Any, label: Callable[..., Any]) -> ExitStack | None:
        if not isinstance(model, torch.nn.Module):
            return None
        hooks = ExitStack()
        for path, module in model.named_modules():
            marker = label(path or type(module).__name__, module=type(module).__name__)
            hooks.enter_context(module.register_forward_pre_hook(Hook(marker.__enter__), prepend=True))
            hooks.enter_context(module.register_forward_hook(Hook(marker.__exit__), always_call=True))
        return hooks

    def is_on_stream(self, stream: int) -> bool:
        return self.current_stream() in (None, stream)

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        target = torch.cuda.ExternalStream(stream) if stream else torch.cuda.default_stream()
        context: AbstractContextManager[object] = torch.cuda.stream(target)
        return context

    def scope(self, stream: int, arrays: Sequence[Any], previous: Scope | None) -> Scope | None:
        if not torch.cuda.is_initialized():
            return None
        tensors = [array for array in arrays if isinstance(array, torch.Tensor)]
        return TorchScope(self, stream, tensors, previous if isinstance(previous, TorchScope) else None)

    def copier(self, array: Any, stream: int) -> Callable[[], Any]:
        if EMPTY_STRIDED is None or not _is_just_its_bytes(array):
            return partial(torch.Tensor.clone, array)
        allocate = partial(EMPTY_STRIDED, tuple(array.shape), array.stride(), array.dtype)
        source, size, device = array.data_ptr(), array.nbytes, array.device.index
        current_device = torch._C._cuda_getDevice

        def copy() -> Any:
            if current_device() != device:
                return array.clone()
            result = allocate()
            copy_on_stream(result.data_ptr(), source, size, stream)
            return result

        return copy

    def objection_to_input(self, array: Any) -> str | None:
        if array.grad_fn is not None and torch.is_grad_enabled():
            return "an input is part of an autograd graph outside the call. Pass it detached"
        return None

    def objection_to_result(self, array: Any) -> str | None:
        if array.requires_grad:
            return (
                "its result needs autograd outside the call. "
                "Call it under torch.no_grad(), or run backward inside and return the result detached"
            )
        return None

    def meaningful_bytes(self, type_name: str, size: int) -> slice | None:
        if WHOLE_FUNCTORS.fullmatch(type_name):
            return slice(0, size)
        # An empty functor and its padding, then the scalar.
        return slice(size // 2, size) if SCALAR_FUNCTORS.fullmatch(type_name) else None

    def trim(self) -> None:
        if self.released_bytes:
            self.released_bytes = 0
            with calls.relaxed_capture_mode():
                torch.cuda.empty_cache()
