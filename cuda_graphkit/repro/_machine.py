"""Puts recorded memory back at its old addresses, and runs steps on it. No pointer is rewritten."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit.document._attributes import packed_attributes
from cuda_graphkit.document._names import short_kernel_name
from cuda_graphkit.document.model import Copy, Fill, Kernel
from cuda_graphkit.errors import CudaError, ReproError
from cuda_graphkit.graph import Graph, GraphNode
from cuda_graphkit.repro.format import CHUNK, AddressMap, Allocation, Step
from cuda_graphkit.repro.steps import check_steps
from cuda_graphkit.repro.storage import LARGEST_IMAGE, Blobs, chunks_of

RESERVATION = 32 << 20
PAGE = 2 << 20
COOPERATIVE, CLUSTER_DIMENSION, PRIORITY = 2, 4, 8

# The driver may refuse an address that it has freed, so reservations stay. They hold no memory.
_idle_blocks: set[int] = set()


class AddressTaken(ReproError):
    """Another process may have better luck, since its own memory lies elsewhere."""


def current_architecture() -> str:
    kinds, device = calls.bindings().CUdevice_attribute, calls.call("cuCtxGetDevice")
    major = calls.call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = calls.call("cuDeviceGetAttribute", kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"sm_{major}{minor}"


def host_address(buffer: bytearray | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def download(address: int, size: int, stream: int = 0) -> bytearray:
    data = bytearray(size)
    if size:
        calls.call("cuMemcpyAsync", host_address(data), address, size, stream)
        calls.call("cuStreamSynchronize", stream)
    return data


def upload(address: int, data: bytes | bytearray) -> None:
    calls.call("cuMemcpyHtoD", address, data, len(data))


def read_chunks(allocation: Allocation, stream: int = 0) -> Iterator[memoryview]:
    for offset in range(0, allocation.size, CHUNK):
        yield memoryview(download(allocation.address + offset, min(CHUNK, allocation.size - offset), stream))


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
    def __init__(self, architecture: str, memory: list[Allocation], steps: list[Step], blobs: Blobs) -> None:
        self.memory, self.steps, self._blobs = memory, steps, blobs
        self.addresses = AddressMap(memory)
        check_steps(steps, self.addresses)
        self._driver = calls.bindings()
        if not int(calls.call("cuCtxGetCurrent")):
            calls.call("cuCtxSetCurrent", calls.call("cuDevicePrimaryCtxRetain", 0))
        if (here := current_architecture()) != architecture:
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
            for allocation in memory:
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

    def build(self, first: int, stop: int) -> Graph:
        """A graph of a stretch of the steps."""
        graph = Graph.from_handle(calls.call("cuGraphCreate", 0), take_ownership=True)
        nodes: list[Any] = []
        for step in self.steps[first:stop]:
            special = {earlier: data for earlier, *data in step.special_edges if earlier >= first}
            after = [
                nodes[at - first] for at in dict.fromkeys(step.after) if at >= first and at not in special
            ]
            place = graph.handle, after, len(after)
            if step.kernel:
                nodes.append(
                    self._add_kernel(place, step.kernel, self._functions[step.image, step.kernel.name])
                )
            elif step.copy:
                nodes.append(
                    calls.call(
                        "cuGraphAddMemcpyNode", *place, self._copy(step.copy), calls.call("cuCtxGetCurrent")
                    )
                )
            elif step.fill:
                nodes.append(
                    calls.call(
                        "cuGraphAddMemsetNode", *place, self._fill(step.fill), calls.call("cuCtxGetCurrent")
                    )
                )
            else:
                nodes.append(calls.call("cuGraphAddEmptyNode", *place))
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
        params = self._driver.CUDA_KERNEL_NODE_PARAMS()
        arguments = (ctypes.c_char_p * len(kernel.arguments))(*(each.data for each in kernel.arguments))
        params.func, params.kernelParams, params.sharedMemBytes = (
            function,
            ctypes.addressof(arguments),
            kernel.shared_memory,
        )
        params.gridDimX, params.gridDimY, params.gridDimZ = kernel.grid
        params.blockDimX, params.blockDimY, params.blockDimZ = kernel.block
        handle = calls.call("cuGraphAddKernelNode", *place, params)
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

    def _copy(self, copy: Copy) -> Any:
        params = self._driver.CUDA_MEMCPY3D()
        params.WidthInBytes, params.Height, params.Depth = copy.extent
        for prefix, side in (("src", copy.source), ("dst", copy.destination)):
            values = (
                self._driver.CUmemorytype.CU_MEMORYTYPE_DEVICE,
                side.address,
                *side.offset,
                side.pitch,
                side.height,
            )
            for name, value in zip(
                ("MemoryType", "Device", "XInBytes", "Y", "Z", "Pitch", "Height"), values, strict=True
            ):
                setattr(params, prefix + name, value)
        return params

    def _fill(self, fill: Fill) -> Any:
        params = self._driver.CUDA_MEMSET_NODE_PARAMS()
        params.dst, params.value, params.elementSize = fill.address, fill.value, fill.element_size
        params.width, params.height, params.pitch = fill.width, fill.height, fill.pitch
        return params
