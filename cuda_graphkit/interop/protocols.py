"""Arrays of libraries without an adapter, through the CUDA array interface or DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

from cuda_graphkit.interop.base import HOST, UNKNOWN_DEVICE, ArrayInfo, AsArray, Rule

DLPACK_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
DLPACK_NAMES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn",
}
DLPACK_HOST_DEVICES = (1, 3)
NO_SYNCHRONISATION = -1


class DLTensor(ctypes.Structure):
    """DLPack's description of an array."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_dtype(code: int, bits: int, lanes: int) -> str:
    name = DLPACK_NAMES.get(code) or f"{DLPACK_CODES.get(code, f'code{code}_')}{bits}"
    return name if lanes == 1 else f"{name}_x{lanes}"


def from_array_interface(array: Any) -> ArrayInfo:
    interface = array.__cuda_array_interface__
    typestr, strides = interface["typestr"], interface.get("strides")
    return ArrayInfo(
        interface["data"][0] or 0,
        tuple(interface["shape"]),
        tuple(strides) if strides else None,
        typestr,
        int(typestr[2:].partition("[")[0]),
        UNKNOWN_DEVICE,
    )


def from_dlpack(array: Any) -> ArrayInfo:
    on_host = array.__dlpack_device__()[0] in DLPACK_HOST_DEVICES
    capsule = array.__dlpack__(stream=None if on_host else NO_SYNCHRONISATION)
    tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    itemsize = (tensor.bits * tensor.lanes + 7) // 8
    return ArrayInfo(
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[: tensor.ndim]),
        tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim]) if tensor.strides else None,
        dlpack_dtype(tensor.code, tensor.bits, tensor.lanes),
        itemsize,
        HOST if on_host else tensor.device_id,
    )


def rule(cls: type) -> Rule | None:
    if hasattr(cls, "__cuda_array_interface__"):
        return AsArray(from_array_interface)
    if hasattr(cls, "__dlpack__") and not hasattr(cls, "__array_interface__"):
        return AsArray(from_dlpack)
    return None
