"""Memory-efficient attention saves its dropout's seed and offset on the host, but on the device if captured.

Its backward pass makes the same choice, and reads the wrong kind of address if only one of the two passes
is captured. So whatever runs outside a capture gets them on the host.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.pytorch.autograd.saved import Packed, Saved, saved_by

ATTENTION = frozenset({"ScaledDotProductEfficientAttentionBackward0", "EfficientAttentionBackward0"})
OUT_OF_REACH = Uncacheable(
    "it keeps the seed of an attention's dropout where the backward pass could not read it",
    "Run backward inside the function",
)
SHOWS_HOLDERS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
NOT_SHOWN = Uncacheable(
    "it has memory-efficient attention, and this PyTorch does not show where that keeps its seed",
    "Upgrade PyTorch, or run backward inside the function",
)


def mark_seeds(nodes: Iterable[Any], saved: Sequence[Saved]) -> None:
    """`saved` is all that the tape's hooks have packed."""
    checkpoints: set[Any] = set()
    for node in nodes:
        if isinstance(node, BackwardCFunction):
            if _may_hold_seeds(node, saved):
                raise OUT_OF_REACH
            checkpoints.update(map(_checkpoint_of, node._raw_saved_tensors if SHOWS_HOLDERS else ()))
        if node.name() not in ATTENTION:
            continue
        if not SHOWS_HOLDERS:
            raise NOT_SHOWN
        has_dropout = node._saved_dropout_p > 0
        for slot in node._raw_saved_philox_seed, node._raw_saved_philox_offset:
            if isinstance(slot.data, Packed):
                slot.data.saved.is_seed, slot.data.saved.is_read_on_host = True, has_dropout
            elif (frame := _checkpoint_of(slot)) is not None:  # which makes them anew
                checkpoints.add(frame)
            elif has_dropout:
                raise OUT_OF_REACH
    for frame in checkpoints - {None}:
        _let_seeds_move(frame)


def _checkpoint_of(slot: Any) -> Any:
    """The record of the checkpoint that has taken this saved tensor, if one has."""
    is_taken = type(getattr(slot, "data", None)).__module__ == "torch.utils.checkpoint"
    return inspect.getclosurevars(slot.unpack_hook).nonlocals["frame"] if is_taken else None


def _could_be_seed(shape: Any, dtype: Any) -> bool:
    return dtype == torch.int64 and not shape


def _without_a_seeds_device(facts: dict[str, Any]) -> dict[str, Any]:
    return {**facts, "device": None} if _could_be_seed(facts["shape"], facts["dtype"]) else facts


def _let_seeds_move(frame: Any) -> None:
    """A checkpoint makes sure that its second run saves the same kinds of tensor as its first."""
    describe = frame.metadata_fn
    if any(frame.x_metadatas):  # they are None if the user has turned that off
        frame.x_metadatas[:] = map(_without_a_seeds_device, frame.x_metadatas)
        frame.metadata_fn = lambda tensor: _without_a_seeds_device(describe(tensor))


def _may_hold_seeds(context: Any, saved: Sequence[Saved]) -> bool:
    """A custom function may call the attention's two operators itself, as xFormers does."""
    held: list[Any] = list(saved_by(context) if SHOWS_HOLDERS else saved)
    for attribute in vars(context).values():
        values = attribute if isinstance(attribute, tuple | list) else [attribute]
        held += [each for each in values if isinstance(each, torch.Tensor)]
    return sum(each.device.type != "cpu" and _could_be_seed(each.shape, each.dtype) for each in held) >= 2
