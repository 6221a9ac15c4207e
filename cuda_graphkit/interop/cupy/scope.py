"""CuPy's part in one capture: the pool of the graph's temporaries, and the plans and kernels that it uses."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import cupy

from cuda_graphkit._driver import calls
from cuda_graphkit.interop.base import Allocation, DeviceMemory, Region, Uncacheable, Usage
from cuda_graphkit.interop.cupy.linalg import intercept_products
from cuda_graphkit.interop.cupy.transfers import pointer_to
from cuda_graphkit.interop.library import Scope

CURAND_HOST_KERNELS = ("gen_sequenced", "gen_mtgp", "gen_quasi", "gen_mt19937")
HOST_SEEDED = Uncacheable(
    "it draws from cupy.random's host-side state, which a replay would not advance",
    "Use a generator from cupy.random.default_rng()",
)


@functools.lru_cache(maxsize=1)
def _memo_tables(modules_loaded: int) -> list[dict[Any, Any]]:
    """Find the tables behind ``cupy.memoize``, through the closures of the memoised functions.

    `modules_loaded` only keys the cache, so that a new import leads to a new search.
    """
    sample = cupy._core.raw._get_raw_module
    closure_type = type(gc.get_referents(sample)[0])
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("cupy") and module]
    functions = [
        each for module in modules for each in list(vars(module).values()) if type(each) is type(sample)
    ]
    closures = [each for each in gc.get_referents(*functions) if type(each) is closure_type]
    return [each for each in gc.get_referents(*closures) if type(each) is dict]


def _allocate_block(blocks: list[Any], size: int) -> Any:
    with calls.relaxed_capture_mode():
        blocks.append(cupy.cuda.Memory(size))  # held here, since a pool frees idle blocks when it runs short
    return cupy.cuda.MemoryPointer(blocks[-1], 0)


class CupyScope(Scope):
    """Sends one capture's allocations to a private pool.

    In CuPy's usual pool, later arrays would be given memory that the graph still writes to.
    """

    splits_blocks = True

    def __init__(self, is_used: bool, previous: CupyScope | None) -> None:
        self.is_used = is_used
        self.blocks: list[Any] = previous.blocks if previous else []
        self.pool: Any = (
            previous.pool if previous else cupy.cuda.MemoryPool(partial(_allocate_block, self.blocks))
        )
        self.scope_ids: set[int] = previous.scope_ids if previous else set()
        self.scope_ids.add(id(self))
        self.borrowed: list[object] = []
        self._log: list[tuple[int, int, weakref.ref[DeviceMemory]]] = []
        self._earlier_regions = self.regions()
        self._in_use: weakref.WeakSet[DeviceMemory] = weakref.WeakSet()

    def redirect(self, stack: ExitStack) -> None:
        stack.enter_context(cupy.cuda.using_allocator(self._allocate))
        if self.is_used:  # to skip these is safe, because the originals raise under capture
            intercept_products(stack)

    def _allocate(self, size: int) -> Any:
        pointer = self.pool.malloc(size)
        if not size:
            return pointer
        self._in_use.add(memory := DeviceMemory(pointer.ptr, size, pointer))
        self._log.append((pointer.ptr, size, weakref.ref(memory)))
        return pointer_to(memory)

    def allocations(self) -> list[Allocation]:
        return [Allocation(address, size, memory() is not None) for address, size, memory in self._log]

    def reserve(self, size: int) -> None:
        with suppress(MemoryError):
            self.pool.malloc(size)

    def has_survivors(self) -> bool:
        return any(
            first <= each.address < end for each in self._in_use for first, end in self._earlier_regions
        )

    def regions_in_use(self) -> list[Region]:
        return [each.span() for each in self._in_use]

    def secure(self, usage: Usage) -> list[Callable[[], bool]]:
        if any(part in name for name in usage.kernel_names for part in CURAND_HOST_KERNELS):
            raise Uncacheable(HOST_SEEDED.detail, HOST_SEEDED.remedy)
        # The plan cache drops old plans with their workspaces, and clear_memo() unloads kernels.
        self.borrowed = [node.plan for _, node in cupy.fft.config.get_plan_cache()]
        self.borrowed += [each for memo in _memo_tables(len(sys.modules)) for each in list(memo.values())]
        return []

    def regions(self) -> list[Region]:
        return [(block.ptr, block.ptr + block.size) for block in self.blocks]

    def release(self) -> None:
        self.borrowed, self._log = [], []
        self.scope_ids.discard(id(self))
        if not self.scope_ids:  # a dropped pool would keep its blocks until the collector finds it
            self.blocks.clear()
            self.pool.free_all_blocks()
