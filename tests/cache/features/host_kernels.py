"""Runs a fused kernel's source on the host, so that its indexing is tested without a GPU."""

import ctypes
import re
import subprocess

from cuda_graphkit.cache.features.fusion.source import BLOCK

SHIM = """
#define __device__
#define __global__
#define __forceinline__ inline
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define __uint_as_float(x) __builtin_bit_cast(float, x)
static struct { unsigned x; } blockIdx, threadIdx;
"""
# Each thread runs to its end before the next starts. In one of the two orders, a race changes the result.
LAUNCHER = """
extern "C" void launch_{number}(bool is_reversed, void **p) {{
    for (unsigned i = 0; i < {threads}u; i++) {{
        unsigned thread = is_reversed ? {threads}u - 1 - i : i;
        blockIdx.x = thread / {block}, threadIdx.x = thread % {block};
        {name}({arguments});
    }}
}}
"""


def _for_the_host(source):
    source = re.sub(r'asm\("cvt.f32.f16.*?\)\);', "y = __builtin_bit_cast(_Float16, x.bits);", source)
    source = re.sub(r'asm\("cvt.rn.f16.*?\)\);', "y = __builtin_bit_cast(f16, (_Float16)x);", source)
    return re.sub(r'asm\("cvt.rn.bf16.*?\)\);', "__builtin_trap();", source).replace('extern "C" ', "")


def compile_for_the_host(kernels, folder):
    """Return a function for each kernel, which runs its threads forwards or in reverse."""
    text = SHIM
    for number, kernel in enumerate(kernels):
        types = re.findall(r"([\w ]+\*) p\d+", kernel.source.partition("__global__")[2].partition("{")[0])
        arguments = ", ".join(f"({kind}) p[{at}]" for at, kind in enumerate(types))
        launcher = LAUNCHER.format(
            number=number, threads=kernel.blocks * BLOCK, block=BLOCK, name=kernel.name, arguments=arguments
        )
        text += f"namespace kernel_{number} {{\n{_for_the_host(kernel.source)}{launcher}}}\n"
    file = folder / "kernels.so"
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off"]
    command = ["g++", "-shared", "-fPIC", "-w", *checks, "-o", file, "-x", "c++", "-"]
    subprocess.run(command, input=text, text=True, check=True)
    library = ctypes.CDLL(file)

    def launcher_of(number, pointers):
        arguments = (ctypes.c_void_p * len(pointers))(*pointers)
        return lambda is_reversed: library[f"launch_{number}"](is_reversed, arguments)

    return [launcher_of(number, each.pointers) for number, each in enumerate(kernels)]
