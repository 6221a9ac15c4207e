"""Keeps collectives out of graphs when a job has more than one rank.

Each rank's cache decides by itself when to warm up, capture or evict. NCCL requires all ranks to capture a
collective or none, and a call that one rank ran twice would pair with the wrong call of its peers. So the
warm-up looks for collectives, and a call that has one is neither captured nor repeated. One inside a marked
function runs between the graphs, once in each call, and does not count.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from types import FrameType

import torch

from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.ranks import COMMUNICATES

# Whatever a call enters in these modules counts as a collective, unless it is named like a query.
DISTRIBUTED_MODULE = re.compile(r"torch\.(nn\.parallel\.distributed|distributed(?!.*checkpoint))")
QUERY = re.compile(r"_?(get|is)_\w+|WORLD|size|ndim|shape|__(getitem|hash|eq)__")
# ProcessGroup's methods and the operators' namespaces. Their calls cannot be traced, so a mention counts.
COMPILED_NAMES = re.compile(
    r"_?(all(reduce|gather|toall)\w*|reduce_scatter_base|c10d(_functional\w*)?)|symm_mem"
)


def world_size() -> int:
    distributed = torch.distributed
    has_group = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if has_group else 0


def _is_distributed(frame: FrameType | None) -> bool:
    return frame is not None and bool(DISTRIBUTED_MODULE.match(str(frame.f_globals.get("__name__"))))


def refusal_for_frame(frame: FrameType) -> Uncacheable | None:
    """Refuse a collective in the frame of a PyTorch function, or of one that torch.compile generated."""
    code = frame.f_code
    if not _is_distributed(frame):
        return refusal_for_names(code.co_names)
    is_entry = not _is_distributed(frame.f_back)
    return COMMUNICATES if is_entry and not QUERY.fullmatch(code.co_name) and world_size() > 1 else None


def refusal_for_names(names: Collection[str]) -> Uncacheable | None:
    return COMMUNICATES if world_size() > 1 and any(map(COMPILED_NAMES.fullmatch, names)) else None


def refuse_nccl_kernels(kernel_names: Collection[str]) -> None:
    """Raise Uncacheable if an extension has launched a collective, which only the graph shows."""
    if world_size() > 1 and any("nccl" in each for each in kernel_names):
        raise Uncacheable(COMMUNICATES.detail, COMMUNICATES.remedy)
