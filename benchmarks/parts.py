"""Where a hit's nanoseconds go: what each step costs on its own, in a hot loop."""

import timeit

import cupy
import torch
from cuda.core import Device
from floor import c_query
from timing import Measured, report

import cuda_graphkit as gk

Device().set_current()
stream, tensor, array = Device().create_stream(), torch.zeros(4, 4, device="cuda"), cupy.zeros((4, 4))
written = (tensor, tensor.clone())
grad_mode, autocast, bump = (
    torch.is_grad_enabled,
    torch._C._is_any_autocast_enabled,
    torch._C._increment_version,
)
marker = gk.label("name")
current_stream = cupy.cuda.get_current_stream
PARTS = {
    "is the cuda.core stream still open": "stream.is_closed",
    "PyTorch's grad mode and autocast": "grad_mode(); autocast()",
    "one tensor's `requires_grad`": "tensor.requires_grad",
    "telling autograd that two tensors were written": "bump(written)",
    "one CuPy array's properties": "a = array; d = a.data; d.ptr; d.device_id; a.dtype; a.shape; a.strides",
    "CuPy's current stream": "current_stream().ptr",
    "a label outside a capture (not part of a hit)": "with marker: pass",
}
for name, statement in PARTS.items():
    seconds = min(timeit.repeat(statement, globals=globals(), number=20_000, repeat=5))
    report("The parts of a hit", name, Measured(seconds / 20_000 * 1e9), "ns")
for name, version, first in (("cuStreamIsCapturing", 10000, int(stream.handle)), ("cuCtxGetId", 12000, 0)):
    report("The parts of a hit", f"`{name}`", Measured(c_query(name, version, first) * 1e3), "ns")
