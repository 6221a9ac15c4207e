"""Detects jobs with several ranks, in which no rank may repeat or skip a collective by itself."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable

from cuda_graphkit.interop.base import Uncacheable

COMMUNICATES = Uncacheable(
    "it communicates with other ranks, which could not all be made to capture the same call",
    "Wrap the collective in gk.eager, or graph the modules on either side of it",
)
# MPI and CuPy's NCCL keep no list of their communicators, so an import is taken to mean that one exists.
COMMUNICATING_MODULES = ("mpi4py.MPI", "cupy_backends.cuda.libs.nccl", "nccl")
# A backward pass counts too, since it can communicate from hooks in compiled code.
COMMUNICATING_NAMES = re.compile(
    r"all_?(reduce|gather|to_?all)|reduce_?scatter|c10d|nccl|process_group|default_group|run_backward"
    r"|^(broadcast|bcast|barrier|i?send|i?recv|sendrecv|comm\w{0,7})$",
    re.IGNORECASE,
)


def has_other_ranks() -> bool:
    """Return whether the process may belong to a group of more than one rank."""
    group = sys.modules.get("torch.distributed")
    if group is not None and group.is_available() and group.is_initialized():
        return bool(group.get_world_size() > 1)
    return any(name in sys.modules for name in COMMUNICATING_MODULES)


def has_native_threads() -> bool:
    """Return whether a process group may use the GPU from threads that Python does not list, like Gloo."""
    group = sys.modules.get("torch.distributed")
    return has_other_ranks() or (group is not None and group.is_available() and group.is_initialized())


def may_communicate(code_names: Iterable[str]) -> bool:
    """Return whether code that mentions these names may have run a collective. It errs towards True."""
    return has_other_ranks() and any(map(COMMUNICATING_NAMES.search, code_names))
