"""The addresses that a document's parts stand for."""

from __future__ import annotations

from cuda_graphkit.document.model import Argument, Endpoint


def word_at(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 8], "little")


def addresses_in(argument: Argument) -> list[int]:
    return [word_at(argument.data, offset) for offset in argument.pointers]


def first_byte(side: Endpoint) -> int:
    x, y, z = side.offset
    return side.address + x + (y + z * side.height) * side.pitch
