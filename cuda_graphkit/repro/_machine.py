"""Puts recorded memory back at its old addresses, and runs steps on it. No pointer is rewritten."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from cuda_graphkit._driver import calls
from cuda_graphkit.document._attributes import packed_attributes
from cuda_graphkit.document._names import clipped, short_kernel_name
from cuda_graphkit.document.model import Copy, Kernel
from cuda_graphkit.errors import CudaError, ReproError
from cuda_graphkit.graph import Graph, GraphNode
from cuda_graphkit.graph._driver_params import copy_struct, fill_struct, kernel_struct
from cuda_graphkit.repro._memory import read_reachable, upload
from cuda_graphkit.repro.format import CHUNK, AddressMap, Allocation, Step, Variable
from cuda_graphkit.repro.steps import check_steps, pointers
from cuda_graphkit.repro.storage import LARGEST_IMAGE, Blobs, chunks_of

RESERVATION = 32 << 20
PAGE = 2 << 20
COOPERATIVE, CLUSTER_DIMENSION, PRIORITY = 2, 4, 8

# The driver may refuse an address that it has freed, so reservations stay. They hold no memory.
_idle_blocks: set[int] = set()


class AddressTaken(ReproError):
    """A recorded address is in use. It may be free in another process, whose own memory lies elsewhere."""


def _covering(memory: Sequence[Allocation], unit: int) -> list[int]:
    ranges = (range(each.address // unit, (each.address + each.size - 1) // unit + 1) for each in memory)
    return sorted({number * unit for numbers in ranges for number in numbers})


def _reserve(block: int) -> None:
    try:
        _idle_blocks.remove(block)
    except KeyError:
        address = int(calls.call("cuMemAddressReserve", RESERVATION, 0, block, 0))
        if address != block:
            calls.call("cuMemAddressFree", address, RESERVATION)
            raise AddressTaken(
                f"The address {block:#x} is in use in this process. Run it in a fresh one."
            ) from None


class Machine:
    """The recorded memory and kernels, on the GPU. `regions` is the memory and then the variables."""

    def __init__(
        self,
        architecture: str,
        memory: list[Allocation],
        variables: Sequence[Variable],
        steps: list[Step],
        blobs: Blobs,
    ) -> None:
        self.memory, self.steps, self._blobs = memory, steps, blobs
        self.addresses = AddressMap(memory)
        check_steps(steps, self.addresses)
        self._driver = calls.bindings()
        if not int(calls.call("cuCtxGetCurrent")):
            calls.call("cuCtxSetCurrent", calls.call("cuDevicePrimaryCtxRetain", 0))
        if (here := calls.current_architecture()) != architecture:
            raise ReproError(
                f"Every kernel node was built for {architecture:.20}, and this GPU is {here}. "
                "Run it on the same architecture."
            )
        self._modules: dict[str, Any] = {}
        self._functions: dict[tuple[str | None, str], Any] = {}
        self._cleanup = ExitStack()
        with self._cleanup:
            self._map()
            for position, step in enumerate(steps):
                if step.kernel and step.image:
                    self._load(position, step.kernel, step.image)
            self.variables = list(map(self._locate, variables))
            self.regions = [*memory, *self.variables]
            for allocation in self.regions:
                for index, chunk in enumerate(chunks_of(allocation, allocation.before or [], blobs)):
                    upload(allocation.address + index * CHUNK, chunk)
            kept = self._cleanup.pop_all()
        self._cleanup = kept

    def close(self) -> None:
        self._cleanup.close()

    def _map(self) -> None:
        driver, pages = self._driver, _covering(self.memory, PAGE)
        if len(pages) * PAGE > (free := calls.call("cuMemGetInfo")[0]):
            raise ReproError(f"It needs {len(pages) * PAGE:,} bytes of device memory, and {free:,} are free.")
        for block in _covering(self.memory, RESERVATION):
            _reserve(block)
            self._cleanup.callback(_idle_blocks.add, block)
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = int(calls.call("cuCtxGetDevice"))
        for page in pages:
            backing = calls.call("cuMemCreate", PAGE, properties, 0)
            self._cleanup.callback(driver.cuMemRelease, backing)
            calls.call("cuMemMap", page, PAGE, 0, backing, 0)
            self._cleanup.callback(driver.cuMemUnmap, page, PAGE)
            calls.call("cuMemSetAccess", page, PAGE, [access], 1)

    def _load(self, position: int, kernel: Kernel, image: str) -> None:
        driver, kinds = self._driver, self._driver.CUfunction_attribute
        try:
            if image not in self._modules:
                self._modules[image] = calls.call("cuModuleLoadData", self._blobs(image, LARGEST_IMAGE))
                self._cleanup.callback(driver.cuModuleUnload, self._modules[image])
            function = calls.call("cuModuleGetFunction", self._modules[image], kernel.name.encode())
        except CudaError as error:
            raise ReproError(
                f"Cannot load the kernel of step {position} ({short_kernel_name(kernel.name)}): {error}"
            ) from error
        self._functions[image, kernel.name] = function
        sizes = [driver.cuFuncGetParamInfo(function, index)[2] for index in range(len(kernel.arguments) + 1)]
        # Arguments that came as one buffer may lack the last one's padding.
        if sizes[-1] or any(
            size is None or len(each.data) > size for each, size in zip(kernel.arguments, sizes, strict=False)
        ):
            raise ReproError(
                f"The arguments of step {position} do not fit its kernel. Extract the archive again."
            )
        for each, size in zip(kernel.arguments, sizes, strict=False):
            each.data = each.data.ljust(size, b"\0")
        if kernel.shared_memory:
            limit = kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            if kernel.shared_memory > calls.call("cuFuncGetAttribute", limit, function):
                calls.call("cuFuncSetAttribute", function, limit, kernel.shared_memory)
        if kernel.cluster:
            calls.call(
                "cuFuncSetAttribute", function, kinds.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
            )

    def _locate(self, variable: Variable) -> Variable:
        if (module := self._modules.get(variable.image)) is not None:
            failed, address, size = self._driver.cuModuleGetGlobal(module, variable.name.encode())
            if not failed and size == variable.size:
                moved = replace(variable, address=int(address))
                AddressMap([moved])  # checks that it has all its chunks
                return moved
        raise ReproError(f"No image has the variable {clipped(variable.name)}. Extract the archive again.")

    def read_reachable(self, first: int, stop: int) -> Iterator[tuple[Allocation, int, bytearray]]:
        """Read the memory and the variables that a stretch of the steps can reach."""

        def find(address: int) -> Allocation | None:
            index = self.addresses.find(address, address + 1)
            return None if index is None else self.memory[index]

        steps = self.steps[first:stop]
        direct = filter(None, (find(address) for step in steps for address in pointers(step)))
        images = {step.image for step in steps}
        roots = [
            *{each.address: each for each in direct}.values(),
            *(v for v in self.variables if v.image in images),
        ]
        return read_reachable(roots, find)

    def build(self, first: int, stop: int) -> Graph:
        """A graph of a stretch of the steps."""
        graph = Graph.from_handle(calls.call("cuGraphCreate", 0), take_ownership=True)
        nodes: list[Any] = []
        context = calls.call("cuCtxGetCurrent")
        for step in self.steps[first:stop]:
            special = {earlier: data for earlier, *data in step.special_edges if earlier >= first}
            after = [
                nodes[at - first] for at in dict.fromkeys(step.after) if at >= first and at not in special
            ]
            place = graph.handle, after, len(after)
            if step.kernel:
                node = self._add_kernel(place, step.kernel, self._functions[step.image, step.kernel.name])
            elif step.copy:
                sides = (replace(side, memory="device") for side in (step.copy.source, step.copy.destination))
                copy = copy_struct(Copy(next(sides), next(sides), step.copy.extent))
                node = calls.call("cuGraphAddMemcpyNode", *place, copy, context)
            elif step.fill:
                node = calls.call("cuGraphAddMemsetNode", *place, fill_struct(step.fill), context)
            else:
                node = calls.call("cuGraphAddEmptyNode", *place)
            nodes.append(node)
            edges = [(int(nodes[at - first]), int(nodes[-1]), a, b, c) for at, (a, b, c) in special.items()]
            graph._change_edges([], edges)
        return graph

    def run(self, first: int, stop: int) -> CudaError | None:
        """Run a stretch of the steps, and return the device's fault, if any."""
        with self.build(first, stop) as graph, graph.instantiate() as executable:
            try:
                executable.launch(0)
                calls.call("cuStreamSynchronize", 0)
            except CudaError as fault:
                return fault
        return None

    def _add_kernel(self, place: tuple[Any, ...], kernel: Kernel, function: Any) -> Any:
        arguments = (ctypes.c_char_p * len(kernel.arguments))(*(each.data for each in kernel.arguments))
        handle = calls.call("cuGraphAddKernelNode", *place, kernel_struct(kernel, function, arguments))
        own = {
            CLUSTER_DIMENSION: struct.pack("3I", *kernel.cluster or (0, 0, 0)),
            COOPERATIVE: struct.pack("i", kernel.cooperative),
            PRIORITY: struct.pack("i", kernel.priority),
        }
        for number, data in (
            *(each for each in own.items() if any(each[1])),
            *packed_attributes(kernel.attributes),
        ):
            GraphNode.from_handle(handle)._set_attribute(number, data)
        return handle
