"""For each adapter, the releases that it serves, and the private or recent names that it relies on.

A name is ``module:attribute.attribute``, with the parameters that we pass by keyword in brackets. Those whose
module has been imported are checked when the adapter loads, and .ci/versions checks all against each release.
"""

from __future__ import annotations

from typing import NamedTuple


class Needs(NamedTuple):
    """`oldest` and `newest` are the leading numbers of a version, and both count as supported."""

    title: str
    adapter: str | None
    packages: tuple[str, ...]  # the first has the `__version__`
    distributions: tuple[str, ...]
    oldest: tuple[int, ...] = ()
    newest: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    cuda_names: tuple[str, ...] = ()  # which a build without CUDA lacks


def _in(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names.split())


PYTORCH = Needs(
    "PyTorch",
    "pytorch",
    ("torch", "triton", "functorch"),
    ("torch",),
    (2, 8),
    (2, 16),
    (
        *_in(
            "torch._C",
            """
            DisableTorchFunction ScriptMethod.owner ScriptModule ScriptObject _are_functorch_transforms_active
            _autograd._get_current_graph_task_keep_graph _autograd._top_saved_tensors_default_hooks
            _construct_storage_from_data_pointer _dynamo.eval_frame.set_eval_frame
            _dynamo.eval_frame._debug_get_cache_entry_list _dynamo.guards.DictGuardManager
            _dynamo.guards.GuardManager.get_source _dynamo.guards.RootGuardManager.get_epilogue_lambda_guards
            _functions.DelayedError _get_dispatch_stack_at _get_function_stack_at _has_storage
            _increment_version _is_any_autocast_enabled _is_multithreading_enabled _is_tracing
            _jit_debug_module_iterators _len_torch_dispatch_stack _len_torch_function_stack _nn._parse_to
            _pop_torch_dispatch_stack _push_on_torch_dispatch_stack _set_conj _set_multithreading_enabled
            _set_neg _storage_Use_Count TensorBase._backward_hooks TensorBase._base
            TensorBase._post_accumulate_grad_hooks TensorBase._version
            """,
        ),
        *_in(
            "torch",
            """
            Tensor._make_subclass _foreach_copy_ autograd.Variable._execution_engine autograd._get_sequence_nr
            autograd._is_checkpoint_valid autograd.forward_ad._current_level nn.Module._call_impl
            nn.Module._compiled_call_impl ops.aten._cudnn_rnn ops.aten.add.Tensor._op
            ops.aten.add.Tensor._schema library._impls library.CustomOpDef
            cuda.CUDAGraph.__new__(keep_graph) cuda.CUDAGraph.capture_begin(pool,capture_error_mode)
            cuda.memory._record_memory_history(context,stacks) cuda.memory._snapshot
            """,
        ),
        "torch.utils._python_dispatch:TorchDispatchMode",
        *_in("torch.utils._pytree", "SUPPORTED_NODES tree_leaves"),
        *_in(
            "torch._dynamo",
            """
            callback_handler.register_start_callback callback_handler.start_callbacks eval_frame._stance
            utils.orig_code_map.get
            """,
        ),
    ),
    _in(
        "torch",
        """
        _C._cuda_attach_out_of_memory_observer _C._cuda_beginAllocateCurrentThreadToPool
        _C._cuda_clearCublasWorkspaces _C._cuda_endAllocateToPool _C._cuda_getCurrentRawStream
        _C._cuda_isHistoryEnabled _C._cuda_memoryStats _C._cuda_releasePool _C._cuda_synchronize
        _C._accelerator_synchronizeDevice _C._current_graph_task_id _C._host_emptyCache
        _cufft_clear_plan_cache _cufft_get_plan_cache_max_size
        _cufft_get_plan_cache_size _cufft_set_plan_cache_max_size cuda.CUDAGraph.raw_cuda_graph
        """,
    ),
)
CUPY = Needs(
    "CuPy",
    "cupy",
    ("cupy", "cupyx", "cupy_backends"),
    ("cupy", "cupy-cuda12x", "cupy-cuda13x"),
    (13,),
    (14,),
    (
        *_in(
            "cupy",
            """
            _core.matmul _core.raw._get_raw_module matmul._ops_register._default_func ndarray._c_contiguous
            random._generator.RandomState cuda.compiler._compile_module_with_cache cuda.Stream.is_capturing
            cuda.device.get_cublas_handle ndarray._init ndarray._shape
            """,
        ),
        *_in("cupy_backends.cuda.libs.cusparse", "spMM spMM_bufferSize spMV spMV_bufferSize"),
    ),
)
NUMBA = Needs(
    "numba-cuda",
    "numba",
    ("numba_cuda", "numba", "llvmlite"),
    ("numba-cuda",),
    (0, 30, 2),
    (0, 30),
    _in(
        "numba.cuda",
        """
        dispatcher.launch cudadrv.driver.device_to_device(stream) cudadrv.driver.host_to_device(stream)
        cudadrv.driver.Event cudadrv.driver.Context.memalloc cudadrv.driver.MemoryPointer.device_pointer_value
        cudadrv.driver.MemoryPointer.view defer_cleanup from_cuda_array_interface(sync)
        """,
    ),
)
CUDA_CORE = Needs(
    "cuda.core",
    "core",
    ("cuda.core",),
    ("cuda-core",),
    (1, 2),
    (1,),
    _in(
        "cuda.core",
        "Buffer.from_handle(mr,owner,stream) Stream.from_handle Stream.is_closed graph.GraphBuilder",
    ),
)
# By the module that a user imports.
NEEDS = {
    "torch": PYTORCH,
    "cupy": CUPY,
    "numba.cuda": NUMBA,
    "numba_cuda_mlir": Needs("numba-cuda-mlir", None, ("numba_cuda_mlir",), ("numba-cuda-mlir",)),
    "cuda.core": CUDA_CORE,
    "numpy": Needs("NumPy", "numpy", ("numpy",), ("numpy",)),
}
