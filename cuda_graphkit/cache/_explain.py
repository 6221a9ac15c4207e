"""Reads signatures back as named properties, to say how two calls differ."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from cuda_graphkit.cache._arrays import dtype_name
from cuda_graphkit.cache._layout import Kind, by_serial
from cuda_graphkit.cache._words import Tag
from cuda_graphkit.interop.base import HOST, ArrayInfo

MOST_DIFFERENCES = 5
LONGEST_VALUE = 80


class Properties:
    """`values` maps a path, such as "x.shape", to its value as text and, for scalars, the value's type."""

    def __init__(self, key: bytes, parameters: Sequence[str]) -> None:
        self.data, self.words, self.position = key, memoryview(key).cast("q"), 0
        self.values: dict[str, tuple[str, str]] = {}
        self.arrays: list[tuple[str, ArrayInfo]] = []
        self.read("the function", is_root=True)
        for index in range(self.next_head()[1]):
            self.read(parameters[index] if index < len(parameters) else f"argument {index}")
        for _ in range(self.next_head()[1]):
            self.read(self.read_key().strip("'"))
        while self.position < len(self.words):
            self.read(by_serial[self.words[self.position] >> 32].name)

    def take(self, count: int) -> tuple[int, ...]:
        self.position += count
        return tuple(self.words[self.position - count : self.position])

    def take_bytes(self, length: int) -> bytes:
        start = self.position * 8
        self.position += (length + 7) // 8
        return self.data[start : start + length]

    def next_head(self) -> tuple[int, int, int]:
        (word,) = self.take(1)
        return word & 0xFF, word >> 8 & 0xFFFFFF, word >> 32

    def read_key(self) -> str:
        outer, self.values = self.values, {}
        self.read("")
        inner, self.values = self.values, outer
        return inner[""][0] if len(inner) == 1 else f"key {len(outer)}"

    def read(self, path: str, is_root: bool = False) -> None:
        tag, count, serial = self.next_head()
        layout = by_serial.get(serial)
        name = layout.name if layout else ""
        if tag == Tag.TENSOR:
            self.read_array(path, name, count)
        elif tag == Tag.PAIRS:
            is_state = layout is not None and layout.kind == Kind.STATE
            self.values.setdefault(path, (name, ""))
            for _ in range(count):
                key = self.read_key()
                self.read(f"{path}.{key[1:-1]}" if is_state else f"{path}[{key}]")
        elif tag == Tag.GROUP:
            kind, labels = (layout.kind, layout.labels) if layout else (Kind.METHOD, None)
            if kind == Kind.SEQUENCE:
                self.values[path] = (f"{name} of {count}", "")
            elif kind in (Kind.FUNCTION, Kind.FIELDS):
                self.values[path] = (name, "")
            for index in range(count):
                if kind == Kind.METHOD:
                    self.read(path if index else "self" if is_root else f"{path}.__self__", is_root)
                elif kind == Kind.STATE:
                    self.read(f"{path}.{labels[index - 2]}" if labels and index > 1 else path)
                elif kind == Kind.FUNCTION and labels:
                    self.read(labels[index] if is_root else f"{labels[index]} of {path}")
                elif labels:
                    self.read(f"{path}.{labels[index]}")
                else:
                    self.read(f"{path}[{index}]" if kind == Kind.SEQUENCE else path, is_root)
        elif tag != Tag.ABSENT:
            is_stream = layout is not None and (layout.kind == Kind.STREAM or name == "the stream")
            self.values[path] = (self.read_scalar(tag, count, name, is_stream), name)

    def read_scalar(self, tag: int, count: int, name: str, is_stream: bool) -> str:
        if tag == Tag.WORD:
            (value,) = self.take(1)
            return hex(value) if is_stream else repr(bool(value) if name == "bool" else value)
        if tag == Tag.DOUBLE:
            return repr(struct.unpack("d", self.take_bytes(8))[0])
        if tag == Tag.UTF8:
            return repr(self.take_bytes(count).decode(errors="backslashreplace"))
        if tag == Tag.RAW:
            element, _, bits = self.take_bytes(count).partition(b"\0")
            try:
                return repr(struct.unpack(element, bits)[0])
            except struct.error:
                return bits.hex()
        if tag == Tag.OBJECT:
            return f"<{name} at {self.take(1)[0]:#x}>"
        return "None" if tag == Tag.NONE else name

    def read_array(self, path: str, name: str, ndim: int) -> None:
        address, dtype, packed = self.take(3)
        device = struct.unpack("i", struct.pack("I", packed & 0xFFFFFFFF))[0]
        self.values[path] = (name, "")
        info = ArrayInfo(
            address, self.take(ndim), self.take(ndim), dtype_name(dtype % 2**64), packed >> 32, device
        )
        self.arrays.append((path, info))
        for field, value in (
            ("shape", info.shape),
            ("strides", info.strides),
            ("dtype", info.dtype),
            ("device", "host" if device == HOST else device),
            ("address", hex(address)),
        ):
            self.values[f"{path}.{field}"] = (str(value), "")
        tag, count = self.words[self.position] & 0xFF, self.words[self.position] >> 8 & 0xFFFFFF
        if tag == Tag.RAW:
            self.take(1)
            self.values[f"{path}'s contents"] = (self.take_bytes(count).hex(), "")
        elif tag == Tag.NONE:
            self.take(1)
        else:
            self.read(f"{path}.autograd")


def differences(old: bytes, new: bytes, parameters: Sequence[str]) -> list[str]:
    before, after = Properties(old, parameters).values, Properties(new, parameters).values
    lines = []
    for path in {**before, **after}:
        (was, old_type), (now, new_type) = (side.get(path, ("nothing", "")) for side in (before, after))
        if was == now and old_type != new_type:
            was, now = f"{old_type} {was}", f"{new_type} {now}"
        if was != now:
            is_short = max(len(was), len(now)) <= LONGEST_VALUE
            lines.append(f"{path} changed from {was} to {now}" if is_short else f"{path} changed")
    if len(lines) > MOST_DIFFERENCES:
        lines[MOST_DIFFERENCES:] = [f"and {len(lines) - MOST_DIFFERENCES} more"]
    return lines or ["an object was replaced, or items changed their order"]
