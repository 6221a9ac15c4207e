"""Describes a call of an element-wise operator as a Step, and compares its formula with eager."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch

from cuda_graphkit.interop.elementwise import COPY, ITEM_SIZES, Formula, Step, View
from cuda_graphkit.interop.pytorch.operators.formulas import COPIES, FILLS, FORMULAS, PREDICATES
from cuda_graphkit.interop.pytorch.operators.schemas import tensors_in
from cuda_graphkit.interop.pytorch.plain_modes import plain_modes
from cuda_graphkit.interop.pytorch.tensors import PLAIN_TYPES

MOST_JOINED, LARGEST_SPAN = 8, 1 << 31
SAMPLE_SIZE, ROUNDS_IN_16_BITS = 1 << 17, 96
SPECIAL_VALUES = (0.0, -0.0, 1.0, -1.0, 0.5, 3.0, -3.0, math.inf, -math.inf, math.nan, 1e-40, 1e-7, 6e4, 3e38)


def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(tensor: Any) -> View:
    layout = tuple(tensor.shape), tuple(tensor.stride())
    return View(tensor.data_ptr(), *layout, _name_of(tensor.dtype), tensor.untyped_storage()._cdata)


def _is_supported(tensor: Any) -> bool:
    is_plain = type(tensor) in PLAIN_TYPES and tensor.is_cuda and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr():
        return False
    has_elements = _name_of(tensor.dtype) in ITEM_SIZES and 0 < tensor.numel() < LARGEST_SPAN
    return bool(has_elements and tensor.untyped_storage().nbytes() < LARGEST_SPAN)


def _literal(number: float) -> str:
    if isinstance(number, int):
        return f"(long long){number % 2**64}ULL"
    if math.isfinite(number):
        return f"({number.hex()})"
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', number))[0]}LL)"


class Operand(NamedTuple):
    """A tensor argument in a Check. One without axes takes a lesser part in choosing the result's dtype."""

    dtype: Any
    has_axes: bool


class Check(NamedTuple):
    """An operator with its arguments by name, which can be called on samples. `text` tells -0.0 from 0."""

    operator: Any
    arguments: tuple[tuple[str, Any], ...]
    text: str

    @classmethod
    def of(cls, operator: Any, given: dict[str, Any]) -> Check:
        has_any_axes = any(each.ndim for each in tensors_in([*given.values()]))
        arguments = tuple(
            (
                name,
                Operand(each.dtype, bool(each.ndim) or not has_any_axes) if torch.is_tensor(each) else each,
            )
            for name, each in given.items()
        )
        return cls(operator, arguments, repr(arguments))


def _convert(self: Any, dtype: Any) -> Any:
    return self.to(dtype)


def _by_name(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return {each.name: given.get(each.name, each.default_value) for each in declared}


def step_for(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Step | None:
    """Describe a call that has returned `result`, or return None if it cannot be fused."""
    namespace, _, name = operator._schema.name.partition("::")
    name = name.removesuffix("_")
    is_known = name in FORMULAS or name in COPIES or name in FILLS or name in ("cat", "arange")
    if namespace != "aten" or not is_known or not torch.is_tensor(result) or not _is_supported(result):
        return None
    given, output = _by_name(operator, args, kwargs), view_of(result)
    if any(each.is_out for each in operator._schema.arguments):
        return None
    if name in FILLS or name == "arange":
        return _generated(name, given, output, result.dtype)
    if not all(map(_is_supported, tensors_in([*given.values()]))):
        return None
    if name == "cat":
        pieces = tuple(map(view_of, given["tensors"]))
        is_plain = len(pieces) <= MOST_JOINED and all(each.dtype == output.dtype for each in pieces)
        formula = Formula((COPY,), output.dtype)
        return Step(name, formula, pieces, output, given["dim"] % result.ndim) if is_plain else None
    if name in COPIES:
        return _copy(name, given[COPIES[name]], result)
    return _computed(name, operator, given, result)


def _generated(name: str, given: dict[str, Any], output: View, dtype: Any) -> Step | None:
    if name == "arange":
        start, stride = given.get("start", 0), given.get("step", 1)
        if not (output.dtype.startswith("int") and type(start) is type(stride) is int):
            return None
        expression = f"{_literal(start)} + {_literal(stride)} * {{index}}"
    elif isinstance(number := given.get(str(FILLS[name]), FILLS[name]), int | float):
        expression = f"T({_literal(torch.full((), number, dtype=dtype, device='cpu').item())})"
    else:
        return None
    return Step(name, Formula((expression,), output.dtype), (), output)


def _copy(name: str, source: Any, result: Any) -> Step | None:
    if not torch.is_tensor(source):
        return None
    output = view_of(result.view(source.shape) if name == "reshape" else result)
    if source.dtype == result.dtype:
        return Step("copy", Formula((COPY,), output.dtype), (view_of(source),), output)
    check = Check.of(_convert, {"self": source, "dtype": result.dtype})
    return Step("cast", Formula((COPY,), output.dtype, check), (view_of(source),), output)


def _computed(name: str, operator: Any, given: dict[str, Any], result: Any) -> Step | None:
    entry = FORMULAS[name]
    if not torch.is_tensor(given.get("self", result)) and name != "where":
        return None
    if not all(isinstance(each, torch.Tensor | int | float | str | None) for each in given.values()):
        return None
    if (expressions := entry(given) if callable(entry) else entry) is None:
        return None
    tensors = {key: each for key, each in given.items() if torch.is_tensor(each)}
    numbers = {key: each for key, each in given.items() if isinstance(each, int | float)}
    fields = {key: f"{{{position}}}" for position, key in enumerate(tensors)}
    fields |= {key: f"T({_literal(each)})" for key, each in numbers.items()}
    fields |= {f"{key}_in_double": f"double({_literal(each)})" for key, each in numbers.items()}
    common = result.dtype
    if name in PREDICATES or (operator._schema.is_mutable and "other" in given):
        common = torch.result_type(given["self"], given.get("other", given["self"]))
    texts = tuple(
        each.format(**fields) for each in ([expressions] if isinstance(expressions, str) else expressions)
    )
    formula = Formula(texts, _name_of(common), Check.of(operator, given))
    return Step(name, formula, tuple(map(view_of, tensors.values())), view_of(result))


@functools.cache
def _host_sample(dtype: Any, position: int) -> Any:
    """Return the values of one operand. One of 16 bits has every value, and all special values meet."""
    generator = torch.Generator().manual_seed(position)
    options = {"generator": generator, "device": "cpu"}
    if not dtype.is_floating_point:
        bounds = (0, 2) if dtype is torch.bool else (-70_000, 70_000) if position == 0 else (-3, 4)
        return torch.randint(*bounds, (SAMPLE_SIZE,), **options).to(dtype)
    values = (torch.randn(SAMPLE_SIZE, dtype=torch.float64, **options) * 3).to(dtype)
    patterns = values[SAMPLE_SIZE // 2 :].view(torch.int16)
    patterns.copy_(torch.randperm(len(patterns), **options))  # Each 16-bit value comes equally often.
    count = len(SPECIAL_VALUES)
    choices = torch.arange(count**3, device="cpu") // count ** (position % 3) % count
    values[1 : count**3 + 1] = torch.tensor(SPECIAL_VALUES, dtype=torch.float64, device="cpu")[choices].to(
        dtype
    )
    return values


def sample_step(step: Step) -> Step:
    """Return `step` as it is for samples, at addresses that only have their alignment."""
    check = cast(Check, step.formula.check)
    operands = [each for _, each in check.arguments if isinstance(each, Operand)]
    views = [
        View(at << 32, (SAMPLE_SIZE,) * each.has_axes, (1,) * each.has_axes, _name_of(each.dtype), at)
        for at, each in enumerate(operands, 2)
    ]
    return Step(
        step.name, step.formula, tuple(views), View(1 << 32, (SAMPLE_SIZE,), (1,), step.output.dtype, 1)
    )


def _eager_result(check: Check, samples: Sequence[Any]) -> Any:
    copies = (each.clone() for each in samples)  # The operator may work in place.
    arguments = {name: next(copies) if isinstance(each, Operand) else each for name, each in check.arguments}
    declared = () if check.operator is _convert else check.operator._schema.arguments
    by_keyword = {each.name: arguments.pop(each.name) for each in declared if each.kwarg_only}
    return check.operator(*arguments.values(), **by_keyword)


def has_eagers_bits(step: Step, prepare: Callable[[Step], Callable[[], object]]) -> bool:
    """Compare the operator with a kernel of ours, for which `prepare` gives a launch on the current stream.

    A NaN may have any payload.
    """
    check = cast(Check, step.formula.check)
    operands = [each for _, each in check.arguments if isinstance(each, Operand)]
    with plain_modes():
        arrays = [_host_sample(each.dtype, position).cuda() for position, each in enumerate(operands)]
        samples = [array if each.has_axes else array[0] for array, each in zip(arrays, operands, strict=True)]
        wanted = _eager_result(check, samples)
        if wanted.shape != (SAMPLE_SIZE,) or _name_of(wanted.dtype) != step.output.dtype:
            return False
        found, agrees = torch.empty_like(wanted), torch.ones_like(wanted, dtype=torch.bool)
        launch = prepare(Step(step.name, step.formula, tuple(map(view_of, samples)), view_of(found)))
        # Rounding to 16 bits hides nearly all differences in a float's last bit, so it takes more pairs.
        is_hidden = len(samples) > 1 and ITEM_SIZES[step.output.dtype] == 2
        for _ in range(ROUNDS_IN_16_BITS if is_hidden else 1):
            launch()
            bits = (found.view(torch.uint8) == wanted.view(torch.uint8)).view(SAMPLE_SIZE, -1)
            agrees &= bits.all(1) | (found.isnan() & wanted.isnan())
            for shift, array in enumerate(arrays, 1):  # Ordinary numbers stay in their half.
                array.copy_(array.view(2, -1).roll(shift, 1).flatten())
            wanted = _eager_result(check, samples)
        return bool(agrees.all())
