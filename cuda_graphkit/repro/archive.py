"""Archives: making one from a recording, opening it, and checking a rerun against it."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from cuda_graphkit._demangle import demangle
from cuda_graphkit.document._flat import flatten
from cuda_graphkit.document._names import clipped
from cuda_graphkit.document.model import Tensor
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro import format
from cuda_graphkit.repro._machine import Machine
from cuda_graphkit.repro._memory import download
from cuda_graphkit.repro._numbers import differences
from cuda_graphkit.repro.format import AddressMap, Allocation, Execution, Manifest, Variable, decode
from cuda_graphkit.repro.steps import steps_of
from cuda_graphkit.repro.storage import Blobs, Zipped, blobs_of, chunks_of, document_of, write_zip

MOST_OVERLAP = 1024


class Verdict(NamedTuple):
    matches: bool
    text: str


class Rerun:
    """One dumped execution, checked as far as that can be done without a GPU."""

    def __init__(self, execution: Execution, blobs: Blobs) -> None:
        self.execution, self.blobs = execution, blobs
        self.document = document_of(execution, blobs)
        assert execution.dump  # document_of has passed
        self.dump, self.flat = execution.dump, flatten(self.document)
        self.steps = steps_of(self.flat, self.dump.images)
        addresses, by_tid = AddressMap(self.dump.memory), {each.tid: each for each in self.document.tensors}
        self.tensors: list[tuple[Tensor, int]] = []
        for dumped in self.dump.tensors:
            tensor = by_tid.get(dumped.tid)
            if tensor is None or addresses.find(*tensor.span()) != dumped.allocation:
                raise ReproError(
                    f"The dump of tensor {dumped.tid} does not fit the document. Extract it again."
                )
            self.tensors.append((tensor, dumped.allocation))

    def machine(self) -> Machine:
        return Machine(self.dump.architecture, self.dump.memory, self.dump.variables, self.steps, self.blobs)

    def check(self, rtol: float, atol: float) -> Verdict:
        machine = self.machine()
        try:
            if fault := machine.run(0, len(self.steps)):
                history = "as it did when recorded" if self.dump.fault else "though it did not when recorded"
                return Verdict(False, f"it faults, {history}: {fault}")
            if self.dump.fault:
                return Verdict(
                    False, f"it runs, though it faulted when recorded: {clipped(self.dump.fault, 200)}"
                )
            return self._compare(machine, rtol, atol)
        finally:
            machine.close()

    def _compare(self, machine: Machine, rtol: float, atol: float) -> Verdict:
        wrong: dict[int, str] = {}
        strays, checked, compared = [], 0, 0
        for index, allocation in enumerate(machine.regions):
            if allocation.after is None:
                continue
            expected = memoryview(b"".join(chunks_of(allocation, allocation.after, self.blobs)))
            found = download(allocation.address, allocation.size)
            inside = [tensor for tensor, place in self.tensors if place == index]
            spans = [slice(*(end - allocation.address for end in tensor.span())) for tensor in inside]
            for tensor, span in zip(inside, spans, strict=True):
                if problem := _problem(tensor, expected[span], memoryview(found)[span], rtol, atol):
                    wrong[tensor.tid] = problem
            checked += len(inside)
            if allocation.before is not None:  # a graph's own allocations start with any contents
                compared += allocation.size
                for span in spans if rtol or atol else ():
                    found[span] = expected[span]
                if found != expected.obj:
                    strays.append(region_title(allocation))
        if wrong:
            return Verdict(
                False,
                wrong[min(wrong)] + (f" {len(wrong) - 1} more tensors differ." if len(wrong) > 1 else ""),
            )
        if strays and not ((rtol or atol) and checked):
            return Verdict(False, f"memory outside the declared tensors differs, first in {strays[0]}.")
        if not checked and not compared:
            return Verdict(False, "it runs, but left no memory to compare. Nothing was checked.")
        text = (
            f"{checked} tensors match within the tolerance."
            if rtol or atol
            else f"{checked} tensors and all {compared:,} bytes match bit for bit."
        )
        if strays:
            text += " Other memory differs, and has no type to compare it by."
        if unchecked := len(self.document.tensors) - checked:
            text += f" {unchecked} tensors were not dumped, so not checked."
        if all(each.before == each.after for each in machine.regions):
            text += " The recorded execution changed no byte, so this shows little."
        return Verdict(True, text)


def tensor_title(tensor: Tensor) -> str:
    uid = "" if tensor.uid is None else f", uid {tensor.uid}"
    return f"tensor {tensor.tid} ({clipped(tensor.name or 'unnamed')}{uid})"


def region_title(region: Allocation) -> str:
    if isinstance(region, Variable):
        return f"the variable {clipped(demangle(region.name))}"
    return f"the allocation at {region.address:#x}"


def is_walkable(tensor: Tensor) -> bool:
    """False if its elements overlap so much that visiting each would never end."""
    distinct = math.prod(size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    first, end = tensor.span()
    return distinct <= MOST_OVERLAP * (end - first)


def _problem(tensor: Tensor, expected: memoryview, found: memoryview, rtol: float, atol: float) -> str | None:
    name = tensor_title(tensor)
    if not is_walkable(tensor):
        return None if expected == found else f"{name} differs."
    count, example = differences(expected, found, tensor, rtol, atol)
    if example is None:
        return None
    index, was, now = example
    return f"{name} differs in {count:,} elements, first at {list(index)}: {now} instead of {was}."


def write_archive(path: Path, reruns: list[Rerun]) -> None:
    sources = {digest: rerun.blobs for rerun in reruns for digest in blobs_of(rerun.execution)}
    version = "1.1" if any(rerun.dump.variables for rerun in reruns) else "1.0"
    manifest = Manifest(format.ARCHIVE, version, [rerun.execution for rerun in reruns])
    write_zip(path, manifest, sources, lambda digest, limit: sources[digest](digest, limit))


def open_archive(path: Path) -> tuple[list[Execution], Blobs]:
    zipped = Zipped(path, format.ARCHIVE)
    return decode(zipped.manifest, Manifest, str(path)).executions, zipped.blob
