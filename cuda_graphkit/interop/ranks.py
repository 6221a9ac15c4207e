"""Whether this process is one of several ranks, which must all run the same collectives equally often."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from cuda_graphkit.interop.base import Uncacheable

COMMUNICATES = Uncacheable(
    "it communicates with other ranks, which could not all be made to capture the same call",
    "Wrap the collective in gk.eager, or graph the modules on either side of it",
)
# MPI and CuPy's NCCL keep no list of their communicators, so to have imported them counts.
COMMUNICATING_MODULES = ("mpi4py.MPI", "cupy_backends.cuda.libs.nccl", "nccl")
# A backward pass counts too, since it can communicate from hooks in compiled code.
COMMUNICATING_NAMES = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_?scatter|c10d|nccl|process_group|default_group|run_backward"
    r"|^(broadcast|bcast|barrier|i?send|i?recv|sendrecv|comm\w{0,7})$",
    re.IGNORECASE,
)


def has_other_ranks() -> bool:
    """Whether the process may belong to a group of more than one rank."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return bool(group.get_world_size() > 1)
    return any(name in sys.modules for name in COMMUNICATING_MODULES)


def has_native_threads() -> bool:
    """Whether a process group may be using the GPU from threads that Python does not list, as Gloo does."""
    group = sys.modules.get("torch.distributed")
    return has_other_ranks() or (group is not None and group.is_available() and group.is_initialized())


def may_communicate(code_names: Iterable[str]) -> bool:
    """Whether code that mentions these names may have run a collective. It errs towards True."""
    return has_other_ranks() and any(map(COMMUNICATING_NAMES.search, code_names))
