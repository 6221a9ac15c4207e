"""Finds the first execution, and the first node, that goes wrong with a fault, a NaN or an infinity.

Declared tensors are read by their types. Other memory has no recorded type, so it is judged by bit patterns,
and its infinities count only if they lead to a NaN: attention masks are full of harmless ones.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

from cuda_graphkit.errors import CudaError, ReproError
from cuda_graphkit.repro._machine import Machine
from cuda_graphkit.repro._memory import download, read_chunks, upload
from cuda_graphkit.repro._numbers import (
    INF,
    LARGE,
    MINUS_INF,
    NAN,
    make_finite,
    mark_nans,
    new_non_finite,
    scan_tensor,
)
from cuda_graphkit.repro.archive import Rerun, is_walkable, region_title, tensor_title
from cuda_graphkit.repro.format import CHUNK, Allocation
from cuda_graphkit.repro.steps import title

KINDS = {NAN: "a NaN", INF: "an infinity", MINUS_INF: "a negative infinity"}  # the gravest first
NON_FINITE = NAN | INF | MINUS_INF

# Gives the bytes of an allocation from one address up to another, before or after a run.
Reader = Callable[[Allocation, int, int], bytes | bytearray]


class Culprit(NamedTuple):
    position: int
    text: str


class Symptom(NamedTuple):
    kind: int
    place: str

    def __str__(self) -> str:
        return f"{KINDS[self.kind]} in {self.place}"


def _symptoms(
    rerun: Rerun, before: Reader, after: Reader, changed: list[tuple[Allocation, int]], is_trial: bool = False
) -> list[Symptom]:
    """Find where a run left a NaN or a new infinity. `changed` has the chunks to look at, by address.

    In a trial, `before` is from part of the way through, so every infinity in a declared tensor counts.
    """
    found = []
    for tensor, index in rerun.tensors:
        place = rerun.dump.memory[index], *tensor.span()
        if place[0].after is not None and is_walkable(tensor):
            old = None if is_trial or place[0].before is None else before(*place)
            found.append((scan_tensor(old, bytearray(after(*place)), tensor, 0), tensor_title(tensor)))
    # With no tensor declared, only untyped memory can show an overflow.
    wanted = NAN if rerun.tensors else NAN | INF
    for allocation, first in changed:
        place = allocation, first, min(first + CHUNK, allocation.address + allocation.size)
        found.append((new_non_finite(before(*place), after(*place)) & wanted, region_title(allocation)))
    return [Symptom(kind, name) for kind in KINDS for kinds, name in found if kinds & kind]


def _recorded_symptoms(rerun: Rerun) -> list[Symptom]:
    def read(side: str, allocation: Allocation, first: int, end: int) -> bytes:
        index, offset = divmod(first - allocation.address, CHUNK)
        digests = getattr(allocation, side)[index : -(-(end - allocation.address) // CHUNK)]
        return b"".join(rerun.blobs(digest, CHUNK) for digest in digests)[offset : offset + end - first]

    changed = [
        (each, each.address + index * CHUNK)
        for each in (*rerun.dump.memory, *rerun.dump.variables)
        for index, (old, new) in enumerate(zip(each.before or (), each.after or (), strict=False))
        if old != new
    ]
    return _symptoms(rerun, functools.partial(read, "before"), functools.partial(read, "after"), changed)


def first_bad(reruns: Iterable[Rerun]) -> tuple[Rerun, Symptom]:
    """Find the first dump with a NaN or a new infinity. This needs no GPU.

    A tensor with negative infinities in its graph's first dump is probably masked, so it counts only if
    nothing else does.
    """
    usual: dict[tuple[int, int], list[Symptom]] = {}
    masked = None
    for rerun in reruns:
        symptoms = _recorded_symptoms(rerun)
        at_first = usual.setdefault((rerun.execution.process, rerun.execution.gid), symptoms)
        for symptom in symptoms:
            if symptom.kind != MINUS_INF or symptom not in at_first:
                return rerun, symptom
            masked = masked or (rerun, symptom)
    if masked is None:
        raise ReproError("No dump has a NaN or a new infinity. Dump more executions, or declare the outputs.")
    return masked


def _chunks(machine: Machine) -> dict[int, bytearray]:
    return {
        each.address + index * CHUNK: chunk
        for each in machine.regions
        for index, chunk in enumerate(read_chunks(each))
    }


def _makes_a_nan(machine: Machine, position: int, contents: dict[int, bytearray]) -> bool:
    """Compare the memory that a step can reach with `contents`, and bring those up to date."""
    kinds = 0
    for _, address, chunk in machine.read_reachable(position, position + 1):
        if chunk != contents.setdefault(address, chunk):
            kinds |= new_non_finite(contents[address], chunk)
            contents[address] = chunk
    return bool(kinds & NAN)


class Search:
    """Finds the source of a NaN or an infinity by experiment, since no kernel says what it reads.

    A trial runs the steps before some position, makes every value finite, and runs on. The symptom goes away
    if its source lies before that position. It is the position of the step that makes the first NaN, or
    without such a step, something that the whole run leaves.
    """

    def __init__(
        self, rerun: Rerun, machine: Machine, start: dict[int, bytearray], symptom: int | Symptom
    ) -> None:
        self._rerun, self._machine, self._start, self._symptom = rerun, machine, start, symptom
        self.stop = symptom if isinstance(symptom, int) else len(machine.steps)

    def _make_finite(self, kinds: int) -> None:
        for address, chunk in _chunks(self._machine).items():
            if make_finite(chunk, kinds):
                upload(address, chunk)
        for tensor, _ in self._rerun.tensors:
            first, end = tensor.span()
            if is_walkable(tensor) and scan_tensor(None, data := download(first, end - first), tensor, kinds):
                upload(first, data)

    def _run(self, first: int, stop: int) -> None:
        if fault := self._machine.run(first, stop):
            raise fault

    def first_cure(self) -> int:
        """The first position at which a trial cures, or one past `stop`. The two ends are the likeliest."""
        if not self.is_cured(self.stop):
            return self.stop + 1
        return 0 if self.is_cured(0) else bisect.bisect_left(range(self.stop), True, 1, key=self.is_cured)

    def is_mask(self, cure: int) -> bool:
        """Whether a negative infinity is written as such, however small the declared tensors' numbers are.

        Untyped memory is not made small, since a kernel can hang on a descriptor that was changed.
        """
        is_negative = isinstance(self._symptom, Symptom) and self._symptom.kind == MINUS_INF
        return is_negative and not self.is_cured(cure, INF) and not self.is_cured(0, NON_FINITE | LARGE)

    def is_cured(self, position: int, kinds: int = NON_FINITE) -> bool:
        machine = self._machine
        for address, chunk in self._start.items():
            upload(address, chunk)
        self._run(0, position)
        self._make_finite(kinds)
        if isinstance(self._symptom, int):
            self._run(position, self.stop)
            contents = {at: chunk for _, at, chunk in machine.read_reachable(self.stop, self.stop + 1)}
            self._run(self.stop, self.stop + 1)
            return not _makes_a_nan(machine, self.stop, contents)
        old = {each.address: memoryview(download(each.address, each.size)) for each in machine.regions}
        self._run(position, self.stop)
        return self._symptom not in _symptoms(
            self._rerun,
            lambda each, first, end: bytes(old[each.address][first - each.address : end - each.address]),
            lambda each, first, end: download(first, end - first),
            [
                (each, each.address + offset)
                for each in machine.regions
                for offset in range(0, each.size, CHUNK)
            ],
            is_trial=True,
        )


def find_culprit(rerun: Rerun, look_for_nans: bool) -> Culprit:
    """Find the node to blame. A fault ends this process's use of the GPU."""
    with closing(rerun.machine()) as machine:
        start = _chunks(machine) if look_for_nans else {}
        contents = {address: bytearray(chunk) for address, chunk in start.items()}
        for address, chunk in contents.items():
            if mark_nans(chunk):
                upload(address, chunk)
        symptom: int | Symptom | None = None
        for position in range(len(machine.steps)):
            if machine.run(position, position + 1):
                return Culprit(position, f"The first node that faults is {title(rerun.flat[position])}.")
            if look_for_nans and _makes_a_nan(machine, position, contents):
                symptom = position
                break
        if look_for_nans and symptom is None:
            symptom = next(iter(_recorded_symptoms(rerun)), None)
        if symptom is None:
            trouble = "yields a NaN or faults" if look_for_nans else "faults"
            raise ReproError(f"No node {trouble} in this execution. Choose a --label or --node.")
        search = Search(rerun, machine, start, symptom)
        try:
            cure = search.first_cure()
            overflows = 0 < cure <= search.stop and search.is_cured(cure, INF | MINUS_INF)
            is_mask = overflows and search.is_mask(cure)
        except CudaError:  # a word that was made finite was no number
            if not isinstance(symptom, int):
                raise
            cure, overflows, is_mask = symptom + 1, False, False

    if isinstance(symptom, Symptom) and not 0 < cure <= search.stop:
        raise ReproError(
            f"There is {symptom}, but no node makes one from finite values. Try an earlier execution."
        )
    source = cure - 1 if cure else search.stop
    name = title(rerun.flat[source])
    if not overflows:
        cause = "" if cure else " It comes from a NaN or an infinity that was there before the execution."
        return Culprit(source, f"The first node that yields a NaN is {name}.{cause}")
    if is_mask:
        raise ReproError(
            f"No node yields a NaN or overflows. There is {symptom}, which {name} writes as a mask does."
        )
    result = f"a NaN in {title(rerun.flat[symptom])}" if isinstance(symptom, int) else symptom
    return Culprit(source, f"The node that overflows is {name}. Its infinity leads to {result}.")
