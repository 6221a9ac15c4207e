"""The two ways in which PyTorch can take part in a capture, and the choice between them.

PyTorch's allocator must know of a capture, so that the graph's temporaries stay reserved. Its generators must
know too if the call draws random numbers, and only a torch.cuda.CUDAGraph can arrange that. Before 2.12,
though, a CUDAGraph puts the default generator in capture mode for the whole process, and every other thread's
draw raises until the capture ends. So beside other threads those releases get a capture without generators.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import CaptureRequest, Purpose, Uncacheable
from cuda_graphkit.interop.pytorch import release, workspaces
from cuda_graphkit.interop.pytorch.threads import could_others_use_torch, other_threads

PoolId = tuple[int, int]

DREW_WITHOUT_GENERATOR = "generator not in capture mode"
WOULD_FAIL_OTHER_THREADS = (
    "it uses a random generator, and this PyTorch would fail other threads' draws during its capture",
    "Upgrade to PyTorch 2.12, or pass guard=True if no other thread uses the GPU meanwhile",
)


class PoolCapture:
    """Only the allocator takes part. PyTorch raises if the call draws random numbers."""

    def __init__(self, pool: PoolId) -> None:
        self._device_and_pool = torch.cuda.current_device(), pool
        self._pool_references, self._is_open = 0, False

    def begin(self) -> bool:
        """Begin a segment. Return False, because the driver's capture is left to the caller."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._device_and_pool)
        self._pool_references += 1
        self._is_open = True
        return False

    def end(self) -> None:
        if self._is_open:
            self._is_open = False
            torch._C._cuda_endAllocateToPool(*self._device_and_pool)

    def explain_failure(self, kind: object, error: BaseException | None, trace: object) -> None:
        """An `__exit__` that replaces PyTorch's error about the generator with the cause and its remedies."""
        if error is not None and DREW_WITHOUT_GENERATOR in str(error.__cause__):
            raise Uncacheable(*WOULD_FAIL_OTHER_THREADS) from error

    def generator_updates(self, may_use_hidden_generator: bool) -> dict[int, Callable[[], object]]:
        return {}

    def update_generators(self) -> None:
        """No generator takes part."""

    def release(self) -> None:
        while self._pool_references:
            self._pool_references -= 1
            torch._C._cuda_releasePool(*self._device_and_pool)


class GeneratorCapture:
    """The allocator and the generators take part, through one empty CUDAGraph for each segment.

    PyTorch begins the driver's capture. The caller ends that and keeps the graph, and PyTorch is given an
    empty capture to end, which leaves it in order even after a failure. Replaying the empty CUDAGraph copies
    each generator's seed and offset to where the real graph's kernels read them, and advances the offset.
    """

    def __init__(self, stream: int, pool: PoolId, generators: list[Any]) -> None:
        self._stream, self._pool, self._generators = stream, pool, generators
        self._graphs: list[Any] = []
        self._open_stream: Any = None

    def begin(self) -> bool:
        """Begin a segment. Return True, because PyTorch has begun the driver's capture."""
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        # The generator's device state is made here, and later captures outside inference mode write to it.
        with torch.inference_mode(False):
            for generator in () if release.GENERATORS_REGISTER_THEMSELVES else self._generators[1:]:
                graph.register_generator_state(generator)
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._graphs.append(graph)
        # Before 2.11, the end needs this very stream: an ExternalStream with the same handle is refused.
        self._open_stream = torch.cuda.current_stream()
        if release.GENERATORS_REGISTER_THEMSELVES:
            try:
                # The first use allocates on the default stream, which is forbidden once the function runs.
                for generator in self._generators:
                    generator.get_state()
            except BaseException:
                self._open_stream = None
                graph.capture_end()
                raise
        return True

    def end(self) -> None:
        stream, self._open_stream = self._open_stream, None
        if stream is not None:
            calls.begin_capture(self._stream)
            with warnings.catch_warnings(), torch.cuda.stream(stream):
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                self._graphs[-1].capture_end()

    def explain_failure(self, kind: object, error: BaseException | None, trace: object) -> None:
        """PyTorch's own errors need no translation."""

    def generator_updates(self, may_use_hidden_generator: bool) -> dict[int, Callable[[], object]]:
        """Return the function to call before each launch, for each segment that draws random numbers."""
        # `_draws` rewinds the generators, which would repeat what another thread has drawn meanwhile.
        assumes_draws = may_use_hidden_generator or could_others_use_torch()
        updates = {
            at: each.replay for at, each in enumerate(self._graphs) if assumes_draws or self._draws(each)
        }
        self._generators = []
        return updates

    def _draws(self, graph: Any) -> bool:
        offsets = {each: each.get_offset() for each in self._generators}
        graph.replay()
        moved = {each: offset for each, offset in reversed(offsets.items()) if each.get_offset() != offset}
        for generator, offset in moved.items():
            generator.set_offset(offset)
        return bool(moved)

    def update_generators(self) -> None:
        """Prepare the generators for a launch of the latest segment."""
        self._graphs[-1].replay()

    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def release(self) -> None:
        if self._graphs:
            while self._graphs:  # even after a reset, a CUDAGraph holds the generator's memory
                self._graphs.pop().reset()
            workspaces.note_reset(self._stream)


def choose(request: CaptureRequest, pool: PoolId) -> PoolCapture | GeneratorCapture:
    """Return the kind of capture that fails no other thread. Raise Uncacheable if neither would do."""
    must_succeed = request.purpose is Purpose.RESUME
    if (
        torch.backends.cudnn.benchmark
        and not (request.is_exclusive or must_succeed)
        and could_others_use_torch()
    ):
        # The search synchronises the device from compiled code, where no wrapper can make it wait.
        raise Uncacheable(
            "another thread's search for a convolution's algorithm would fail during its capture",
            "Turn torch.backends.cudnn.benchmark off, or pass guard=True if no other thread uses the GPU",
        )
    device = torch.cuda.current_device()
    own_generators = [
        each
        for each in request.generators
        if isinstance(each, torch.Generator)
        and each.device.type == "cuda"
        and each.device.index in (None, device)
    ]
    if not (release.GENERATOR_STATE_IS_PER_CAPTURE or request.is_exclusive) and other_threads():
        saves_state = "get_rng_state" in request.code_names  # as a checkpoint does
        if not (request.has_drawn or own_generators or saves_state):
            return PoolCapture(pool)
        if could_others_use_torch() and not must_succeed:
            if saves_state:
                raise Uncacheable(*WOULD_FAIL_OTHER_THREADS)
            return PoolCapture(pool)  # the draws during the warm-up may all have been another thread's
    return GeneratorCapture(request.stream, pool, [torch.cuda.default_generators[device], *own_generators])
