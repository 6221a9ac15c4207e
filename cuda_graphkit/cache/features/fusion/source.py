"""Writes the kernel for one group of steps.

Each thread computes a few elements of the results that have to be stored. It gets each operand either from
memory or, if an earlier step of the group has produced it, by computing that step at the position needed.
Results of different sizes go to different blocks. A thread stores only after all its loads.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cuda_graphkit.cache.features.fusion.indexing import Index, Variables, weighted_sum
from cuda_graphkit.interop.base import Region
from cuda_graphkit.interop.elementwise import COPY, ITEM_SIZES, Formula, Step, View

PREFIX = "graphkit_fused"
BLOCK, VECTOR_BYTES = 128, 16
# A smaller array is finished soonest if each element has a thread.
FEWEST_FOR_VECTORS = 1 << 16
MOST_VALUES_PER_ELEMENT, MOST_POINTERS, MOST_NAMED_STEPS = 192, 96, 12
STORED_AS = {"float16": "f16", "bfloat16": "bf16", "float32": "float", "float64": "double", "int32": "int"}
STORED_AS |= {"int64": "long long", "bool": "bool"}
PRELUDE = r"""
#define INLINE static __device__ __forceinline__
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };
template <class T, int N> struct alignas(sizeof(T) * N) Vector { T at[N]; };
template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(f16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
INLINE float widen(bf16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE f16 to_f16(float x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
INLINE bf16 to_bf16(float x) { bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
INLINE float round_f16(float x) { return widen(to_f16(x)); }
INLINE float round_bf16(float x) { return widen(to_bf16(x)); }
template <class T> INLINE T mad(T a, T b, T c) { return a * b + c; }
INLINE float mad(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double mad(double a, double b, double c) { return fma(a, b, c); }
template <class T> INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T greater(T a, T b) { return a < b ? b : a; }
"""
Positions = tuple[Index, ...]


class Unfusable(Exception):
    """One kernel cannot compute this group, though it may compute a shorter one."""


class Kernel(NamedTuple):
    """A fused kernel, its launch, and the memory that it touches. Groups of one form have the same source."""

    name: str
    source: str
    blocks: int
    pointers: list[int]
    reads: list[Region]
    writes: list[Region]


class ElementAccess(NamedTuple):
    """One element that each thread of a `branch` loads or stores, for the step with the number `step`."""

    branch: int
    pointer: str
    offset: Index
    span: Region
    step: int


def overlap(one: Region, other: Region) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def covers(writer: View, reader: View) -> bool:
    """Return whether every element of `reader` is known to be one of `writer`."""
    if writer == reader:
        return True
    (first, end), (start, stop) = writer.span(), reader.span()
    return writer.dtype == reader.dtype and writer.is_dense() and first <= start and stop <= end


def _is_16_bits(dtype: str) -> bool:
    return ITEM_SIZES[dtype] == 2


def _converted(text: str, dtype: str) -> str:
    return f"to_{STORED_AS[dtype]}({text})" if _is_16_bits(dtype) else f"({STORED_AS[dtype]})({text})"


def _vector_width(offset: Index, dtype: str, lanes: int) -> int:
    width = min(lanes, VECTOR_BYTES // ITEM_SIZES[dtype]) if offset.terms else 1
    while any(factor % width for _, factor in offset.terms):
        width //= 2
    return width


def _dense_strides(view: View) -> list[int]:
    """Return the strides that the view would have without gaps, with its axes in the same order."""
    strides, stride = [0] * len(view.shape), 1
    for axis in sorted(range(len(view.shape)), key=view.strides.__getitem__):
        strides[axis], stride = stride, stride * view.shape[axis]
    return strides


def _lanes_for(outputs: Sequence[View]) -> int:
    """Return how many adjacent elements each thread computes."""
    lanes = 1
    if outputs[0].size >= FEWEST_FOR_VECTORS:
        lanes = VECTOR_BYTES // max(2, *(ITEM_SIZES[each.dtype] for each in outputs))
    rows = [each.size if each.is_dense() else _innermost_size(each) for each in outputs]
    while any(row % lanes for row in rows):
        lanes //= 2
    return lanes


def _innermost_size(view: View) -> int:
    return min((stride, size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1)[1]


class KernelWriter:
    """Writes the kernel that stores the results of the steps with the numbers in `stored`.

    `expressions` has the one to use for each formula. `kernel` raises Unfusable if threads could race.
    """

    def __init__(
        self, steps: Sequence[Step], stored: Sequence[int], expressions: Mapping[Formula, str]
    ) -> None:
        self.steps, self.expressions, self._stored = steps, expressions, stored
        self.pointers: dict[tuple[int, str], str] = {}  # the parameters, by address and dtype
        self.loads: list[ElementAccess] = []
        self.stores: list[ElementAccess] = []

    def kernel(self) -> Kernel:
        by_size: dict[int, list[int]] = {}
        for number in self._stored:
            by_size.setdefault(self.steps[number].output.size, []).append(number)
        body, blocks = "", 0
        for numbers in by_size.values():
            branch = Branch(self, blocks, numbers)
            blocks += -(-branch.threads // BLOCK)
            lines = "".join(f"        {line}\n" for line in branch.lines)
            body += f"    if (blockIdx.x < {blocks}u) {{\n{lines}        return;\n    }}\n"
        if not blocks or len(self.pointers) > MOST_POINTERS or self._could_race():
            raise Unfusable
        name = "_".join([PREFIX, *(each.name for each in self.steps[:MOST_NAMED_STEPS])])
        parameters = ", ".join(f"{STORED_AS[dtype]}* {each}" for (_, dtype), each in self.pointers.items())
        source = f'{PRELUDE}\nextern "C" __global__ void {name}({parameters}) {{\n{body}}}\n'
        reads, writes = ([*{each.span for each in accesses}] for accesses in (self.loads, self.stores))
        return Kernel(name, source, blocks, [address for address, _ in self.pointers], reads, writes)

    def pointer_to(self, view: View) -> tuple[str, int]:
        """Return a parameter that is aligned for vectors, and the offset of the view from it."""
        address, rest = view.address - view.address % VECTOR_BYTES, view.address % VECTOR_BYTES
        if rest % ITEM_SIZES[view.dtype]:
            raise Unfusable
        name = self.pointers.setdefault((address, view.dtype), f"p{len(self.pointers)}")
        return name, rest // ITEM_SIZES[view.dtype]

    def producer_of(self, view: View, reader: int) -> int | None:
        """Return the step before `reader` that has written all of `view`, or None if none has touched it."""
        for number in reversed(range(reader)):
            output = self.steps[number].output
            if output.storage == view.storage and overlap(output.span(), view.span()):
                if not covers(output, view):
                    raise Unfusable
                return number
        return None

    def _could_race(self) -> bool:
        """Memory that is stored may be loaded only by the same thread, and for a step that comes no later."""
        spans = {each.step: each.span for each in self.stores}
        if any(overlap(one, spans[other]) for step, one in spans.items() for other in spans if other < step):
            return True
        own = {(*each[:3], each.step) for each in self.stores}
        return any(
            step < load.step or (*load[:3], step) not in own
            for load in self.loads
            for step, span in spans.items()
            if overlap(load.span, span)
        )


class Branch:
    """The `lines` for the blocks from `first_block` on, which store the results of one size."""

    def __init__(self, writer: KernelWriter, first_block: int, stored: Sequence[int]) -> None:
        self._writer, self._id = writer, first_block
        self.lines: list[str] = []
        self._variables = Variables(self.lines)
        self._values: dict[object, str] = {}  # the names of those that the thread has, by what they are
        outputs = [writer.steps[number].output for number in stored]
        size, self._lanes = outputs[0].size, _lanes_for(outputs)
        # A thread whose vectors are short does two, so that enough loads are in flight.
        is_short = self._lanes * max(ITEM_SIZES[each.dtype] for each in outputs) < VECTOR_BYTES
        self._parts = (
            2 if is_short and size >= 16 * FEWEST_FOR_VECTORS and size % (2 * self._lanes) == 0 else 1
        )
        self.threads = size // (self._lanes * self._parts)
        thread = self._variables.define(
            f"(blockIdx.x - {first_block}u) * {BLOCK}u + threadIdx.x", self.threads - 1
        )
        self.lines.append(f"if ({thread} >= {self.threads}u) return;")
        stores = [
            line
            for number in stored
            for part in range(self._parts)
            for line in self._stores(
                number, weighted_sum([(thread, self._lanes)], part * size // self._parts)
            )
        ]
        self.lines += stores

    def _stores(self, number: int, first: Index) -> list[str]:
        """Compute a step's result from the element `first` on. Return the lines that store its lanes."""
        view = self._writer.steps[number].output
        (pointer, start), values, offsets = self._writer.pointer_to(view), [], []
        for lane in range(self._lanes):
            element = weighted_sum([(first, 1)], lane)
            positions = self._variables.unravel(element, view.shape, _dense_strides(view))
            values.append(self._result(number, positions))
            offsets.append(self._variables.offset(positions, view.strides, start))
        self._writer.stores += (
            ElementAccess(self._id, pointer, each, view.span(), number) for each in offsets
        )
        are_adjacent = all(each == weighted_sum([(offsets[0], 1)], lane) for lane, each in enumerate(offsets))
        width = _vector_width(offsets[0], view.dtype, self._lanes) if are_adjacent else 1
        if width == 1 or offsets[0].constant % width:
            return [f"{pointer}[{offset}] = {value};" for offset, value in zip(offsets, values, strict=True)]
        vector = f"Vector<{STORED_AS[view.dtype]}, {width}>"
        pieces = ((offsets[at], ", ".join(values[at : at + width])) for at in range(0, self._lanes, width))
        return [f"*({vector}*)({pointer} + ({at})) = {vector}{{{{{lanes}}}}};" for at, lanes in pieces]

    def _named(self, key: object, text: str) -> str:
        if key not in self._values:
            if len(self._values) >= MOST_VALUES_PER_ELEMENT * self._lanes * self._parts:
                raise Unfusable
            self._values[key] = f"v{len(self._values)}"
            self.lines.append(f"auto {self._values[key]} = {text};")
        return self._values[key]

    def _result(self, number: int, positions: Positions) -> str:
        """Return the name of one element of a step's result, rounded to its dtype."""
        if (number, positions) in self._values:
            return self._values[number, positions]
        step = self._writer.steps[number]
        text = self._computed(number, positions) if step.axis is None else self._joined(number, positions)
        return self._named((number, positions), text)

    def _computed(self, number: int, positions: Positions) -> str:
        step = self._writer.steps[number]
        common, expression = step.formula.common, self._writer.expressions[step.formula]
        operands = [self._operand(number, each, positions) for each in step.operands]
        if expression == COPY and step.operands[0].dtype == step.output.dtype:
            return operands[0]
        widened = [
            f"widen({name if view.dtype == common else _converted(f'widen({name})', common)})"
            for name, view in zip(operands, step.operands, strict=True)
        ]
        computed_in = "(float)" if _is_16_bits(common) else f"({STORED_AS[common]})"
        functions = {
            "T": computed_in,
            "R": f"round_{STORED_AS[common]}" if _is_16_bits(common) else computed_in,
        }
        expression = re.sub(r"\b([TR])(?=\()", lambda match: functions[match[1]], expression)
        text = expression.format(*widened, index=f"({positions[-1] if positions else 0})")
        if step.output.dtype not in (common, "bool"):  # An operator that works in place rounds twice.
            text = f"widen({_converted(text, common)})"
        return _converted(text, step.output.dtype)

    def _joined(self, number: int, positions: Positions) -> str:
        """Take an element from every piece, at a position that is clamped to it, and then choose."""
        step, start, text = self._writer.steps[number], 0, ""
        assert step.axis is not None
        position = positions[step.axis]
        for piece in step.operands:
            last = piece.shape[step.axis] - 1
            clamped = f"lesser(greater({position}, {start}u), {start + last}u) - {start}u"
            inner = (
                *positions[: step.axis],
                self._variables.define(clamped, last),
                *positions[step.axis + 1 :],
            )
            value = self._operand(number, piece, inner)
            text = f"{position} >= {start}u ? {value} : {text}" if text else value
            start += last + 1
        return text

    def _operand(self, reader: int, view: View, positions: Positions) -> str:
        own = positions[len(positions) - len(view.shape) :]
        own = tuple(each if size > 1 else Index() for each, size in zip(own, view.shape, strict=True))
        if (producer := self._writer.producer_of(view, reader)) is None:
            return self._load(reader, view, own)
        output = self._writer.steps[producer].output
        if output != view:
            start = (view.address - output.address) // ITEM_SIZES[view.dtype]
            own = self._variables.unravel(
                self._variables.offset(own, view.strides, start), output.shape, output.strides
            )
        return self._result(producer, own)

    def _load(self, reader: int, view: View, positions: Positions) -> str:
        pointer, start = self._writer.pointer_to(view)
        offset = self._variables.offset(positions, view.strides, start)
        self._writer.loads.append(ElementAccess(self._id, pointer, offset, view.span(), reader))
        if (width := _vector_width(offset, view.dtype, self._lanes)) == 1:
            return self._named((pointer, offset), f"{pointer}[{offset}]")
        # An aligned vector may reach beyond the array, but never beyond its allocation.
        lane = offset.constant % width
        first = Index(offset.constant - lane, offset.terms)
        vector = f"*(Vector<{STORED_AS[view.dtype]}, {width}>*)({pointer} + ({first}))"
        return f"{self._named((pointer, first, width), vector)}.at[{lane}]"
