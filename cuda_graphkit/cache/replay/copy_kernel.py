"""A kernel that makes many small copies for the price of one. It is PTX, so that no compiler is needed."""

from __future__ import annotations

import functools
import logging

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import CudaError

log = logging.getLogger("cuda_graphkit")

NAME = "graphkit_copy"
# The parameter is 32 of the `Copy` in _copies.pxd. Row y of the grid makes copy y.
SOURCE = """
.version 6.0
.target sm_50
.address_size 64
.visible .entry graphkit_copy(.param .align 8 .b8 copies[1280]) {
    .reg .pred %p, %is_inward, %is_back;
    .reg .b32 %block, %threads, %thread, %blocks, %size, %width, %pitch, %way, %unit;
    .reg .b32 %at, %stride, %row, %rest, %new<4>, %old<4>;
    .reg .b64 %entry, %to, %from, %shadow, %offset, %source, %target, %kept;
    mov.u32 %row, %ctaid.y;
    mov.u64 %entry, copies;
    mad.wide.u32 %entry, %row, 40, %entry;
    ld.param.u64 %to, [%entry];
    ld.param.u64 %from, [%entry+8];
    ld.param.u64 %shadow, [%entry+16];
    ld.param.u32 %size, [%entry+24];
    ld.param.u32 %width, [%entry+28];
    ld.param.u32 %pitch, [%entry+32];
    ld.param.u16 %way, [%entry+36];
    ld.param.u16 %unit, [%entry+38];
    setp.eq.u32 %is_inward, %way, 1;
    setp.eq.u32 %is_back, %way, 2;
    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %blocks, %nctaid.x;
    mad.lo.u32 %at, %block, %threads, %thread;
    mul.lo.u32 %at, %at, %unit;
    mul.lo.u32 %stride, %blocks, %threads;
    mul.lo.u32 %stride, %stride, %unit;
LOOPS
}
"""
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

_loaded: dict[int, int] = {}


def _loop(unit: int, kind: str, words: int) -> str:
    new, old = ("{" + ", ".join(f"%{name}{index}" for index in range(words)) + "}" for name in ("new", "old"))
    more_words = "".join(f"\n    setp.eq.and.u32 %p, %new{at}, %old{at}, %p;" for at in range(1, words))
    return LOOP.format(unit=unit, kind=kind, new=new, old=old, more_words=more_words)


@functools.cache
def ptx() -> bytes:
    return SOURCE.replace("LOOPS", "".join(_loop(*each) for each in UNITS) + "    ret;").encode() + b"\0"


def copy_kernel(context: int) -> int:
    """The current context's CUfunction, or 0 where the driver cannot compile PTX."""
    if context not in _loaded:
        try:
            with calls.relaxed_capture_mode():
                module = calls.call("cuModuleLoadData", ptx())
                _loaded[context] = int(calls.call("cuModuleGetFunction", module, NAME.encode()))
        except CudaError as error:
            log.info("arrays will be copied one by one: %s", error)
            _loaded[context] = 0
    return _loaded[context]
