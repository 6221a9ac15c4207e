"""Declares a graph's tensors, and finds the nodes that use them."""

from __future__ import annotations

import bisect
import itertools
import operator
import re
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.document import Tid, Uid
from cuda_graphkit.document._addresses import addresses_in, first_byte
from cuda_graphkit.document._validate import block_problem
from cuda_graphkit.document.model import DTYPE_SIZES, Node, Port, Tensor
from cuda_graphkit.interop.base import ArrayInfo, AsArray, Uncacheable
from cuda_graphkit.interop.protocols import from_array_interface

TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
MX_BLOCK = 32


def describe(array: Any) -> ArrayInfo:
    rule = interop.rule_for(type(array))[0]
    if rule is None and "__cuda_array_interface__" in getattr(array, "__dict__", ()):
        rule = AsArray(from_array_interface)
    if not isinstance(rule, AsArray):
        raise TypeError(f"Expected a device array or a cuda.core Buffer, not a {type(array).__name__}.")
    try:
        return rule.describe(array)
    except Uncacheable as error:
        raise ValueError(f"This array cannot be declared: {error}.") from None


def _dtype_name(info: ArrayInfo) -> str:
    name = str(info.dtype)
    if typestr := re.fullmatch(r"[<|]([iufcb])\d+", name):
        name = "bool" if typestr[1] == "b" else f"{TYPESTR_KINDS[typestr[1]]}{8 * info.itemsize}"
    return name if DTYPE_SIZES.get(name) == info.itemsize else "opaque"


def declare(
    tensors: list[Tensor],
    info: ArrayInfo,
    name: Any = None,
    uid: Any = None,
    offsets: Any = None,
    dtype: Any = None,
    scale: Any = None,
    block_shape: Any = None,
) -> Tensor:
    """Add a tensor to a graph's list, whose length is the graph's one allocator of TIDs."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A tensor's name is a str or None, not a {type(name).__name__}.")
    if uid is not None:
        if not isinstance(uid, int) or isinstance(uid, bool | Tid):
            raise TypeError(f"A uid is an int of your choosing, not a {type(uid).__name__}.")
        if not -(2**63) <= uid < 2**63:
            raise ValueError("A uid must fit in a signed 64-bit integer.")
        if any(each.uid == uid for each in tensors):
            raise ValueError(f"Another tensor of this graph has uid {uid}. Give each its own, or none.")
    for parameter, linked in (("ragged_offset", offsets), ("block_scale", scale)):
        if linked is not None and not any(each is linked for each in tensors):
            raise ValueError(f"{parameter} must be a tensor that this graph's tensor() has returned.")
    if dtype is not None and DTYPE_SIZES.get(dtype) != info.itemsize:
        fitting = ", ".join(name for name, size in DTYPE_SIZES.items() if size == info.itemsize)
        raise ValueError(f"dtype must name a type of {info.itemsize} bytes ({fitting}), not {dtype!r}.")
    if scale is not None and block_shape is None:
        block_shape = [*[1] * (len(info.shape) - 1), MX_BLOCK]
    tensor = Tensor(
        tid=Tid(len(tensors) + 1),
        dtype=dtype or _dtype_name(info),
        itemsize=info.itemsize,
        shape=tuple(map(int, info.shape)),
        strides=tuple(map(int, info.byte_strides())),
        address=info.address,
        name=name,
        uid=None if uid is None else Uid(uid),
        uid_is_explicit=uid is not None,
        ragged_offset_tid=None if offsets is None else offsets.tid,
        block_scale_tid=None if scale is None else scale.tid,
        block_shape=tuple(map(operator.index, block_shape or ())),
    )
    if problem := block_problem(tensor, scale):
        raise ValueError(f"This array cannot be declared: {problem}.")
    tensor.__dict__.update(linked_offset=offsets, linked_scale=scale)
    tensors.append(tensor)
    return tensor


class PortFinder:
    def __init__(self, tensors: list[Tensor]) -> None:
        self.spans = sorted((*tensor.span(), index) for index, tensor in enumerate(tensors))
        self.reach = list(itertools.accumulate((end for _, end, _ in self.spans), max))
        self.tensors = tensors

    def _at(self, address: int) -> list[Tensor]:
        """The tensors that start at `address`, or failing that, those around it."""
        around = []
        position = bisect.bisect_left(self.spans, (address + 1,)) - 1
        while position >= 0 and self.reach[position] > address:
            if self.spans[position][1] > address:
                around.append(self.tensors[self.spans[position][2]])
            position -= 1
        return [tensor for tensor in around[::-1] if tensor.address == address] or around[::-1]

    def ports(self, node: Node) -> tuple[Port, ...]:
        uses: list[tuple[int, Any, int | None]] = []
        if node.copy:
            for side, role in ((node.copy.source, "source"), (node.copy.destination, "destination")):
                uses.append((first_byte(side), role, None))
        if node.fill:
            uses.append((node.fill.address, "destination", None))
        for index, argument in enumerate(node.kernel.arguments if node.kernel else ()):
            uses += [(word, "argument", index) for word in dict.fromkeys(addresses_in(argument))]
        return tuple(
            Port(tensor.tid, address - tensor.address, role, argument is not None, argument)
            for address, role, argument in uses
            for tensor in self._at(address)
        )
