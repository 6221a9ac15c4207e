"""NumPy, whose arrays a call may copy to the device."""

from __future__ import annotations

from typing import Any

import numpy

from cuda_graphkit.interop.duties import Library
from cuda_graphkit.interop.padding import NdarrayPadding, Padding


class Adapter(Library):
    """The adapter for NumPy."""

    name = "NumPy"
    storage_names = ("base", "owndata", "OWNDATA")

    def can_stand_in_for_host(self, array: Any) -> bool:
        return type(array) is numpy.ndarray

    def host_twin(self, array: Any, pages: Any, offset: int) -> Any:
        twin: Any = numpy.ndarray(array.shape, array.dtype, pages, offset, array.strides)
        twin.flags.writeable = array.flags.writeable
        return twin

    def padding(self, array: Any) -> Padding | None:
        return NdarrayPadding(numpy) if type(array) is numpy.ndarray else None
