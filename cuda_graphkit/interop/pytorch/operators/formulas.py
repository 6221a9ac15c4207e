"""The formula of each element-wise operator, written to round wherever PyTorch's own kernel does.

The compiler contracts nothing in our kernels, so `mad` stands wherever it contracts a product and a sum in
PyTorch's. Where releases or dtypes differ there are several expressions, and a comparison with the installed
PyTorch chooses. The names in braces are those of the operator's schema. interop/elementwise.py has the rest
of the notation. In-place operators share their entry.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

Expressions = str | tuple[str, ...] | None
Arguments = Mapping[str, Any]

HALF_ROOT_2 = "T(0.70710678118654752440)"
GAUSSIAN = "(exp(T(-0.5) * {self} * {self}) * T(0.39894228040143267794))"
ERF_PLUS_1 = f"(T(1) + erf({{self}} * {HALF_ROOT_2}))"
SIGMOID = "(T(1) / (T(1) + exp(-{self})))"
CUBIC = "mad(T(0.044715), {self} * {self} * {self}, {self})"
RELU6_OF_SHIFTED = "lesser(greater({self} + T(3), T(0)), T(6))"
POWERS: dict[float, Expressions] = {
    2: "{self} * {self}",
    3: ("R({self} * {self}) * {self}", "{self} * {self} * {self}"),
    0.5: "sqrt({self})",
    -0.5: "rsqrt({self})",
    -1: "T(1) / {self}",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _is_number(value: object) -> bool:
    return not isinstance(value, torch.Tensor)


def _divide(given: Arguments) -> Expressions:
    if given.get("rounding_mode") is not None:
        return None
    if not _is_number(given["other"]):
        return "{self} / {other}"
    return "{self} * T(1.0 / {other_in_double})", "{self} * (T(1) / {other})"


def _clamp(lower: str | None, upper: str | None) -> Callable[[Arguments], Expressions]:
    def expression(given: Arguments) -> Expressions:
        text = "{self}"
        for name, function in ((lower, "max"), (upper, "min")):
            if name is not None and (bound := given[name]) is not None:
                if not _is_number(bound):
                    return None
                text = f"{function}({text}, {{{name}}})"
        return f"{{self}} != {{self}} ? {{self}} : {text}"

    return expression


def _gelu(given: Arguments) -> Expressions:
    if given["approximate"] == "none":
        return f"{{self}} * T(0.5) * {ERF_PLUS_1}"
    return f"T(0.5) * {{self}} * (T(1) + tanh(T(0.79788456080286535588) * {CUBIC}))"


def _gelu_backward(given: Arguments) -> Expressions:
    sums = (
        f"mad({{self}}, {GAUSSIAN}, T(0.5) * {ERF_PLUS_1})",
        f"mad(T(0.5), {ERF_PLUS_1}, {{self}} * {GAUSSIAN})",
    )
    return tuple(f"{{grad_output}} * {each}" for each in sums) if given["approximate"] == "none" else None


def _unless_nan(function: str) -> str:
    return "{self} != {self} ? {self} : {other} != {other} ? {other} : " + function + "({self}, {other})"


FORMULAS: dict[str, Expressions | Callable[[Arguments], Expressions]] = {
    "add": "mad({alpha}, {other}, {self})",
    "sub": "mad(-{alpha}, {other}, {self})",
    "rsub": "mad(-{alpha}, {self}, {other})",
    "mul": "{self} * {other}",
    "div": _divide,
    "neg": "-{self}",
    "abs": "abs({self})",
    "reciprocal": "T(1) / {self}",
    "pow": lambda given: POWERS.get(given["exponent"]) if _is_number(given["exponent"]) else None,
    "square": POWERS[2],
    **{
        name: f"{name}({{self}})"
        for name in ("sqrt", "rsqrt", "exp", "log", "log1p", "sin", "cos", "tanh", "erf")
    },
    "addcmul": ("mad({value}, {tensor1} * {tensor2}, {self})", "mad({value} * {tensor1}, {tensor2}, {self})"),
    "addcdiv": "mad({value}, {tensor1} / {tensor2}, {self})",
    "maximum": _unless_nan("max"),
    "minimum": _unless_nan("min"),
    "clamp": _clamp("min", "max"),
    "clamp_min": _clamp("min", None),
    "clamp_max": _clamp(None, "max"),
    "hardtanh": _clamp("min_val", "max_val"),
    "relu": "{self} != {self} ? {self} : max({self}, T(0))",
    "leaky_relu": "{self} > T(0) ? {self} : {self} * {negative_slope}",
    "sigmoid": SIGMOID,
    "silu": "{self} / (T(1) + exp(-{self}))",
    "gelu": _gelu,
    "hardsigmoid": f"{RELU6_OF_SHIFTED} * T(1.0f / 6.0f)",
    "hardswish": f"{{self}} * {RELU6_OF_SHIFTED} * T(1.0f / 6.0f)",
    "where": "{condition} ? R({self}) : R({other})",
    "masked_fill": "{mask} ? R({value}) : {self}",
    **{name: f"{{self}} {sign} R({{other}})" for name, sign in COMPARISONS.items()},
    "logical_not": "!{self}",
    "logical_and": "{self} && {other}",
    "logical_or": "{self} || {other}",
    "bitwise_not": ("~{self}", "!{self}"),
    "bitwise_and": "{self} & {other}",
    "bitwise_or": "{self} | {other}",
    "threshold_backward": "{self} <= R({threshold}) ? T(0) : {grad_output}",
    "tanh_backward": (
        "{grad_output} * mad(-{output}, {output}, T(1))",
        "{grad_output} * R(T(1) - R({output} * {output}))",
    ),
    "sigmoid_backward": (
        "{grad_output} * (T(1) - {output}) * {output}",
        "R({grad_output} * R(T(1) - {output})) * {output}",
    ),
    "silu_backward": f"{{grad_output}} * {SIGMOID} * mad({{self}}, T(1) - {SIGMOID}, T(1))",
    "gelu_backward": _gelu_backward,
    "native_dropout_backward": "{mask} * {grad_output} * {scale}",
}
# The result of these is boolean, so their operands alone decide the dtype that they compute in.
PREDICATES = frozenset({*COMPARISONS, "logical_not", "logical_and", "logical_or"})
# These copy the argument that is named, and may convert it. Inference mode shows the composite ones whole.
COPIES = {"copy": "src"} | dict.fromkeys(
    ("clone", "_to_copy", "to", "type_as", "contiguous", "reshape"), "self"
)
# These fill their result with a number, or with the argument that is named.
FILLS: dict[str, int | str] = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "fill": "value",
    "scalar_tensor": "s",
}
