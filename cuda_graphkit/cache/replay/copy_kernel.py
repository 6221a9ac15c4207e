"""A kernel that makes many small copies for the price of one. It is PTX, so that no compiler is needed."""

from __future__ import annotations

import logging

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import CudaError

log = logging.getLogger("cuda_graphkit")

# The parameter is 32 triples of destination, source and size. Row y of the grid makes copy y, in the widest
# units that all three allow.
SOURCE = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry graphkit_copy(.param .align 8 .b8 copies[768]) {
    .reg .pred %p;
    .reg .b32 %row, %block, %width, %thread, %blocks, %w<4>;
    .reg .b64 %entry, %to, %from, %size, %bits, %low, %at, %stride, %source, %target;
    mov.u32 %row, %ctaid.y;
    mov.u64 %entry, copies;
    mad.wide.u32 %entry, %row, 24, %entry;
    ld.param.u64 %to, [%entry];
    ld.param.u64 %from, [%entry+8];
    ld.param.u64 %size, [%entry+16];
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %blocks, %nctaid.x;
    mad.lo.u32 %thread, %block, %width, %thread;
    mul.lo.u32 %blocks, %blocks, %width;
    or.b64 %bits, %to, %from;
    or.b64 %bits, %bits, %size;
LOOPS
}
"""
LOOP = """
    and.b64 %low, %bits, {mask};
    setp.ne.u64 %p, %low, 0;
    @%p bra NOT_{unit};
    mul.wide.u32 %at, %thread, {unit};
    mul.wide.u32 %stride, %blocks, {unit};
BY_{unit}:
    setp.ge.u64 %p, %at, %size;
    @%p ret;
    add.u64 %source, %from, %at;
    add.u64 %target, %to, %at;
    ld.global.{kind} {registers}, [%source];
    st.global.{kind} [%target], {registers};
    add.u64 %at, %at, %stride;
    bra BY_{unit};
NOT_{unit}:
"""
UNITS = (16, "v4.u32", "{%w0, %w1, %w2, %w3}"), (4, "u32", "%w0"), (1, "u8", "%w0")

_loaded: dict[int, int] = {}


def ptx() -> bytes:
    loops = (LOOP.format(unit=unit, mask=unit - 1, kind=kind, registers=names) for unit, kind, names in UNITS)
    return SOURCE.replace("LOOPS", "".join(loops) + "    ret;").encode() + b"\0"


def copy_kernel(context: int) -> int:
    """The current context's CUfunction, or 0 where the driver cannot compile PTX."""
    if context not in _loaded:
        try:
            with calls.relaxed_capture_mode():
                module = calls.call("cuModuleLoadData", ptx())
                _loaded[context] = int(calls.call("cuModuleGetFunction", module, b"graphkit_copy"))
        except CudaError as error:
            log.info("arrays will be copied one by one: %s", error)
            _loaded[context] = 0
    return _loaded[context]
