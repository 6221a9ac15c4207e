"""Finds what a live graph needs in order to run elsewhere: its memory and its kernels' images."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import cast

from cuda_graphkit._cupti.images import loaded_images
from cuda_graphkit._driver import calls
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._flat import Flat
from cuda_graphkit.graph import GraphNode
from cuda_graphkit.graph.params import KernelParams
from cuda_graphkit.repro.format import AddressMap, Allocation, TensorDump, digest_of
from cuda_graphkit.repro.steps import copied_spans, pointers, refusal

HOST_MEMORY = 1


def _kernel_of(node: GraphNode) -> KernelParams:
    return cast(KernelParams, node.params)


def _image_of(each: Flat, node: GraphNode, images: list[tuple[int, memoryview]]) -> memoryview:
    driver, name = calls.bindings(), _kernel_of(node).name
    if name == copy_kernel.NAME:  # which the cache may have loaded long before
        return memoryview(copy_kernel.ptx())
    params = calls.call("cuGraphKernelNodeGetParams", node.handle)
    origins = {int(driver.cuFuncGetModule(_kernel_of(node).function)[1] or 0)}
    if int(params.kern):
        origins.add(int(driver.cuKernelGetLibrary(params.kern)[1] or 0))
    defines = re.compile(re.escape(name.encode() + b"\0")).search
    for handle, image in images:
        if handle and handle in origins and defines(image):
            return image
    # The runtime's own loads show no handle. A C++ name stands for one piece of code; a plain one may not.
    found = [image for _, image in images if defines(image)]
    if not found:
        raise refusal(
            each,
            "its image was loaded before recording began. Run the program under `cuda-graphkit repro record`",
        )
    if not name.startswith("_Z") and len({digest_of(image) for image in found}) > 1:
        raise refusal(each, "several images have a kernel of this name. Give it a name of its own")
    return found[0]


def find_images(
    flat: list[Flat], live: dict[int, GraphNode], store: Callable[[memoryview], str]
) -> dict[int, str]:
    by_function: dict[int, str] = {}
    by_image: dict[int, str] = {}  # a library's image has many kernels, and takes long to hash
    images, loaded = {}, loaded_images()
    for each in flat:
        if each.node.kernel:
            node = live[each.node.tools_id]
            if (function := _kernel_of(node).function) not in by_function:
                image = _image_of(each, node, loaded)
                if id(image) not in by_image:
                    by_image[id(image)] = store(image)
                by_function[function] = by_image[id(image)]
            images[each.node.tools_id] = by_function[function]
    return images


def find_memory(document: GraphDocument, flat: list[Flat]) -> list[Allocation]:
    """The allocations that nodes point into or tensors lie in. Contents that can be read are left empty."""
    blocks = [each.node.memory for each in flat if each.node.memory]
    freed = {block.address for block in blocks if block.size is None}
    own = [Allocation(b.address, b.size, None, None if b.address in freed else []) for b in blocks if b.size]
    # A graph may use one address twice.
    found = {block.address: block for block in sorted(own, key=lambda block: block.size)}

    def add(address: int) -> bool:
        if any(each.address <= address < each.address + each.size for each in own):
            return True
        if calls.memory_type(address) != calls.DEVICE_MEMORY:
            return False
        failed, base, size = calls.bindings().cuMemGetAddressRange(address)
        if not failed:
            found.setdefault(int(base), Allocation(int(base), size, [], []))
        return not failed

    for address in {
        *(word for each in flat for word in pointers(each.node)),
        *(t.address for t in document.tensors),
    }:
        add(address)
    for each in flat:
        arguments = each.node.kernel.arguments if each.node.kernel else ()
        plain = [
            int.from_bytes(a.data, "little") for a in arguments if a.pointers and a.significant == (0, 8)
        ]
        if not all(add(first) for first, _ in copied_spans(each.node)) or HOST_MEMORY in map(
            calls.memory_type, plain
        ):
            raise refusal(
                each, "it uses host memory, which cannot be put back at its address. Copy outside the graph"
            )

    return _without_overlaps(sorted(found.values(), key=lambda block: block.address))


def _without_overlaps(blocks: list[Allocation]) -> list[Allocation]:
    """Only a graph's own allocations overlap, where it frees one and reuses part of it."""
    memory: list[Allocation] = []
    for each in blocks:
        if memory and each.address < (end := memory[-1].address + memory[-1].size):
            memory[-1] = Allocation(
                memory[-1].address, max(each.address + each.size, end) - memory[-1].address
            )
        else:
            memory.append(each)
    return memory


def locate_tensors(document: GraphDocument, memory: list[Allocation]) -> list[TensorDump]:
    addresses = AddressMap([Allocation(each.address, each.size) for each in memory])
    places = [(tensor, addresses.find(*tensor.span())) for tensor in document.tensors]
    return [
        TensorDump(t.tid, t.uid, index, t.address - memory[index].address)
        for t, index in places
        if index is not None
    ]
