"""The ambient state that PyTorch's operators read."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch.autograd import forward_ad

from cuda_graphkit.interop._thread_memory import ThreadMemory
from cuda_graphkit.interop.base import Setting, Uncacheable

_C = torch._C

MODES = (
    Setting("inference mode", torch.is_inference_mode_enabled),
    Setting("autocast", _C._is_any_autocast_enabled),
    Setting("the number of dispatch modes", _C._len_torch_dispatch_stack),
    Setting("tracing", _C._is_tracing),
    Setting("a torch.func transform", _C._are_functorch_transforms_active),
)


def _summarised(modes: tuple[Setting, ...]) -> tuple[Setting, ...]:
    """Each mode works by including or excluding dispatch keys, so those two words stand for all of them."""
    try:
        keys = ThreadMemory(b"libc10.so", b"_ZN3c104impl26raw_local_dispatch_key_setE", 16)
    except LookupError:
        return modes
    implied = (each._replace(is_implied=True) for each in modes)
    return *implied, Setting("PyTorch's set of dispatch keys", keys.read)


ALWAYS = (
    *_summarised(MODES),
    Setting("grad mode", torch.is_grad_enabled),
    Setting("the number of function modes", _C._len_torch_function_stack),
    Setting(
        "the forward AD level",
        partial(getattr, forward_ad, "_current_level"),
        is_implied=True,
        variable=(vars(forward_ad), "_current_level"),
    ),
    Setting("the default dtype", torch.get_default_dtype),
)
# Releases differ in which of these they have.
SWITCHES = {
    "deterministic algorithms": "_get_deterministic_algorithms",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction": "_get_cublas_allow_fp16_reduced_precision_reduction",  # noqa: E501
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction": "_get_cublas_allow_bf16_reduced_precision_reduction",  # noqa: E501
    "torch.backends.cuda.matmul.allow_fp16_accumulation": "_get_cublas_allow_fp16_accumulation",
    "the preferred BLAS library": "_get_blas_preferred_backend",
    "the preferred linear algebra library": "_get_linalg_preferred_backend",
    "TunableOp": "_cuda_tunableop_is_enabled",
    "torch.backends.cudnn.enabled": "_get_cudnn_enabled",
    "torch.backends.cudnn.benchmark": "_get_cudnn_benchmark",
    "torch.backends.cudnn.deterministic": "_get_cudnn_deterministic",
    "flash attention": "_get_flash_sdp_enabled",
    "FlashAttention 3": "_get_fa3_sdp_enabled",
    "memory-efficient attention": "_get_mem_efficient_sdp_enabled",
    "cuDNN attention": "_get_cudnn_sdp_enabled",
    "math attention": "_get_math_sdp_enabled",
    "reduced precision in math attention": "_get_math_sdp_allow_fp16_bf16_reduction",
    "the order of attention back ends": "_get_sdp_priority_order",
    "the default tensor type's device": "_get_default_device",
    "anomaly detection": "is_anomaly_enabled",
}
PRECISIONS = {"matmul": "float32 matmul precision", "conv": "cuDNN's TF32", "rnn": "cuDNN's TF32 for RNNs"}
KERNEL_CHOICES = (
    *(Setting(name, getattr(_C, getter), True) for name, getter in SWITCHES.items() if hasattr(_C, getter)),
    *(
        Setting(name, partial(_C._get_fp32_precision_getter, "cuda", op), True)
        for op, name in PRECISIONS.items()
    ),
    Setting("saved-tensor hooks", partial(_C._autograd._top_saved_tensors_default_hooks, False), True),
)
ELEMENTWISE = re.compile(r"_ZN2at6native\d+(vectorized_|unrolled_)?elementwise_kernel")
# Code that mentions none of these cannot have read or set a switch, or made a tensor on the default device.
SWITCH_NAMES = frozenset({"torch", "backends", "run_backward"})


def current() -> Iterator[Setting]:
    yield from ALWAYS
    yield from KERNEL_CHOICES
    if _C._is_any_autocast_enabled():
        for device in ("cuda", "cpu"):
            yield Setting(f"autocast on {device}", partial(torch.is_autocast_enabled, device))
            yield Setting(f"autocast's dtype on {device}", partial(torch.get_autocast_dtype, device))
    for level in range(_C._len_torch_function_stack()):
        yield Setting("the function mode", partial(_C._get_function_stack_at, level))


def has_no_choice(kernel_names: Collection[str], code_names: Collection[str]) -> bool:
    return SWITCH_NAMES.isdisjoint(code_names) and all(map(ELEMENTWISE.match, kernel_names))


def objection() -> Uncacheable | None:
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
