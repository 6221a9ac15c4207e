"""Plans: the run-only form of an execution, bound to new data by uid."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cuda_graphkit import interop
from cuda_graphkit._driver import calls
from cuda_graphkit.document import Tid, Uid
from cuda_graphkit.document._names import clipped
from cuda_graphkit.document.model import Tensor
from cuda_graphkit.errors import ClosedError, ReproError
from cuda_graphkit.graph import GraphExec
from cuda_graphkit.graph._tensors import declare, describe
from cuda_graphkit.interop.base import AsArray
from cuda_graphkit.repro import format
from cuda_graphkit.repro._machine import Machine
from cuda_graphkit.repro._memory import host_address
from cuda_graphkit.repro.format import AddressMap, Binding, PlanFile, decode
from cuda_graphkit.repro.steps import check_steps
from cuda_graphkit.repro.storage import Zipped, write_zip

if TYPE_CHECKING:
    from cuda_graphkit.repro.archive import Rerun

MOST_LISTED = 20
NARROW = ("float8", "float4")  # few libraries have these types, so plain bytes may stand for them
BUFFER_KINDS = {"f": "efd", "i": "bhilq", "u": "BHILQ", "b": "?"}


def _binding(tensor: Tensor, uids: Mapping[Tid, int]) -> Binding:
    scale = tensor.block_scale
    if scale and scale.tid not in uids:
        raise ReproError(
            f"New data for tensor {tensor.tid} needs new block scales. Bind them with --uid {scale.tid}=UID."
        )
    first, end = tensor.span()
    if first != tensor.address or end - first != math.prod(tensor.shape) * tensor.itemsize:
        raise ReproError(
            f"Tensor {tensor.tid} has gaps or overlaps, so it cannot be bound. Declare the whole array."
        )
    return Binding(
        Uid(uids[tensor.tid]),
        tensor.dtype,
        tensor.itemsize,
        tensor.shape,
        tuple(map(abs, tensor.strides)),
        first,
        end - first,
        Uid(uids[scale.tid]) if scale else None,
        tensor.block_shape,
    )


def write_plan(path: Path, rerun: Rerun, uids: Mapping[int, int], keep_the_rest: bool) -> None:
    """`uids` gives tensors, by tid, the UIDs that they lack."""
    if unknown := set(uids) - {int(tensor.tid) for tensor, _ in rerun.tensors}:
        raise ReproError(
            f"No dumped tensor has tid {min(unknown)}. `show` on the graph's document lists them."
        )
    named = [(tensor, uids.get(int(tensor.tid), tensor.uid)) for tensor, _ in rerun.tensors]
    lacking = [
        f"tid {tensor.tid} ({clipped(tensor.name or 'unnamed')})" for tensor, uid in named if uid is None
    ]
    if lacking and not keep_the_rest:
        more = f" and {len(lacking) - MOST_LISTED} more" * (len(lacking) > MOST_LISTED)
        raise ReproError(
            f"A plan binds by uid, and these tensors have none: {', '.join(lacking[:MOST_LISTED])}{more}. "
            "Give each one with --uid TID=UID, or keep their recorded contents with --keep-the-rest."
        )
    bound = {tensor.tid: uid for tensor, uid in named if uid is not None}
    bindings = [_binding(tensor, bound) for tensor, uid in named if uid is not None]
    if len({binding.uid for binding in bindings}) < len(bindings):
        raise ReproError("Two tensors have one uid. Give each its own.")
    memory = [replace(each, after=None) for each in rerun.dump.memory]
    variables = tuple(replace(each, after=None) for each in rerun.dump.variables)
    version = "1.0"  # the oldest that can hold it, so that more releases can read the file
    if variables or any(each.block_scale is not None for each in bindings):
        version = "1.2"
    elif any(each.special_edges or (each.kernel and each.kernel.attributes) for each in rerun.steps):
        version = "1.1"
    plan = PlanFile(format.PLAN, version, rerun.dump.architecture, rerun.steps, memory, bindings, variables)
    chunks = (digest for each in (*memory, *variables) for digest in each.before or ())
    write_zip(path, plan, [*rerun.dump.images.values(), *chunks], rerun.blobs)


def _locate(binding: Binding, array: Any) -> int:
    """The address of a host or device array that is laid out like the binding."""
    if isinstance(interop.rule_for(type(array))[0], AsArray):
        given = declare([], describe(array))
        address, shape, strides, fits = (
            given.address,
            given.shape,
            given.strides,
            given.dtype == binding.dtype or (binding.dtype.startswith(NARROW) and given.dtype == "uint8"),
        )
    else:
        view = memoryview(array)
        if view.readonly or not view.c_contiguous:
            raise ValueError(
                f"The host array for uid {binding.uid} must be writable and row-major. Pass a copy."
            )
        # The buffer protocol has no name for bfloat16 or FP8, so any type of that size stands for them.
        kinds = None if binding.dtype.startswith((*NARROW, "bfloat")) else BUFFER_KINDS.get(binding.dtype[0])
        fits = view.itemsize == binding.itemsize and (kinds is None or view.format.lstrip("@=<") in kinds)
        address, shape, strides = (
            host_address(view) if view.nbytes else 0,
            view.shape or (),
            view.strides or (),
        )
    if (
        not fits
        or shape != binding.shape
        or any(n > 1 and a != b for n, a, b in zip(shape, strides, binding.strides, strict=False))
    ):
        raise ValueError(
            f"uid {binding.uid} takes {binding.dtype}, shape {binding.shape}, byte strides {binding.strides}."
        )
    return address


class Plan:
    """An execution that can be run on new data. Running one runs the GPU code in its file."""

    _executable: GraphExec | None = None

    def __init__(self, zipped: Zipped) -> None:
        self._zipped: Zipped | None = zipped
        self._file = decode(zipped.manifest, PlanFile, str(zipped.path))
        addresses = AddressMap(self._file.memory)
        check_steps(self._file.steps, addresses)
        self._bindings = {int(each.uid): each for each in self._file.bindings}
        if len(self._bindings) < len(self._file.bindings) or any(
            each.size != math.prod(each.shape) * each.itemsize
            or len(each.shape) != len(each.strides)
            or not each.dtype
            or (each.block_scale is not None and int(each.block_scale) not in self._bindings)
            or addresses.find(each.address, each.address + each.size) is None
            for each in self._file.bindings
        ):
            raise ReproError(f"The bindings of {zipped.path} do not fit its memory. Make it again.")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Open and check a file from ``cuda-graphkit repro plan``. That needs no GPU."""
        return cls(Zipped(Path(path), format.PLAN))

    @property
    def uids(self) -> tuple[Uid, ...]:
        """The keys under which `run` takes its arrays."""
        return tuple(each.uid for each in self._file.bindings)

    @property
    def block_scales(self) -> dict[Uid, tuple[Uid, tuple[int, ...]]]:
        """For each block-scaled array's uid, the uid of its scales and the shape of a block."""
        bindings = self._file.bindings
        return {
            each.uid: (each.block_scale, each.block_shape)
            for each in bindings
            if each.block_scale is not None
        }

    def run(self, arrays: Mapping[int, Any]) -> None:
        """Copy each array in, run, copy each back out, and wait. Other memory carries over between runs."""
        if self._zipped is None:
            raise ClosedError("This plan was closed. Load it again.")
        if any(isinstance(uid, Tid) for uid in arrays) or set(arrays) != set(self._bindings):
            raise ValueError(
                f"This plan takes one array for each of the UIDs {list(self._bindings)}, not {list(arrays)}."
            )
        pairs = [
            (self._bindings[int(uid)], _locate(self._bindings[int(uid)], array))
            for uid, array in arrays.items()
        ]
        if self._executable is None:
            file = self._file
            machine = Machine(file.architecture, file.memory, file.variables, file.steps, self._zipped.blob)
            self._unmap = weakref.finalize(self, machine.close)
            self._unmap.atexit = False
            self._executable = machine.build(0, len(machine.steps)).instantiate()
        calls.call("cuCtxSynchronize")  # the arrays may still be being written, on any stream
        for binding, address in pairs:
            calls.call("cuMemcpyAsync", binding.address, address, binding.size, 0)
        self._executable.launch(0)
        for binding, address in pairs:
            calls.call("cuMemcpyAsync", address, binding.address, binding.size, 0)
        calls.call("cuStreamSynchronize", 0)

    def close(self) -> None:
        """Free the plan's device memory. Its addresses stay reserved for later plans."""
        if self._executable is not None:
            self._executable.close()
            self._unmap()
        self._zipped = None

    def __enter__(self) -> Plan:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
