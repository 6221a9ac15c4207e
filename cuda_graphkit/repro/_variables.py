"""Lists the ``__constant__`` and ``__device__`` variables of a kernel image, from its ELF symbol table."""

from __future__ import annotations

import struct
from typing import NamedTuple

from cuda_graphkit._driver import calls
from cuda_graphkit.repro.format import Variable

SYMBOL_TABLE = 2
RELOCATION_SIZES = {4: 24, 9: 16}  # SHT_RELA and SHT_REL
OBJECT_TYPES = (1, 13)  # STT_OBJECT, and CUDA's own
# Bank 3 holds the program's constants. The other banks hold parameters and the compiler's constants.
VARIABLE_SECTIONS = (".nv.constant3", ".nv.global", ".nv.global.init")
LITERALS = ("$", "__unnamed_")


class Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int
    link: int
    info: int


def variables_of(image: memoryview, digest: str, module: int) -> list[Variable]:
    """The variables of an image, at their addresses in a module that was loaded from it."""
    replies = {name: calls.bindings().cuModuleGetGlobal(module, name.encode()) for name in _names(image)}
    return [
        Variable(int(address), size, image=digest, name=name)
        for name, (failed, address, size) in replies.items()
        if not failed
    ]


def _names(image: memoryview) -> list[str]:
    """Leave out those that the loader fills with addresses, since these differ in each process."""
    if bytes(image[:4]) != b"\x7fELF":
        return []
    table, entry_size, count, names_index = struct.unpack_from("<40xQ10xHHH", image)
    sections = [
        Section(*struct.unpack_from("<II16xQQII", image, table + index * entry_size))
        for index in range(count)
    ]

    def contents(section: Section) -> bytes:
        return bytes(image[section.offset : section.offset + section.size])

    def text_at(strings: bytes, offset: int) -> str:
        return strings[offset : strings.index(0, offset)].decode(errors="replace")

    symbols = next((each for each in sections if each.type == SYMBOL_TABLE), None)
    if symbols is None:
        return []
    names = contents(sections[names_index])
    relocated: dict[int, list[int]] = {
        index: [] for index, each in enumerate(sections) if text_at(names, each.name) in VARIABLE_SECTIONS
    }
    for each in sections:
        if each.type in RELOCATION_SIZES and each.info in relocated:
            entries = struct.iter_unpack(f"<Q{RELOCATION_SIZES[each.type] - 8}x", contents(each))
            relocated[each.info] += [offset for (offset,) in entries]
    strings = contents(sections[symbols.link])
    found = [
        text_at(strings, name)
        for name, info, section, start, size in struct.iter_unpack("<IBxHQQ", contents(symbols))
        if info & 15 in OBJECT_TYPES
        and size
        and section in relocated
        and not any(start <= offset < start + size for offset in relocated[section])
    ]
    return [name for name in found if not name.startswith(LITERALS)]
