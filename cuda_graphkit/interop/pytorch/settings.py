"""The ambient state that PyTorch's operators read."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import SUPPORTED_NODES

from cuda_graphkit.interop._exports import NativeGetters, ThreadMemory
from cuda_graphkit.interop.base import Setting, Uncacheable

_C = torch._C

MODES = (
    Setting("inference mode", torch.is_inference_mode_enabled, is_mode=True),
    Setting("autocast", _C._is_any_autocast_enabled, is_mode=True),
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
    return *implied, Setting("PyTorch's set of dispatch keys", keys.read, is_mode=True)


ALWAYS = (
    *_summarised(MODES),
    Setting("grad mode", torch.is_grad_enabled, is_mode=True),
    Setting("the number of function modes", _C._len_torch_function_stack),
    Setting(
        "the forward AD level",
        partial(getattr, forward_ad, "_current_level"),
        is_implied=True,
        variable=(vars(forward_ad), "_current_level"),
    ),
    Setting("the default dtype", torch.get_default_dtype),
    Setting(
        "the number of CPU threads", torch.get_num_threads, named_by=("get_num_threads", "set_num_threads")
    ),
    Setting("the number of pytree types", SUPPORTED_NODES.__len__, named_by=("SUPPORTED_NODES",)),
)
# Each with its Python getter, and the method of at::Context behind that. Releases differ in which they have.
MATMUL = "torch.backends.cuda.matmul"
SWITCHES = (
    ("deterministic algorithms", "_get_deterministic_algorithms", "deterministicAlgorithms"),
    (
        f"{MATMUL}.allow_fp16_reduced_precision_reduction",
        "_get_cublas_allow_fp16_reduced_precision_reduction",
        "allowFP16ReductionCuBLAS",
    ),
    (
        f"{MATMUL}.allow_bf16_reduced_precision_reduction",
        "_get_cublas_allow_bf16_reduced_precision_reduction",
        "allowBF16ReductionCuBLAS",
    ),
    (
        f"{MATMUL}.allow_fp16_accumulation",
        "_get_cublas_allow_fp16_accumulation",
        "allowFP16AccumulationCuBLAS",
    ),
    ("the preferred BLAS library", "_get_blas_preferred_backend", "blasPreferredBackend"),
    ("the preferred linear algebra library", "_get_linalg_preferred_backend", "linalgPreferredBackend"),
    ("TunableOp", "_cuda_tunableop_is_enabled", None),
    ("torch.backends.cudnn.enabled", "_get_cudnn_enabled", "userEnabledCuDNN"),
    ("torch.backends.cudnn.benchmark", "_get_cudnn_benchmark", "benchmarkCuDNN"),
    ("torch.backends.cudnn.deterministic", "_get_cudnn_deterministic", "deterministicCuDNN"),
    ("flash attention", "_get_flash_sdp_enabled", "userEnabledFlashSDP"),
    ("FlashAttention 3", "_get_fa3_sdp_enabled", "userEnabledFA3SDP"),
    ("memory-efficient attention", "_get_mem_efficient_sdp_enabled", "userEnabledMemEfficientSDP"),
    ("cuDNN attention", "_get_cudnn_sdp_enabled", "userEnabledCuDNNSDP"),
    ("math attention", "_get_math_sdp_enabled", "userEnabledMathSDP"),
    (
        "reduced precision in math attention",
        "_get_math_sdp_allow_fp16_bf16_reduction",
        "allowFP16BF16ReductionMathSDP",
    ),
    ("the order of attention back ends", "_get_sdp_priority_order", None),
    ("the default tensor type's device", "_get_default_device", None),
    ("anomaly detection", "is_anomaly_enabled", None),
)
# In the order of at::Float32Op, after its ALL.
PRECISIONS = {"conv": "cuDNN's TF32", "rnn": "cuDNN's TF32 for RNNs", "matmul": "float32 matmul precision"}
PRECISION_METHOD = b"_ZNK2at7Context16float32PrecisionENS_14Float32BackendENS_9Float32OpE"
CUDA_BACKEND = 1


def _kernel_choices() -> Iterator[Setting]:
    """Those whose method is found are read together, and their own getters only explain a miss."""
    native = None
    with suppress(LookupError):
        native = NativeGetters(b"libtorch_cpu.so", b"_ZN2at13globalContextEv")

    def is_found(symbol: bytes, *arguments: int) -> bool:
        with suppress(LookupError):
            if native is not None:
                native.add(symbol, *arguments)
                return True
        return False

    for name, getter, method in SWITCHES:
        if hasattr(_C, getter):
            symbols = (
                (f"_ZN{const}2at7Context{len(method)}{method}Ev" for const in ("K", "")) if method else ()
            )
            yield Setting(name, getattr(_C, getter), True, any(is_found(each.encode()) for each in symbols))
    if hasattr(_C, "_get_fp32_precision_getter"):  # from 2.9
        for number, (operation, name) in enumerate(PRECISIONS.items(), 1):
            read = partial(_C._get_fp32_precision_getter, "cuda", operation)
            yield Setting(name, read, True, is_found(PRECISION_METHOD, CUDA_BACKEND, number))
    else:
        yield Setting(PRECISIONS["conv"], _C._get_cudnn_allow_tf32, True)
        yield Setting(PRECISIONS["matmul"], torch.get_float32_matmul_precision, True)
    hooks = partial(_C._autograd._top_saved_tensors_default_hooks, False)
    yield Setting("saved-tensor hooks", hooks, True, is_left_to_tape=True)
    yield Setting("the number of kernels registered with torch.library", torch.library._impls.__len__, True)
    if native is not None:
        yield Setting("one of PyTorch's switches", native.read, True)


KERNEL_CHOICES = tuple(_kernel_choices())
ELEMENTWISE = re.compile(r"_ZN2at6native\d+(vectorized_|unrolled_)?elementwise_kernel")
# Code that mentions none of these cannot have read or set a switch, made a tensor on the default device, or
# called an operator of a user's.
SWITCH_NAMES = frozenset({"torch", "backends", "run_backward", "_op"})


def current() -> Iterator[Setting]:
    yield from ALWAYS
    yield from KERNEL_CHOICES
    if _C._is_any_autocast_enabled():
        for device in ("cuda", "cpu"):
            yield Setting(f"autocast on {device}", partial(torch.is_autocast_enabled, device), is_mode=True)
            yield Setting(
                f"autocast's dtype on {device}", partial(torch.get_autocast_dtype, device), is_mode=True
            )
    for level in range(_C._len_torch_function_stack()):
        yield Setting("the function mode", partial(_C._get_function_stack_at, level))


def present_modes() -> Callable[[], AbstractContextManager[object]]:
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
