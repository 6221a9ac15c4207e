"""Kernels that make many small copies in one launch. They are PTX, so that no compiler is needed."""

from __future__ import annotations

import functools
import logging

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import CudaError

log = logging.getLogger("cuda_graphkit")

NAME, NAME_FOR_MANY = "graphkit_copy", "graphkit_copy_many"
# The copies that each kernel takes. There are two because a larger parameter makes a launch slower.
CAPACITIES = {NAME: 8, NAME_FOR_MANY: 96}
COPY_SIZE = 40  # of a `Copy` in _copies.pxd
TABLE_SIZE = CAPACITIES[NAME] * COPY_SIZE

HEADER = """
.version 6.0
.target sm_50
.address_size 64
"""
# The parameter is the `Batch` of _copies.pyx, and row y of the grid makes copy y. If there is a table, the
# kernel before a graph's work writes its copies there, and the one after it reads them from there.
KERNEL = """
.visible .entry NAME(.param .align 8 .b8 batch[SIZE]) {
    .reg .pred %p, %is_after, %has_table, %is_input, %is_inward, %is_back;
    .reg .b32 %block, %threads, %thread, %blocks, %size, %width, %pitch, %units, %unit;
    .reg .b32 %at, %stride, %row, %rest, %new<4>, %old<4>;
    .reg .b64 %entry, %table, %after, %array, %inside, %shadow, %sizes, %steps;
    .reg .b64 %to, %from, %offset, %source, %target, %kept;
    mov.u32 %row, %ctaid.y;
    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %blocks, %nctaid.x;
    mad.lo.u32 %at, %block, %threads, %thread;
    ld.param.u64 %table, [batch];
    ld.param.u64 %after, [batch+8];
    setp.ne.u64 %has_table, %table, 0;
    setp.ne.u64 %is_after, %after, 0;
    mad.wide.u32 %table, %row, 40, %table;
    mov.u64 %entry, batch;
    mad.wide.u32 %entry, %row, 40, %entry;
    ld.param.u64 %array, [%entry+16];
    ld.param.u64 %inside, [%entry+24];
    ld.param.u64 %shadow, [%entry+32];
    ld.param.u64 %sizes, [%entry+40];
    ld.param.u64 %steps, [%entry+48];
    @!%has_table bra KNOWN;
    @%is_after bra READ_TABLE;
    setp.ne.u32 %p, %at, 0;
    @%p bra KNOWN;
    st.global.u64 [%table], %array;
    st.global.u64 [%table+8], %inside;
    st.global.u64 [%table+16], %shadow;
    st.global.u64 [%table+24], %sizes;
    st.global.u64 [%table+32], %steps;
    bra KNOWN;
READ_TABLE:
    ld.global.u64 %array, [%table];
    ld.global.u64 %inside, [%table+8];
    ld.global.u64 %shadow, [%table+16];
    ld.global.u64 %sizes, [%table+24];
    ld.global.u64 %steps, [%table+32];
KNOWN:
    setp.ne.u64 %is_input, %shadow, 0;
    or.pred %p, %is_input, %is_after;
    @!%p ret;
    not.pred %is_inward, %is_after;
    and.pred %is_back, %is_input, %is_after;
    selp.b64 %to, %array, %inside, %is_after;
    selp.b64 %from, %inside, %array, %is_after;
    mov.b64 {%size, %width}, %sizes;
    mov.b64 {%pitch, %units}, %steps;
    and.b32 %unit, %units, 65535;
    @%is_after shr.u32 %unit, %units, 16;
    mul.lo.u32 %at, %at, %unit;
    mul.lo.u32 %stride, %blocks, %threads;
    mul.lo.u32 %stride, %stride, %unit;
LOOPS
    ret;
}
"""
# The loop for one width of unit. An input goes to its static input and its shadow, and comes back only where
# those two differ.
LOOP = """
    setp.ne.u32 %p, %unit, {unit};
    @%p bra NOT_{unit};
BY_{unit}:
    setp.ge.u32 %p, %at, %size;
    @%p ret;
    div.u32 %row, %at, %width;
    mul.lo.u32 %rest, %row, %width;
    sub.u32 %rest, %at, %rest;
    mad.lo.u32 %rest, %row, %pitch, %rest;
    cvt.u64.u32 %offset, %rest;
    add.u64 %source, %from, %offset;
    add.u64 %target, %to, %offset;
    cvt.u64.u32 %offset, %at;
    add.u64 %kept, %shadow, %offset;
    add.u32 %at, %at, %stride;
    ld.global.{kind} {new}, [%source];
    @%is_inward st.global.{kind} [%kept], {new};
    @!%is_back bra STORE_{unit};
    ld.global.{kind} {old}, [%kept];
    setp.eq.u32 %p, %new0, %old0;{more_words}
    @%p bra BY_{unit};
STORE_{unit}:
    st.global.{kind} [%target], {new};
    bra BY_{unit};
NOT_{unit}:
"""
UNITS = (16, "v4.u32", 4), (4, "u32", 1), (1, "u8", 1)  # bytes, their type, and the registers that hold it

_loaded: dict[int, tuple[int, ...]] = {}


def _loop(unit: int, kind: str, words: int) -> str:
    new, old = ("{" + ", ".join(f"%{name}{index}" for index in range(words)) + "}" for name in ("new", "old"))
    more_words = "".join(f"\n    setp.eq.and.u32 %p, %new{at}, %old{at}, %p;" for at in range(1, words))
    return LOOP.format(unit=unit, kind=kind, new=new, old=old, more_words=more_words)


@functools.cache
def ptx() -> bytes:
    """Return the source of both kernels."""
    kernel = KERNEL.replace("LOOPS", "".join(_loop(*each) for each in UNITS))
    kernels = (
        kernel.replace("NAME", name).replace("SIZE", str(16 + capacity * COPY_SIZE))
        for name, capacity in CAPACITIES.items()
    )
    return (HEADER + "".join(kernels)).encode() + b"\0"


def copy_kernels(context: int) -> tuple[int, ...]:
    """Return the context's two CUfunctions, or zeros if the driver cannot compile PTX."""
    if context not in _loaded:
        try:
            with calls.relaxed_capture_mode():
                module = calls.call("cuModuleLoadData", ptx())
                found = (calls.call("cuModuleGetFunction", module, name.encode()) for name in CAPACITIES)
                _loaded[context] = tuple(map(int, found))
        except CudaError as error:
            log.info("arrays will be copied one by one: %s", error)
            _loaded[context] = 0, 0
    return _loaded[context]
