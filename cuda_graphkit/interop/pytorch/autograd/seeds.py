"""Moves the dropout seeds of memory-efficient attention to where its backward pass looks for them.

That operator saves its seed and offset on the host when it runs eagerly, and on the device under capture. Its
backward pass makes the same choice, and so reads the wrong kind of address if only one of the two passes is
captured. Therefore a tape hands the seeds over on the host outside a capture.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction

from cuda_graphkit.interop._intercept import intercept
from cuda_graphkit.interop.base import Uncacheable
from cuda_graphkit.interop.pytorch.autograd.saved import Saved, latest_node_number
from cuda_graphkit.interop.pytorch.release import RELEASE

# Without dropout the seeds are never read, and later releases always put those on the device.
UNUSED_SEEDS_CHANGE_DEVICE = RELEASE < (2, 14)
ATTENTION = frozenset({"ScaledDotProductEfficientAttentionBackward0", "EfficientAttentionBackward0"})
OUT_OF_REACH = (
    "it keeps the seed of an attention's dropout where the backward pass could not read it",
    "Run backward inside the function",
)


def _could_be_seed(tensor: Any) -> bool:
    return tensor.dtype == torch.int64 and not tensor.shape


def _describe(describe: Callable[[Any], Any], numbers: set[int], tensor: Any) -> Any:
    numbers.add(latest_node_number())
    return None if _could_be_seed(tensor) else describe(tensor)


class AttentionSeeds:
    """Finds the seeds that are saved during one capture."""

    def __init__(self) -> None:
        self.in_checkpoints: set[int] = set()  # the numbers of the nodes whose tensors a checkpoint has taken

    def record(self, stack: ExitStack) -> None:
        intercept(stack, torch.utils.checkpoint, "_CheckpointFrame", self._make_frame)

    def _make_frame(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Exempt seeds from a checkpoint's test that its second run saves the same kinds of tensor."""
        frame = make(*args, **kwargs)
        frame.metadata_fn = partial(_describe, frame.metadata_fn, self.in_checkpoints)
        return frame

    def mark(self, nodes: Iterable[Any], saved: Sequence[Saved]) -> None:
        """Mark the seeds among all that the tape has `saved`. Raises Uncacheable if one is held elsewhere."""
        by_node: defaultdict[int, list[Saved]] = defaultdict(list)
        for each in saved:
            if _could_be_seed(each) and each.device.type != "cpu":
                by_node[each.node_number].append(each)
        for node in nodes:
            seeds = by_node.get(node._sequence_nr(), [])
            # A custom function may call the attention's two operators itself, as xFormers does.
            if isinstance(node, BackwardCFunction) and len(seeds) + _seeds_in_attributes(node) >= 2:
                raise Uncacheable(*OUT_OF_REACH)
            # A checkpoint makes its seeds anew, in the backward pass.
            if node.name() in ATTENTION and node._sequence_nr() not in self.in_checkpoints:
                has_dropout = node._saved_dropout_p > 0
                if has_dropout and len(seeds) < 2:
                    raise Uncacheable(*OUT_OF_REACH)
                for seed in seeds[:2] if has_dropout or UNUSED_SEEDS_CHANGE_DEVICE else ():
                    seed.is_seed, seed.is_read_on_host = True, has_dropout


def _seeds_in_attributes(context: Any) -> int:
    held = [each if isinstance(each, tuple | list) else [each] for each in vars(context).values()]
    tensors = (each for values in held for each in values if isinstance(each, torch.Tensor))
    return sum(each.device.type != "cpu" and _could_be_seed(each) for each in tensors)
