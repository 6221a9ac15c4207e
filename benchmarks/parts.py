"""Where a hit's nanoseconds go. A C function launches the graph, and takes on one duty after another.

The duties are those that any checked replay has, each by the quickest route that its library offers.
What is left between the last of them and our own call is our own cost.
"""

import ctypes
from typing import Any

import cupy
import torch
from floor import Step, c_function, c_loop, calling, driver_function, reading
from launch import OURS, arrays, cupy_stream, exe, names, stream, tensors
from timing import burst, interleaved, report

DLPACK_CUDA = 2
scratch = ctypes.create_string_buffer(64)
answer = ctypes.addressof(scratch)
get_pointer = ctypes.pythonapi.PyCapsule_GetPointer
get_pointer.restype = ctypes.c_void_p
capsule = ctypes.py_object(torch.Tensor.__dlpack_c_exchange_api__)
*_, read_tensor, current_stream = (ctypes.c_uint64 * 7).from_address(
    get_pointer(capsule, b"dlpack_exchange_api")
)
device_id, alone = (0,), [(array,) for array in arrays]
written, pointers = (tuple(tensors[::2]),), [array.data for array in arrays]

is_open = [reading(stream, "is_closed")]
is_capturing = [Step(driver_function("cuStreamIsCapturing", 10000), int(stream.handle), answer)]
ambient = [
    *is_capturing,
    Step(driver_function("cuCtxGetId", 12000), 0, answer),
    calling(torch.is_grad_enabled),
    calling(torch._C._is_any_autocast_enabled),
]
# A list is the next duty. None marks the call of ours that has all the duties above it.
LADDERS: dict[str, dict[str, Any]] = {
    "a launch and a bypass": {
        "a C function that releases the GIL": [],
        "+ is the stream open": is_open,
        "`GraphExec.launch`": None,
        "+ is it being captured": is_capturing,
        "bypassed hit, `graphed`": None,
        "bypassed hit, `cache.run`": None,
    },
    "a checked hit in PyTorch": {
        "a C function that releases the GIL": [],
        "+ capture status, context, grad mode, autocast": ambient,
        "+ the current stream": [Step(current_stream, DLPACK_CUDA, 0, answer)],
        "+ 4 tensors through DLPack": [Step(read_tensor, id(tensor), answer) for tensor in tensors],
        "+ their `requires_grad`": [reading(tensor, "requires_grad") for tensor in tensors],
        "+ telling autograd of 2 writes": [calling(torch._C._increment_version, written)],
        "checked hit, 4 PyTorch tensors": None,
    },
    "a checked hit in CuPy": {
        "a C function that releases the GIL": [],
        "+ capture status, context, grad mode, autocast": ambient,
        "+ the current stream": [
            calling(cupy.cuda.get_current_stream, device_id),
            reading(cupy_stream, "ptr"),
        ],
        "+ 4 shapes": [
            *(reading(array, name) for array in arrays for name in ("ndim", "size")),
            *(calling(len, each) for each in alone),
        ],
        "+ their addresses, devices, dtypes and orders": [
            *(reading(array, name) for array in arrays for name in ("data", "dtype", "_c_contiguous")),
            *(reading(pointer, name) for pointer in pointers for name in ("ptr", "device_id")),
        ],
        "checked hit, 4 CuPy arrays": None,
    },
}

cases = {"C loop": c_loop(exe, stream)}
for ladder, rungs in LADDERS.items():
    steps: list[Step] = []
    for name, duty in rungs.items():
        steps += duty or []
        floor = {"launch": c_function(exe, stream, steps), "stream": stream}
        cases[f"{ladder}: {name}"] = (
            burst(OURS[name][0], names) if duty is None else burst("launch(stream)", floor)
        )
found = interleaved(cases, rounds=1500)
for ladder, rungs in LADDERS.items():
    for name in rungs:
        report(f"The parts of {ladder}", name, found[f"{ladder}: {name}"], "us", ("C loop", found["C loop"]))
