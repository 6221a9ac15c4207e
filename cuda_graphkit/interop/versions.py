"""The releases of each library that its adapter supports, and the private or recent names that it relies on.

A name is written ``module:attribute.attribute``, with the parameters that we pass by keyword in brackets.
`load` checks the version, and the names in modules that have been imported. If either check fails, calls that
use the library run eagerly. .ci/versions checks all names against each supported release.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.library import Library

NAME = re.compile(r"([\w.]+):([\w.]+)(?:\((.*)\))?")
# Wrapping and labelling graphs use only public names, so they work on an unsupported release too.
METHODS_OUTSIDE_THE_CACHE = (
    *("graph_handles", "capture_token", "stream_reader", "current_stream", "passed_stream_types"),
    *("label_modules", "wrap_model", "forward_of"),
)


class Requirements(NamedTuple):
    """What one adapter requires. `oldest` and `newest` are the leading numbers of supported versions."""

    title: str
    adapter: str | None
    packages: tuple[str, ...]  # the first has the `__version__`
    distributions: tuple[str, ...]
    oldest: tuple[int, ...] = ()
    newest: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    cuda_names: tuple[str, ...] = ()  # required only of a build with CUDA


def _in(module: str, names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{name}" for name in names.split())


PYTORCH = Requirements(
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
            _jit_debug_module_iterators _len_torch_dispatch_stack _len_torch_function_stack
            _pop_torch_dispatch_stack _push_on_torch_dispatch_stack _set_conj _set_multithreading_enabled
            _set_neg _storage_Use_Count TensorBase._backward_hooks TensorBase._base
            TensorBase._post_accumulate_grad_hooks TensorBase._version _will_engine_execute_node
            DisableTorchFunctionSubclass DispatchKeySet _ExcludeDispatchKeyGuard _SetExcludeDispatchKeyGuard
            _disabled_torch_function_impl _dispatch_key_parse _dispatch_tls_set_dispatch_key_included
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
            cuda.graphs._cuda_isCurrentStreamCapturing library.fallthrough_kernel nonzero_static
            """,
        ),
        "torch.utils._python_dispatch:TorchDispatchMode",
        *_in("torch.utils._pytree", "SUPPORTED_NODES tree_leaves tree_map_only"),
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
        _C._accelerator_synchronizeDevice _C._current_graph_task_id _C._cuda_hostMemoryStats
        _C._host_emptyCache _cufft_clear_plan_cache _cufft_get_plan_cache_max_size
        _cufft_get_plan_cache_size _cufft_set_plan_cache_max_size cuda.CUDAGraph.raw_cuda_graph
        """,
    ),
)
CUPY = Requirements(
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
            _core.raw._get_raw_module ndarray._c_contiguous ndarray._init ndarray._shape
            random._generator.RandomState cuda.compiler._compile_module_with_cache cuda.Stream.is_capturing
            """,
        ),
        *_in("cupy_backends.cuda.libs.cusparse", "spMM spMM_bufferSize spMV spMV_bufferSize"),
    ),
)
NUMBA = Requirements(
    "numba-cuda",
    "numba",
    ("numba_cuda", "numba", "llvmlite"),
    ("numba-cuda",),
    (0, 30, 2),
    (0, 30),
    _in(
        "numba.cuda",
        """
        dispatcher.launch cudadrv.driver.driver
        cudadrv.driver.Event cudadrv.driver.Context.memalloc cudadrv.driver.MemoryPointer.device_pointer_value
        cudadrv.driver.MemoryPointer.view defer_cleanup from_cuda_array_interface(sync)
        """,
    ),
)
CUDA_CORE = Requirements(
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
TRANSFORMERS = Requirements(
    "transformers", "transformers", ("transformers",), ("transformers",), (5, 17), (5, 27)
)
# Its models take their key-value cache under one of these names, and each such cache has this method.
CACHE_KEYWORDS, CACHE_METHOD = frozenset({"past_key_values", "cache"}), "get_mask_sizes"
# The keys are the modules that users import.
REQUIREMENTS = {
    "torch": PYTORCH,
    "cupy": CUPY,
    "numba.cuda": NUMBA,
    "numba_cuda_mlir": Requirements("numba-cuda-mlir", None, ("numba_cuda_mlir",), ("numba-cuda-mlir",)),
    "cuda.core": CUDA_CORE,
    "numpy": Requirements("NumPy", "numpy", ("numpy",), ("numpy",)),
}


class Unsupported(Library):
    """Replaces the adapter of an unsupported release, so that calls which use the library run eagerly."""

    def __init__(self, required: Requirements, problem: str, adapter: Library | None) -> None:
        self.name, self.packages = required.title, required.packages
        self.reason = Uncacheable(problem, remedy_for(required))
        for name in METHODS_OUTSIDE_THE_CACHE if adapter else ():
            setattr(self, name, getattr(adapter, name))

    def refusal_for_context(self) -> Uncacheable | None:
        return self.reason


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def range_of(required: Requirements) -> str:
    return " to ".join(".".join(map(str, each)) for each in (required.oldest, required.newest)) + ".x"


def remedy_for(required: Requirements) -> str:
    if not required.oldest:
        return "Use numba-cuda for cached functions"
    return f"Install {required.title} {range_of(required)}"


def problem_with_version(required: Requirements, version: str) -> str | None:
    numbers = numbers_of(version)
    is_within = numbers >= required.oldest and numbers[: len(required.newest)] <= required.newest
    return None if required.adapter and is_within else f"{required.title} {version} is not supported"


def _takes(function: object, keywords: list[str]) -> bool:
    try:
        known = list(inspect.signature(function).parameters)  # type: ignore[arg-type]
    except ValueError:  # a compiled function has its signature in its docstring
        known = re.findall(r"\w+", str(function.__doc__))
    return set(keywords) <= set(known)


def missing_names(required: Requirements, imports: bool = False) -> Iterator[str]:
    """Yield the required names that are missing. Unless `imports` is set, no module is imported for it."""
    has_cuda = getattr(getattr(sys.modules.get(required.packages[0]), "version", None), "cuda", None)
    for name in (*required.names, *(required.cuda_names if has_cuda else ())):
        parts = NAME.fullmatch(name)
        assert parts is not None
        if imports or parts[1] in sys.modules:
            try:
                found = functools.reduce(getattr, parts[2].split("."), importlib.import_module(parts[1]))
            except (AttributeError, ImportError):
                yield name
            else:
                if parts[3] and not _takes(found, parts[3].split(",")):
                    yield name


def transformers_adapter() -> Any:
    """Return the module that adapts transformers' decoding, if a supported release has been imported."""
    return None if sys.modules.get("transformers") is None else _load_transformers_adapter()


def is_batch_lookup(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Return whether `code` subscripts a tokenizer's batch. For a string, it reads only `self.data`."""
    is_likely = code.co_name == "__getitem__" and str(namespace.get("__name__")).startswith("transformers.")
    return is_likely and code is getattr(transformers_adapter(), "BATCH_LOOKUP", None)


@functools.cache
def _load_transformers_adapter() -> Any:
    problem = problem_with_version(TRANSFORMERS, sys.modules["transformers"].__version__)
    return None if problem else importlib.import_module(f"{__package__}.{TRANSFORMERS.adapter}")


def load(required: Requirements) -> Library:
    """Return the adapter for a library that has been imported, or an Unsupported that says what is wrong."""
    version = str(getattr(sys.modules.get(required.packages[0]), "__version__", "of an unknown version"))
    adapter: Library | None = None
    problem = problem_with_version(required, version)
    try:
        if not problem and (missing := next(missing_names(required), None)):
            problem = f"{required.title} {version} lacks `{missing.replace(':', '.')}`"
        if required.adapter:
            adapter = importlib.import_module(f"{__package__}.{required.adapter}").Adapter()
    except Exception as error:
        problem = problem or f"the adapter for {required.title} {version} did not load ({error!r})"
    return adapter if adapter and not problem else Unsupported(required, str(problem), adapter)
