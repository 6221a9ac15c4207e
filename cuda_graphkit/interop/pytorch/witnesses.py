"""The words of a tensor's C++ objects that its properties follow from.

While they are unchanged, a guard need not ask PyTorch again, which for a model is most of a check. No value
is ever taken from them. Their places are found on probes, and if a probe surprises us there are no witnesses.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from cuda_graphkit.interop.base import Witness

WORD = 8
INLINE_AXES = 5
SEARCHED_WORDS = 24
# Each object begins with two words of its own: its type or table of methods, and its counts.
IMPLEMENTATION, STORAGE, AUTOGRAD, DATA, DELETER = 2, 2, 3, 2, 3
AUTOGRAD_FIELDS = frozenset({"requires_grad", "is_leaf"})


class Places(NamedTuple):
    """Word numbers within TensorImpl, and within AutogradMeta."""

    ndim: int  # the sizes follow it, and then the strides
    others: list[int]
    autograd: list[int]
    autograd_class: int  # of a tensor that is no view, and so does not follow a base


def _words(address: int, count: int = SEARCHED_WORDS) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


def _autograd_words(tensor: Any) -> list[int]:
    return _words(_words(tensor._cdata, AUTOGRAD + 1)[AUTOGRAD], 20)


def _probe() -> Places | None:
    probe = torch.empty(400, dtype=torch.int16, device="cpu").as_strided((3, 5, 7), (101, 13, 2), 11)
    words, storage = _words(probe._cdata), probe.untyped_storage()
    ndim = words.index(3, AUTOGRAD)
    offset = ndim + 1 + 2 * INLINE_AXES
    keys = words.index(torch._C._dispatch_keys(probe).raw_repr(), offset)
    retyped, plain = probe.view(torch.bfloat16), torch.zeros(2, device="cpu")
    if not (
        _words(id(probe), 3)[IMPLEMENTATION] == probe._cdata
        and words[STORAGE] == storage._cdata
        and _words(storage._cdata, 3)[DATA] == storage.data_ptr()
        and words[ndim + 1 : ndim + 4] == [3, 5, 7]
        and words[ndim + 1 + INLINE_AXES : ndim + 4 + INLINE_AXES] == [101, 13, 2]
        and words[offset : offset + 2] == [11, probe.numel()]
        and words[offset + 2] % 2**16 != _words(retyped._cdata)[offset + 2] % 2**16
        and _words(plain._cdata, 4)[AUTOGRAD] == 0
        and _words(plain.requires_grad_()._cdata, 4)[AUTOGRAD] != 0
    ):
        return None
    needing = _autograd_words(plain)
    idle = _autograd_words(plain.requires_grad_(False))
    derived = _autograd_words(plain.add_(torch.ones(2, device="cpu", requires_grad=True)))
    changes = [[at for at, word in enumerate(each) if word != idle[at]] for each in (needing, derived)]
    if not all(changes) or _autograd_words(view := plain[1:])[0] == idle[0] or not view.requires_grad:
        return None
    return Places(ndim, [offset, *range(offset + 2, keys + 1)], sorted({*changes[0], *changes[1]}), idle[0])


@functools.cache
def _places() -> Places | None:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _probe()
    except (AttributeError, RuntimeError, ValueError):
        return None


def of_memory(ndim: int) -> list[Witness]:
    if (places := _places()) is None or ndim > INLINE_AXES:
        return []
    sizes = range(places.ndim + 1, places.ndim + 1 + ndim)
    own = (places.ndim, *sizes, *(at + INLINE_AXES for at in sizes), *places.others)
    return [
        Witness(None, IMPLEMENTATION * WORD),
        Witness(0, STORAGE * WORD),
        Witness(1, DATA * WORD),
        Witness(1, DELETER * WORD),  # which changes when the storage becomes copy-on-write
        *(Witness(0, at * WORD) for at in own),
    ]


def of_fields(names: Collection[str]) -> list[Witness]:
    if (places := _places()) is None or not AUTOGRAD_FIELDS.issuperset(names):
        return []
    return [
        Witness(None, IMPLEMENTATION * WORD),
        Witness(0, AUTOGRAD * WORD),
        Witness(1, 0, places.autograd_class),
        *(Witness(1, at * WORD) for at in places.autograd),
    ]
