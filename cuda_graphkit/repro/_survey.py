"""Finds what a live graph needs in order to run elsewhere: kernel images, their variables, and memory."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from msgspec.structs import replace

from cuda_graphkit._cupti.images import loaded_images
from cuda_graphkit._driver import calls
from cuda_graphkit.cache.replay import copy_kernel
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._flat import Flat
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro._executables import Code
from cuda_graphkit.repro._memory import read_reachable
from cuda_graphkit.repro._variables import variables_of
from cuda_graphkit.repro.format import AddressMap, Allocation, TensorDump, Variable, digest_of
from cuda_graphkit.repro.steps import copied_spans, pointers, refusal

HOST_MEMORY = 1

# Saves a blob, and returns its digest.
Store = Callable[[bytearray | memoryview], str]


@functools.cache
def _copy_kernel_image() -> memoryview:
    return memoryview(copy_kernel.ptx())


def _image_of(
    each: Flat, name: str, code: Code, images: list[tuple[int, memoryview]]
) -> tuple[memoryview, int]:
    """Return a kernel's image, and the handle of the module that was loaded from it."""
    driver = calls.bindings()
    module = int(driver.cuFuncGetModule(code.function)[1] or 0)
    library = code.kernel and int(driver.cuKernelGetLibrary(code.kernel)[1] or 0)
    if name == copy_kernel.NAME:  # which the cache may have loaded long before
        return _copy_kernel_image(), module
    defines = re.compile(re.escape(name.encode() + b"\0")).search
    for handle, image in images:
        if handle and handle in (module, library) and defines(image):
            return image, module
    # The runtime's own loads show no handle. A C++ name stands for one piece of code; a plain one may not.
    found = [image for _, image in images if defines(image)]
    if not found:
        raise refusal(
            each,
            "its image was loaded before recording began. Run the program under `cuda-graphkit repro record`",
        )
    if not name.startswith("_Z") and len({digest_of(image) for image in found}) > 1:
        raise refusal(each, "several images have a kernel of this name. Give it a name of its own")
    return found[0], module


class Kernels:
    """The images and variables of one graph's kernels. Each is looked up once, since images are large."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._modules: dict[Code, tuple[str, int]] = {}  # an image's digest, and its CUmodule
        self._variables: dict[tuple[str, int], list[Variable]] = {}

    def find(self, flat: list[Flat], code: dict[int, Code]) -> tuple[dict[int, str], list[Variable]]:
        """Return each kernel node's image by tools ID, and the images' variables, without contents."""
        loaded = loaded_images()
        digests: dict[int, str] = {}  # by the id of an image in `loaded`
        for each in flat:
            if each.node.kernel and (handles := code[each.node.tools_id]) not in self._modules:
                image, module = _image_of(each, each.node.kernel.name, handles, loaded)
                digest = digests[id(image)] = digests.get(id(image)) or self._store(image)
                if (digest, module) not in self._variables:
                    self._variables[digest, module] = variables_of(image, digest, module)
                self._modules[handles] = digest, module
        used = {
            each.node.tools_id: self._modules[code[each.node.tools_id]] for each in flat if each.node.kernel
        }
        variables = (each for module in dict.fromkeys(used.values()) for each in self._variables[module])
        images = {tools_id: digest for tools_id, (digest, _) in used.items()}
        return images, [replace(each, before=[], after=[]) for each in variables]


def dump_memory(
    document: GraphDocument, flat: list[Flat], variables: list[Variable], stream: int, store: Store
) -> list[Allocation]:
    """Save the variables, and the allocations that they, the nodes and the tensors lead to. Return those."""
    blocks = [each.node.memory for each in flat if each.node.memory]
    freed = {block.address for block in blocks if block.size is None}
    own = [Allocation(b.address, b.size, None, None if b.address in freed else []) for b in blocks if b.size]
    found: dict[int, Allocation] = {}

    def is_own(address: int) -> bool:
        return any(each.address <= address < each.address + each.size for each in own)

    def find(address: int) -> Allocation | None:
        if is_own(address) or calls.memory_type(address) != calls.DEVICE_MEMORY:
            return None
        failed, base, size = calls.bindings().cuMemGetAddressRange(address)
        return None if failed else found.setdefault(int(base), Allocation(int(base), size, [], []))

    for address in {word for each in flat for word in pointers(each.node)}:
        find(address)
    for tensor in document.tensors:
        find(tensor.address)
    for each in flat:
        arguments = each.node.kernel.arguments if each.node.kernel else ()
        plain = [
            int.from_bytes(a.data, "little") for a in arguments if a.pointers and a.significant == (0, 8)
        ]
        copies_on_device = all(is_own(first) or find(first) for first, _ in copied_spans(each.node))
        if not copies_on_device or HOST_MEMORY in map(calls.memory_type, plain):
            raise refusal(
                each, "it uses host memory, which cannot be put back at its address. Copy outside the graph"
            )

    for allocation, _, chunk in read_reachable([*found.values(), *variables], find, stream):
        assert allocation.before is not None
        allocation.before.append(store(chunk))
    contents: dict[tuple[str, str], object] = {}
    for variable in variables:
        if contents.setdefault((variable.image, variable.name), variable.before) != variable.before:
            raise ReproError(f"One image is loaded twice, with two values of {variable.name}. Load it once.")
    return _without_overlaps(sorted([*own, *found.values()], key=lambda block: block.address))


def _without_overlaps(blocks: list[Allocation]) -> list[Allocation]:
    """Only a graph's own allocations overlap, where it frees one and reuses its memory."""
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
