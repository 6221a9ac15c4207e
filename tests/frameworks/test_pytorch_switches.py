"""Every switch of the installed PyTorch is either guarded or known not to matter."""

import re

import pytest

import cuda_graphkit as gk

torch = pytest.importorskip("torch")

from cuda_graphkit.interop.pytorch import settings  # noqa: E402

SETTER = re.compile(r"(^|_)set[_A-Z]|_enable$")
# Setters whose getter is not named like them.
GETTERS = {
    "_cuda_tunableop_enable": "_cuda_tunableop_is_enabled",
    "_set_default_dtype": "get_default_dtype",
    "_set_default_tensor_type": "_get_default_device",
    "_set_dispatch_mode": "_len_torch_dispatch_stack",
    "_set_grad_enabled": "is_grad_enabled",
    "_set_tracing_state": "_is_tracing",
    "set_anomaly_enabled": "is_anomaly_enabled",
    **{
        f"_set_sdp_use_{each}": f"_get_{each}_sdp_enabled"
        for each in ("cudnn", "fa3", "fa4", "flash", "math", "mem_efficient")
    },
}
NOT_READ_DIRECTLY = {
    "is guarded through the precision of each operation": r"""
        _set_(cublas|cudnn)_allow_tf32 _set_float32_matmul_precision _set_fp32_precision_setter""",
    "is guarded while autocast is on": r"set_autocast_(cpu_|gpu_)?(dtype|enabled)",
    "is guarded as the call's context and stream": r"""
        _cuda_set(Device|Stream) _accelerator_set(DeviceIndex|Stream) _accelerator_hooks_set_\w+""",
    "concerns another kind of device": r"""
        _(mps|mtia|xpu)_\w+ set_autocast_(ipu|xla)_\w+ _set_(mkldnn|onednn|miopen|rocm|nnpack|cpu)_\w+
        _set_qengine _set_default_mobile_cpu_allocator _set_sdp_use_overrideable set_flush_denormal
        set_num_interop_threads""",
    "steers a search, whose result eager also keeps for later calls": r"""
        _cuda_set_cudnn_benchmark_limit _cudnn_set_conv_benchmark_empty_cache _cuda_record_untuned_enable
        _cuda_tunableop_(set_\w+|tuning_enable|wildcard_fallback_enable) _jit_\w+ _debug_set_\w+""",
    "changes where memory comes from, and not what is computed": r"""
        _cuda_cudaCachingAllocator_\w+ _accelerator_setAllocatorSettings _cuda_setMemory(Fraction|Metadata)
        _cuda_setCheckpointPoolState _set_cached_tensors_enabled set_autocast_cache_enabled""",
    "changes only messages and checks": r"""
        _set_backcompat_\w+ _set_warn\w+ _cuda_set_sync_debug_mode _logging_set_logger _set_thread_name
        _set_print_stack_traces_on_fatal_signal _dispatch_set_report_error_callback set_vital
        _set_should_use_format_with_string_table _set_autograd_fallback_mode""",
    "concerns tensors that are never captured": r"""
        _set_check_sparse_tensor_invariants _set_dtensor_\w+ _set_fake_\w+ _set_real_tensor""",
    "sets a property of one tensor": r"""
        _set_(conj|neg|tensor_metadata|throw_on_mutable_data_ptr) _set_storage_\w+_error_msg""",
    "is undocumented, or PyTorch's own": r"""
        _dispatch_tls_set_\w+ _set_meta_in_tls_dispatch_include _set_only_lift_cpu_tensors _tracer_set_\w+
        _set_value_trace _set_generator_metaclass _set_worker_\w+ _set_torch_function_state
        _set_skip_next_torch_function _set_graph_exec_group _set_native_aot_unconditional_masked
        _set_grad_layout_enforcement_enabled""",
    "changes how autograd runs the same kernels": r"""
        _set_(fwd_grad|multithreading|view_replay)_enabled _set_override_stale_capture_stream""",
}


def test_every_setter_is_classified():
    torch.cuda.init()
    guarded = {getattr(each.read, "__name__", None) for each in settings.current()}
    exempt = re.compile("|".join(" ".join(NOT_READ_DIRECTLY.values()).split()))
    setters = [name for name in dir(torch._C) if SETTER.search(name) and not exempt.fullmatch(name)]
    unknown = [name for name in setters if GETTERS.get(name, name.replace("set", "get", 1)) not in guarded]
    assert len(setters) > 20
    assert not unknown, "guard each in interop/pytorch/settings.py, or say here why it cannot matter"


@pytest.mark.parametrize(
    ("setter", "value"),
    [
        ("_set_sm_carveout_experimental", 8),
        ("_cuda_setCublasWorkspaceSize", 1 << 22),
        ("_cuda_setCublasLtWorkspaceSize", 1 << 19),
        ("_set_sdp_use_fa4", True),
        ("_set_cudnn_depthwise_kernel", "native"),
        ("_set_deterministic_fill_uninitialized_memory", False),
        ("_set_cudnn_benchmark", True),
        ("_set_sdp_priority_order", [0, 1, 2, 3, 4]),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting the SM carveout")
def test_a_graph_is_not_replayed_under_another_value(setter, value):
    if not hasattr(torch._C, setter):
        pytest.skip("this release lacks the switch")
    x, total = torch.ones(16, 16, device="cuda"), gk.graphed(lambda x: x.sum(0))
    for _ in range(3):
        total(x)
    before = getattr(torch._C, GETTERS.get(setter, setter.replace("set", "get", 1)))()
    getattr(torch._C, setter)(value)
    try:
        total(x)
    finally:
        getattr(torch._C, setter)(before)
    assert total.stats.checked_replays == 1
    total(x)
    assert total.stats.checked_replays == 2
