"""Shows a kernel's arguments as values, where its mangled name gives their types."""

from __future__ import annotations

import re
import struct
from contextlib import suppress

from cuda_graphkit._demangle import parameter_types
from cuda_graphkit.document._names import clipped
from cuda_graphkit.document.model import Kernel

INTEGER = re.compile(r"((un)?signed |long |short )*(char|short|int|long|__int128)")
# Each type's struct format, and the zero bytes that widen it to that format.
FLOATS = {
    "double": ("d", 0),
    "float": ("f", 0),
    **dict.fromkeys(("__half", "c10::Half", "cutlass::half_t"), ("e", 0)),
    **dict.fromkeys(("__nv_bfloat16", "c10::BFloat16", "cutlass::bfloat16_t"), ("f", 2)),
}
# Where a functor's significant bytes are known, they are scalars of its last template argument's type.
FUNCTOR = re.compile(r".*Functor\w*<(float|double|long|int)>[ >]*")
POINTERS = re.compile(r"std::array<(char\*), \d+ul>")
SIZES = {"float": 4, "int": 4, "double": 8, "long": 8, "char*": 8}


def _raw(data: bytes) -> str:
    return hex(int.from_bytes(data, "little")) if len(data) <= 8 else clipped(data.hex())


def _float(data: bytes, code: str) -> str:
    """The shortest text that gives these bytes back. A NaN keeps its bits, since they may be what differs."""
    (value,) = struct.unpack(code, data)
    if value != value:
        return f"nan ({_raw(data)})"
    for digits in range(1, 17):
        with suppress(OverflowError):  # rounded up past the type's largest value
            if struct.pack(code, rounded := float(f"{value:.{digits}g}")) == data:
                return repr(rounded)
    return repr(value)


def _typed(data: bytes, type_name: str) -> str:
    code, missing = FLOATS.get(type_name, ("", 0))
    if code and len(data) + missing == struct.calcsize(code):
        return _float(bytes(missing) + data, code)
    if type_name == "bool" and data in (b"\0", b"\1"):
        return str(data == b"\1").lower()
    if INTEGER.fullmatch(type_name) and len(data) <= 16:
        return str(int.from_bytes(data, "little", signed="unsigned" not in type_name))
    return _raw(data)


def shown_argument(kernel: Kernel, index: int) -> str:
    """The value of an argument's significant bytes, or its size if it is a struct of unknown layout."""
    argument, types = kernel.arguments[index], parameter_types(kernel.name) or ()
    type_name = types[index].removesuffix(" const") if len(types) == len(kernel.arguments) else ""
    if argument.significant is None:
        return f"{{{len(argument.data)} bytes}}"
    data = argument.data[slice(*argument.significant)]
    if not (found := FUNCTOR.fullmatch(type_name) or POINTERS.fullmatch(type_name)):
        return _typed(data, type_name)
    size = SIZES[found[1]]
    values = [_typed(data[at : at + size], found[1]) for at in range(0, len(data), size)]
    return values[0] if len(values) == 1 else f"{{{', '.join(values)}}}"
