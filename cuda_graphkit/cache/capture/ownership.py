"""Makes sure that the memory and the code that a graph uses are not freed while it can be launched.

The guards show that the call's own arrays are alive before a replay. Anything else is held by the graph's
resources, or tested before each launch. If neither is possible, the graph is refused.
"""

from __future__ import annotations

import functools

from cuda_graphkit._driver import calls
from cuda_graphkit._driver.api import buffer_id
from cuda_graphkit.cache.memory.regions import Regions
from cuda_graphkit.cache.memory.resources import GraphResources
from cuda_graphkit.cache.replay.arrays import storage_of
from cuda_graphkit.cache.replay.steps import Steps
from cuda_graphkit.cache.state.ignored_objects import snapshot_of
from cuda_graphkit.cache.state.integers import held_integers
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.snapshot import Snapshot
from cuda_graphkit.cache.trace.tracer import Tracer
from cuda_graphkit.graph._contents import Contents
from cuda_graphkit.interop.base import Region, Uncacheable, Usage

PAGEABLE = 0


def _memory_of(record: Record) -> Region:
    return storage_of(record.value) if record.words else record.span()


class Ownership:
    """Accounts for each address in one captured graph."""

    def __init__(
        self, tracer: Tracer, contents: Contents, resources: GraphResources, keep_alive: tuple[object, ...]
    ) -> None:
        self.tracer, self.contents, self.resources = tracer, contents, resources
        self.snapshots: list[Snapshot] = [
            tracer.snapshot,
            tracer.ignored_state,
            snapshot_of(list(keep_alive)),
        ]
        self.arrays = [(record, _memory_of(record)) for each in self.snapshots for record in each.arrays]
        self.pinned: list[Record] = []  # the host arrays whose address the graph has
        self._words = contents.sorted_words
        resources.kept += keep_alive

    @functools.cached_property
    def _held_integers(self) -> set[int]:
        """The call's integers. The caller keeps any address among them valid, as for an eager call."""
        return held_integers(self.tracer.call, *self.snapshots)

    def secure(self, steps: Steps) -> None:
        """Keep alive what the graph uses, or add a precondition. Raises Uncacheable if neither is safe."""
        snapshot, resources = self.tracer.snapshot, self.resources
        for record, region in self.arrays:
            is_guarded = snapshot.record_of(record.value) is record
            if not (is_guarded and record.words) and self.contents.may_use(*region):
                resources.kept.append(record.value)
                self.pinned += [record] * is_guarded
        known = Regions([*resources.temporaries, *(region for _, region in self.arrays)])
        self._secure_host_copies(known, steps)
        self._secure_kernels()

        unknown = {word for word in self._words if word not in known}
        unknown -= self._held_integers if unknown else set()
        unexplained_addresses = unknown & self.contents.addresses
        usage = Usage(
            {kernel.name for kernel in self.contents.kernels},
            snapshot.names,
            snapshot.packages,
            self._words,
            unexplained_addresses,
            [
                *(region[0] for _, region in self.arrays),
                *(self._held_integers if unexplained_addresses else ()),
            ],
        )
        for scope in resources.scopes.values():
            steps.preconditions += scope.secure(usage)
        cached = Regions(region for scope in resources.scopes.values() for region in scope.cached_regions())
        allocations = {buffer_id(word): word for word in unknown if word not in cached}
        if to_check := [(word, number) for number, word in allocations.items() if number]:
            steps.preconditions.append(functools.partial(_are_still_allocated, to_check))

    def _secure_host_copies(self, known: Regions, steps: Steps) -> None:
        for address in self.contents.copied:
            if (
                address in self.resources.temporaries
                or (kind := calls.memory_type(address)) == calls.DEVICE_MEMORY
            ):
                continue
            if address not in known and address not in self._held_integers:
                raise Uncacheable(
                    "it copies to or from host memory that may not outlive the call",
                    "Pass the host buffer as an argument, or name it in keep_alive",
                )
            steps.waits |= kind == PAGEABLE
            if kind == PAGEABLE and address in self.contents.only_copied_from:
                self._refuse_if_rewritten(address)

    def _refuse_if_rewritten(self, address: int) -> None:
        """Refuse a source that may be rewritten: eager reads it at once, and a graph after the call."""
        if not self.tracer.trace.may_write_buffers:
            return
        for record in self.pinned:
            if record.span()[0] <= address < record.span()[1]:
                raise Uncacheable(
                    f"it copies `{record.path}` to the device, and may write to it before the graph reads it",
                    "Use a NumPy array and the default `check`, under which writes are seen",
                )

    def _secure_kernels(self) -> None:
        records = (record for each in self.snapshots for record in each.records.values())
        owners = [
            *self.tracer.kernel_owners,
            *(record.value for record in records if record.rule.owns_kernels),
        ]
        if self.tracer.has_loaded_kernels and not owners:
            raise Uncacheable(
                "it loads a kernel that does not outlive the call", "Load it outside the function"
            )
        self.resources.kept += owners


def _are_still_allocated(allocations: list[tuple[int, int]]) -> bool:
    return all(buffer_id(address) == number for address, number in allocations)
