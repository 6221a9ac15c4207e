"""Finds the tensors that an operator writes to.

A schema cannot be trusted by itself: batch norm updates its statistics without saying so. So an operator is
taken to write to all of its arguments, unless it is of a kind whose schemas are complete.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

COMPLETE_TAGS = frozenset({"core", "pointwise", "reduction"})
HIDES_WRITES = ("batch_norm", "instance_norm", "rrelu")
# Common operators without such a tag. Inference mode shows the composite ones whole.
COMPLETE_NAMES = frozenset(
    """
    _addmm_activation _efficient_attention_forward _flash_attention_forward _fused_rms_norm
    _fused_rms_norm_backward _log_softmax_backward_data _native_multi_head_attention
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward _softmax_backward_data
    adaptive_avg_pool2d addmv baddbmm contiguous conv1d conv2d conv3d dot dropout einsum gelu_backward
    group_norm hardswish_backward index_add index_copy layer_norm linear log_softmax masked_fill matmul
    max_pool2d mse_loss mse_loss_backward mv native_dropout_backward nll_loss_backward nll_loss_forward pad
    reshape rms_norm roll scaled_dot_product_attention select_backward slice_backward softmax stack to tril
    triu type_as upsample_bilinear2d upsample_nearest2d
    """.split()  # noqa: SIM905
)


class Writes(NamedTuple):
    """The arguments that an operator writes to, by position and name. An unknown one may touch anything."""

    name: str
    is_known: bool
    written: frozenset[int | str] | None  # None: all of them

    def includes(self, place: int | str) -> bool:
        return self.written is None or place in self.written


def _has_complete_schemas(name: str) -> bool:
    if any(part in name for part in HIDES_WRITES):
        return False
    # `add_` and `_foreach_add` are as plain as `add`.
    plain = name.removeprefix("_foreach_").removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None)
    overloads = [] if packet is None else [getattr(packet, each) for each in packet.overloads()]
    return plain in COMPLETE_NAMES or any(
        tag.name in COMPLETE_TAGS for each in overloads for tag in each.tags
    )


@functools.cache
def writes_of(operator: Any) -> Writes:
    schema = operator._schema
    namespace, _, name = schema.name.partition("::")
    if namespace != "aten" or not _has_complete_schemas(name):
        return Writes(schema.name, namespace == "aten", None)
    written = [
        (position, each.name)
        for position, each in enumerate(schema.arguments)
        if each.alias_info is not None and each.alias_info.is_write
    ]
    return Writes(schema.name, True, frozenset(place for pair in written for place in pair))


def tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
