"""Finds what a function did on the host that a replay would not do again."""

from __future__ import annotations

from collections.abc import Sequence

from cuda_graphkit._driver import calls
from cuda_graphkit.cache._explain import differences
from cuda_graphkit.cache._located import Located, arrays_in
from cuda_graphkit.cache._words import Role, Signature
from cuda_graphkit.interop.base import HOST, Uncacheable

READS_REPLACED_ARRAY = (
    "it replaces an array that it also reads, so each call needs other addresses. Update the array in place"
)


def without_addresses(key: bytes, offsets: Sequence[int]) -> bytes:
    masked = bytearray(key)
    for offset in offsets:
        masked[8 * offset + 8 : 8 * offset + 16] = bytes(8)
    return bytes(masked)


def moved_arrays(before: Signature, after: Signature, parameters: Sequence[str]) -> list[Located]:
    """The arrays that the function replaced with new ones of the same kind, as they were before.

    That is the one change to its own inputs that a replay can stand for, by refilling the new arrays.
    """
    old_key, new_key = before.key(), after.key()
    staged = [[id(array) for _, _, array in each.find(Role.ARRAY_STAGED)] for each in (before, after)]
    if old_key == new_key and staged[0] == staged[1]:
        return []
    old, new = arrays_in(before), arrays_in(after)
    pairs = [(a, b) for a, b in zip(old, new, strict=False) if a.first != b.first]
    offsets, taken = [a.offset for a, _ in pairs], [(each.first, each.end) for each in old]
    if (
        staged[0] != staged[1]
        or without_addresses(old_key, offsets) != without_addresses(new_key, offsets)
        or any(b.device == HOST or b.overlaps(taken) for _, b in pairs)
    ):
        raise Uncacheable(
            f"it changes its own inputs ({differences(old_key, new_key, parameters)[0]}), which a replay "
            "would not. Move that change out of the function, or undo it inside"
        )
    return [a for a, _ in pairs]


def check_inputs(signature: Signature) -> None:
    device = int(calls.call("cuCtxGetDevice"))
    for located in arrays_in(signature) + arrays_in(signature, Role.ARRAY_STAGED):
        if 0 <= located.device != device:
            raise Uncacheable(
                f"an array is on device {located.device} while device {device} is current. "
                "Make the array's device current"
            )
        if located.library and (objection := located.library.objection_to_input(located.array)):
            raise Uncacheable(objection)
