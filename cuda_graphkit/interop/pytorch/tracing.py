"""Declares how to guard PyTorch's objects, and which of PyTorch's calls cannot be replayed."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch

from cuda_graphkit.interop.base import (
    ASKS_ABOUT_MEMORY,
    AsArray,
    AsConstant,
    AsEvent,
    AsFields,
    AsGenerator,
    AsIdentity,
    AsMembers,
    Field,
    ModeSwitch,
    Rule,
    Setting,
    Switch,
    Uncacheable,
)
from cuda_graphkit.interop.library import Tracing
from cuda_graphkit.interop.pytorch import collectives, compiled, settings, tensors
from cuda_graphkit.interop.pytorch.autograd import tape
from cuda_graphkit.interop.pytorch.autograd.backward import TapeBackward
from cuda_graphkit.interop.pytorch.module import GraphedMethod, GraphedModule
from cuda_graphkit.interop.versions import PYTORCH

EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
# The compilers' and the dispatcher's objects are compared by identity: users do not change their contents.
INTERNAL_MODULES = re.compile(
    r"torch\.(_dynamo|_inductor|_functorch|_subclasses|_ops|_library|library|fx)\b|triton\b"
)
HOOK_TABLES = re.compile(r"_global_\w*hooks\w*")
SEED_METHODS = frozenset(
    {"manual_seed", "seed", "initial_seed", "get_state", "set_state", "get_offset", "set_offset"}
)
MEMORY_QUERIES = frozenset(
    {"_cuda_memoryStats", "_cuda_resetPeakMemoryStats", "cudaMemGetInfo"}
    | {"_accelerator_getDeviceStats", "_accelerator_resetPeakStats", "_accelerator_getMemoryInfo"}
)
NOTEWORTHY = SEED_METHODS | MEMORY_QUERIES | tape.HOOK_METHODS | tape.SAVING_HOOK_METHODS
# These save and restore the generator within one call, which a graph repeats.
REWINDING_MODULES = ("torch.utils.checkpoint", "torch._dynamo.utils", "torch._functorch")
# This code names all of a module's tables without reading any. Slicing a ModuleList runs it.
MODULE_INIT = torch.nn.Module.__init__.__code__
MODULE_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "_hooks" in name)
DTYPE_LIKE = (torch.dtype, torch.layout, torch.memory_format)


def _host_state(generator: Any) -> bytes | None:
    """Return a CPU generator's state. A CUDA generator has none to guard, since a replay advances it."""
    return generator.get_state().numpy().tobytes() if generator.device.type == "cpu" else None


def _restore_host_state(generator: Any, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _event_handle(event: Any) -> int:
    if isinstance(event, torch.cuda.Event):
        return int(event.cuda_event)
    return int(event.event_id) if event.device.type == "cuda" else 0


def _script_state(module: Any) -> list[Any]:
    attributes = torch._C._jit_debug_module_iterators(module)["named_attributes_r"]
    return [value for _, value in attributes if not isinstance(value, torch._C.ScriptObject)]


def _is_rewinding(frame: FrameType | None) -> bool:
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(REWINDING_MODULES):
            return True
        if not module.startswith(("torch.", "contextlib", "cuda_graphkit.")):
            break
        frame = frame.f_back
    return False


def _is_called_by_user(frame: FrameType | None) -> bool:
    """Return whether the caller of the torch.cuda function that `frame` runs lies outside PyTorch."""
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("torch.cuda", "torch.accelerator")):
            return module.partition(".")[0] not in (*PYTORCH.packages, "cuda_graphkit")
        frame = frame.f_back
    return False


class TorchTracing(Tracing):
    """The part of the adapter that describes PyTorch's state on the host."""

    packages = PYTORCH.packages
    default_stream_getters = (torch.cuda.default_stream,)
    note_writes = torch._C._increment_version

    def rule(self, cls: type) -> Rule | None:
        if issubclass(cls, torch.Tensor):
            return AsArray(tensors.describe, EXCHANGE_API if cls in tensors.PLAIN_TYPES else None)
        if issubclass(cls, GraphedModule):
            return AsFields(("_cached",))
        if cls is GraphedMethod:
            return AsFields(("__wrapped__",))
        if issubclass(cls, torch.nn.Module):
            return AsMembers(("_modules", "_parameters", "_buffers"), MODULE_HOOKS)
        if issubclass(cls, torch.Generator):
            return AsGenerator(_host_state, _restore_host_state)
        if issubclass(cls, torch.Event):
            return AsEvent(_event_handle)
        if issubclass(cls, torch._C.ScriptModule):
            return AsIdentity(_script_state)
        if issubclass(cls, torch._C.ScriptMethod):
            return AsIdentity(lambda method: _script_state(method.owner))
        if issubclass(cls, torch.library.CustomOpDef):
            return AsIdentity(lambda operator: [*operator._backend_fns.values(), *operator._disabled_kernel])
        if cls is torch.device or cls in DTYPE_LIKE:
            return AsConstant(str)
        return AsIdentity() if cls is TapeBackward or INTERNAL_MODULES.match(str(cls.__module__)) else None

    def fields(self, array: Any) -> Iterable[Field]:
        return tensors.fields(array)

    def flags(self, array: Any) -> object:
        return array.requires_grad, array.is_conj(), array.is_neg()

    def present_modes(self) -> Callable[[], AbstractContextManager[object]]:
        return settings.present_modes()

    def version(self, array: Any) -> object:
        return None if array.is_inference() else array._version

    def settings(self) -> Iterable[Setting]:
        return settings.current()

    def is_independent_of_settings(self, kernel_names: Collection[str], code_names: Collection[str]) -> bool:
        return settings.is_independent_of_settings(kernel_names, code_names)

    def is_public_state(self, name: str) -> bool:
        return name == "PRINT_OPTS" or bool(HOOK_TABLES.fullmatch(name))

    def generators(self) -> Iterable[tuple[str, Any]]:
        return [("PyTorch's CPU generator", torch.default_generator)]

    def lowers_precision(self, code_names: Collection[str]) -> bool:
        return bool(torch._C._is_any_autocast_enabled()) or "autocast" in code_names

    def generator_offset(self) -> int:
        if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
            return 0
        return int(torch.cuda.default_generators[torch.cuda.current_device()].get_offset())

    def random_state_restorer(self) -> Callable[[], object]:
        if not torch.cuda.is_initialized():
            return super().random_state_restorer()
        # Not set_state(), which counts as reseeding.
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        offset = generator.get_offset()
        return lambda: generator.get_offset() == offset or generator.set_offset(offset)

    def mode_switches(self) -> Iterable[ModeSwitch]:
        no_overrides = torch._C.DisableTorchFunction()
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
        overrides = ModeSwitch(no_overrides.__enter__, no_overrides.__exit__)
        return overrides, ModeSwitch(partial(set_compiler, None), set_compiler)

    def switches_for_tracing(self) -> Iterable[Switch]:
        use_threads = torch._C._set_multithreading_enabled  # for backward passes
        before = torch._C._is_multithreading_enabled()
        return [Switch(partial(use_threads, False), partial(use_threads, before))]

    def intercepts_reads(self, arrays: Iterable[Any]) -> bool:
        has_modes = bool(torch._C._len_torch_function_stack())
        return has_modes or any(type(array) not in tensors.PLAIN_TYPES for array in arrays)

    def is_noteworthy(self, builtin: Any) -> bool:
        return builtin.__name__ in NOTEWORTHY

    def refusal_for_call(self, called: Any, frame: FrameType) -> Uncacheable | None:
        if type(called) is CodeType:
            return collectives.refusal_for_frame(frame)
        if getattr(called, "__name__", None) in MEMORY_QUERIES:
            return ASKS_ABOUT_MEMORY if _is_called_by_user(frame) else None
        generator = getattr(called, "__self__", None)
        if not isinstance(generator, torch.Generator) or called.__name__ not in SEED_METHODS:
            return None
        detail = f"`{called.__name__}()` uses a generator's state on the host, which a replay would not"
        return None if _is_rewinding(frame) else Uncacheable(detail, "Seed outside the function")

    def rewinds_generators(self, builtin_names: Collection[str]) -> bool:
        return "get_state" in builtin_names

    def needs_no_tracing(self, code: CodeType) -> bool:
        return code is MODULE_INIT or compiled.is_a_guard(code) or compiled.is_a_compiler(code)

    def runs_compiled_code(self, code: CodeType) -> bool:
        return code.co_name == "compile_wrapper"

    def folded_names(self, code: CodeType) -> frozenset[str] | None:
        return compiled.guarded_names(code)

    def advice(self, holders: Sequence[Any]) -> Uncacheable | None:
        for holder in holders:
            name = type(holder).__name__
            if isinstance(holder, torch.optim.lr_scheduler.LRScheduler):
                return Uncacheable(f"`{name}` counts on the host", "Step it outside the function")
            if isinstance(holder, torch.optim.Optimizer) and any(
                group.get("capturable") is False and not group.get("fused") for group in holder.param_groups
            ):
                return Uncacheable(f"`{name}` keeps its step on the host", "Pass `capturable=True`")
        return None

    def refusal_for_names(self, users_names: Collection[str]) -> Uncacheable | None:
        return collectives.refusal_for_names(users_names)

    def refusal_for_context(self) -> Uncacheable | None:
        return settings.refusal()

    def refusal_for_input(self, array: Any) -> Uncacheable | None:
        if array.grad_fn is not None and torch.is_grad_enabled():
            return Uncacheable("is part of an autograd graph outside the call", "Detach it")
        return None

    def refusal_for_result(self, array: Any) -> Uncacheable | None:
        if array.requires_grad:
            return Uncacheable(
                "needs autograd outside the call",
                "Make it a plain tensor that is computed from the call's own, or detach it",
            )
        return None
