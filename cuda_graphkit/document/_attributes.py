"""A kernel's launch attributes, beyond those that have a field of their own, as the driver lays them out."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

Values = tuple[int | float, ...]


class Attribute(NamedTuple):
    """A launch attribute by its CUlaunchAttributeID. Documents omit it while it has a `usual` value."""

    number: int
    layout: struct.Struct
    usual: tuple[Values, ...] = ((0,),)


WORD = struct.Struct("i")
ACCESS_POLICY = "access_policy_window"  # its first value is an address
ATTRIBUTES = {
    ACCESS_POLICY: Attribute(1, struct.Struct("QQfii"), ((0, 0, 0, 0, 0),)),
    "cluster_scheduling_policy_preference": Attribute(5, WORD, ((0,), (1,))),  # the default is to spread
    "mem_sync_domain_map": Attribute(9, struct.Struct("BB"), ((0, 0), (0, 1))),
    "mem_sync_domain": Attribute(10, WORD),
    "preferred_cluster_dimension": Attribute(11, struct.Struct("III"), ((0, 0, 0),)),
    "preferred_shared_memory_carveout": Attribute(14, WORD, ((0,), (-1,))),
    "nvlink_util_centric_scheduling": Attribute(16, WORD),
    "portable_cluster_size_mode": Attribute(17, WORD),
    "shared_memory_mode": Attribute(18, WORD),
}


def unusual_attributes(read: Callable[[int], bytes | None]) -> dict[str, Values]:
    """Read a node's attributes by name. `read` gives the bytes of one, or None if the driver lacks it."""
    found = {}
    for name, (number, layout, usual) in ATTRIBUTES.items():
        data = read(number)
        if data is not None and (values := layout.unpack_from(data)) not in usual:
            found[name] = values
    return found


def packed_attributes(attributes: Mapping[str, Values]) -> Iterator[tuple[int, bytes]]:
    """Yield each attribute's number and bytes. Raise ValueError for one that is unknown or malformed."""
    for name, values in attributes.items():
        try:
            yield ATTRIBUTES[name].number, ATTRIBUTES[name].layout.pack(*values)
        except (KeyError, OverflowError, struct.error):
            raise ValueError(
                f"the launch attribute {name!r:.60} is unknown, or has the wrong values"
            ) from None
