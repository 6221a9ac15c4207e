"""PyTorch's modes and switches, which change the kernels that the same Python code launches.

Each is read through PyTorch's own getter before every replay. tests/frameworks/test_pytorch_switches.py fails
if a release has a switch that is neither listed here nor known to be harmless.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import SUPPORTED_NODES

from cuda_graphkit.interop.base import Setting, Uncacheable
from cuda_graphkit.interop.pytorch import collectives

_C = torch._C

ALWAYS = (
    Setting("inference mode", torch.is_inference_mode_enabled, is_mode=True),
    Setting("autocast", _C._is_any_autocast_enabled, is_mode=True),
    Setting("grad mode", torch.is_grad_enabled, is_mode=True),
    Setting("the number of dispatch modes", _C._len_torch_dispatch_stack),
    Setting("the number of function modes", _C._len_torch_function_stack),
    Setting("tracing", _C._is_tracing),
    Setting("a torch.func transform", _C._are_functorch_transforms_active),
    Setting("the forward AD level", partial(getattr, forward_ad, "_current_level")),
    Setting("the default dtype", torch.get_default_dtype),
    Setting(
        "the number of CPU threads", torch.get_num_threads, named_by=("get_num_threads", "set_num_threads")
    ),
    Setting("the number of pytree types", SUPPORTED_NODES.__len__, named_by=("SUPPORTED_NODES",)),
    Setting("the number of ranks", collectives.world_size, named_by=("WORLD",)),
)
MATMUL, CUDNN = "torch.backends.cuda.matmul", "torch.backends.cudnn"
# The getters in torch._C, with the names that users know. No release has all of them.
SWITCHES = {
    "_get_deterministic_algorithms": "deterministic algorithms",
    "_get_deterministic_algorithms_warn_only": "`warn_only` of deterministic algorithms",
    "_get_deterministic_fill_uninitialized_memory": "torch.utils.deterministic.fill_uninitialized_memory",
    "_get_cublas_allow_fp16_reduced_precision_reduction": f"{MATMUL}.allow_fp16_reduced_precision_reduction",
    "_get_cublas_allow_bf16_reduced_precision_reduction": f"{MATMUL}.allow_bf16_reduced_precision_reduction",
    "_get_cublas_allow_fp16_accumulation": f"{MATMUL}.allow_fp16_accumulation",
    "_get_cublaslt_prefer_grouped_gemm": "the preference for cuBLASLt's grouped products",
    "_get_sm_carveout_experimental": "the SM carve-out",
    "_get_blas_preferred_backend": "the preferred BLAS library",
    "_get_linalg_preferred_backend": "the preferred linear algebra library",
    "_cuda_tunableop_is_enabled": "TunableOp",
    "_get_cudnn_enabled": f"{CUDNN}.enabled",
    "_get_cudnn_benchmark": f"{CUDNN}.benchmark",
    "_get_cudnn_deterministic": f"{CUDNN}.deterministic",
    "_get_cudnn_depthwise_kernel": f"{CUDNN}.depthwise_kernel",
    "_get_flash_sdp_enabled": "flash attention",
    "_get_fa3_sdp_enabled": "FlashAttention 3",
    "_get_fa4_sdp_enabled": "FlashAttention 4",
    "_get_mem_efficient_sdp_enabled": "memory-efficient attention",
    "_get_cudnn_sdp_enabled": "cuDNN attention",
    "_get_math_sdp_enabled": "math attention",
    "_get_math_sdp_allow_fp16_bf16_reduction": "reduced precision in math attention",
    "_get_sdp_priority_order": "the order of attention back ends",
    "_get_native_aot_enabled": "the use of precompiled DSL kernels",
    "_get_graph_executor_optimize": "torch.jit.optimized_execution",
    "_get_default_device": "the default tensor type's device",
    "is_anomaly_enabled": "anomaly detection",
}
# These ask the device for their defaults, so reading one would initialise CUDA.
DEVICE_SWITCHES = {
    "_cuda_getCublasWorkspaceSize": "cuBLAS's workspace size",
    "_cuda_getCublasLtWorkspaceSize": "cuBLASLt's workspace size",
}
# Guards compare numbers and tuples in C, but would need Python for the types that these getters return.
CONVERSIONS: dict[str, Callable[[Any], object]] = {
    "_get_blas_preferred_backend": int,
    "_get_linalg_preferred_backend": int,
    "_get_sdp_priority_order": tuple,
}
PRECISIONS = {"conv": "cuDNN's TF32", "rnn": "cuDNN's TF32 for RNNs", "matmul": "float32 matmul precision"}
ELEMENTWISE = re.compile(r"_ZN2at6native\d+(vectorized_|unrolled_)?elementwise_kernel")
# Code that mentions none of these cannot have read or set a switch, made a tensor on the default device, or
# called a custom operator.
SWITCH_NAMES = frozenset({"torch", "backends", "run_backward", "_op"})


def _reader(getter: str) -> Callable[[], object]:
    read: Callable[[], object] = getattr(_C, getter)
    convert = CONVERSIONS.get(getter)
    return read if convert is None else wraps(read)(lambda: convert(read()))


def _switches(names_by_getter: dict[str, str]) -> Iterator[Setting]:
    for getter, name in names_by_getter.items():
        if hasattr(_C, getter):
            yield Setting(name, _reader(getter), chooses_kernels=True)


def _kernel_choices() -> Iterator[Setting]:
    yield from _switches(SWITCHES)
    choice = partial(Setting, chooses_kernels=True)
    if hasattr(_C, "_get_fp32_precision_getter"):  # from 2.9
        for operation, name in PRECISIONS.items():
            yield choice(name, partial(_C._get_fp32_precision_getter, "cuda", operation))
    else:
        yield choice(PRECISIONS["conv"], _C._get_cudnn_allow_tf32)
        yield choice(PRECISIONS["matmul"], torch.get_float32_matmul_precision)
    hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)
    yield choice("saved-tensor hooks", hooks, is_left_to_tape=True)
    yield choice("the number of kernels registered with torch.library", torch.library._impls.__len__)


KERNEL_CHOICES = tuple(_kernel_choices())


def current() -> Iterator[Setting]:
    """Yield the settings to guard for a call that starts now."""
    yield from ALWAYS
    yield from KERNEL_CHOICES
    if torch.cuda.is_initialized():
        yield from _switches(DEVICE_SWITCHES)
    if _C._is_any_autocast_enabled():
        for device in ("cuda", "cpu"):
            yield Setting(f"autocast on {device}", partial(torch.is_autocast_enabled, device), is_mode=True)
            yield Setting(
                f"autocast's dtype on {device}", partial(torch.get_autocast_dtype, device), is_mode=True
            )
    for level in range(_C._len_torch_function_stack()):
        yield Setting("the function mode", partial(_C._get_function_stack_at, level))


def present_modes() -> Callable[[], AbstractContextManager[object]]:
    """Return a factory of context managers that restore the present inference, grad and autocast modes."""
    is_inference, is_recording = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    casts = [
        (each, torch.get_autocast_dtype(each), torch.is_autocast_enabled(each)) for each in ("cuda", "cpu")
    ]

    def enter() -> ExitStack:
        with ExitStack() as stack:
            if is_inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(is_recording))
            for device, dtype, is_on in casts:
                if is_on or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, is_on))
            return stack.pop_all()

    return enter


def is_independent_of_settings(kernel_names: Collection[str], code_names: Collection[str]) -> bool:
    """Return whether the graph is the same under any switches, so that its guards need not read them."""
    return SWITCH_NAMES.isdisjoint(code_names) and all(map(ELEMENTWISE.match, kernel_names))


def refusal() -> Uncacheable | None:
    for is_on, what in (
        (_C._len_torch_dispatch_stack(), "a dispatch mode"),
        (_C._is_tracing(), "torch.jit.trace"),
        (_C._are_functorch_transforms_active(), "a torch.func transform"),
        (forward_ad._current_level >= 0, "forward AD"),
    ):
        if is_on:
            return Uncacheable(
                f"it runs under {what}, which has to see each operator", "Cache the code around that"
            )
    if not has_native_allocator():
        return Uncacheable(
            f"PyTorch's {torch.cuda.get_allocator_backend()} allocator ends the process when a capture fails",
            "Use the native allocator, with expandable_segments:True if memory fragments",
        )
    return None


def has_native_allocator() -> bool:
    return bool(torch.cuda.get_allocator_backend() == "native")
