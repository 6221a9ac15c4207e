"""Builds what one installed PyTorch needs in place of NVIDIA's libraries: build.py SITE_PACKAGES OUT.

OUT/libfaketorch.so is to be preloaded. It brings in the simulated driver and CUPTI, a function that fails for
every other name that PyTorch imports from NVIDIA, and an empty library under each of NVIDIA's file names.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import nvidia

HERE = Path(__file__).resolve().parent
DRIVER = HERE.parent.parent / "build" / "fakecuda"
SIMULATED = [DRIVER / "libcuda.so.1", DRIVER / "cupti" / "libcupti.so.13"]
CUDA_13 = next(path for each in nvidia.__path__ if (path := Path(each, "cu13")).exists())
FAILING = 'int {0}(void) {{ fputs("not simulated: {0}\\n", stderr); return 801; }}\n'
# PyTorch refuses to start with a cuDNN that is older than its own.
CUDNN_VERSION = "long cudnnGetVersion(void) { return 999999; }\n"


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def link(library, *arguments):
    """The library appears whole or not at all, and processes that have the old one loaded keep it."""
    partial = library.with_suffix(".partial")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-Wl,--no-as-needed"
    output_of(os.environ.get("CC", "cc"), *flags, "-o", partial, *arguments)
    return partial.replace(library)


def build_placeholders(site, out):
    binaries = sorted((site / "torch" / "lib").glob("*.so"))
    files = set(re.findall(r"NEEDED.*\[(lib(?:cu|nv|nccl)\S+)\]", output_of("readelf", "-d", *binaries)))
    undefined = output_of("nm", "-D", "--undefined-only", *binaries)
    imports = re.findall(r" [Uw] ((?:_*cu|nv|nccl|_Z\w*nvshmem)\w+)(?:@(\S+))?", undefined)
    defined = set(output_of("nm", "-D", "--defined-only", "-j", *binaries).split())

    # NVRTC needs no GPU, and cuda.core compiles the example kernels with the real one.
    real = sorted((CUDA_13 / "lib").glob("libnvrtc*"))
    for library in real:
        (out / library.name).unlink(missing_ok=True)
        (out / library.name).symlink_to(library)

    versions = out / "versions.map"
    versions.write_text("".join(f"{tag} {{}};\n" for tag in sorted({tag for _, tag in imports if tag})))
    empty = []
    for name in sorted(files - {library.name for library in SIMULATED + real}):
        # cuda.core takes whichever NVRTC is loaded, so that of CUDA 12 must lead to the real one.
        behind = [out / "libnvrtc.so.13", "-Wl,-rpath,$ORIGIN"] if "nvrtc" in name else []
        empty.append(link(out / name, *behind, "-xc", os.devnull, f"-Wl,--version-script={versions}"))
    names = {name for name, _ in imports if not name.startswith("nvrtc")} - defined - {"cudnnGetVersion"}
    source = out / "placeholders.c"
    source.write_text("#include <stdio.h>\n" + CUDNN_VERSION + "".join(map(FAILING.format, sorted(names))))
    link(out / "libplaceholders.so", source, *empty, "-Wl,-rpath,$ORIGIN")


def build_runtime(site, out):
    cuda = runpy.run_path(str(site / "torch" / "version.py"))["cuda"]
    major, minor = map(int, cuda.split(".")[:2])
    headers = site / "nvidia" / "cuda_runtime" if major == 12 else CUDA_13
    link(
        out / "libfaketorch.so",
        *("-O1", "-g", "-Wall", "-Werror", "-D_GNU_SOURCE", "-fvisibility=hidden"),
        *(f"-I{HERE}", f"-I{CUDA_13}/include", f'-DRUNTIME_TYPES="{headers}/include/driver_types.h"'),
        f"-DRUNTIME_VERSION={1000 * major + 10 * minor}",
        *sorted(HERE.glob("*.c")),
        # The first library that defines a name provides it, so the placeholders come last.
        *(*SIMULATED, out / "libplaceholders.so", "-l:libzstd.so.1", "-l:liblz4.so.1"),
        "-Wl,-rpath," + ":".join(["$ORIGIN", *(str(library.parent) for library in SIMULATED)]),
    )


def is_stale(library, sources):
    return not library.exists() or any(each.stat().st_mtime > library.stat().st_mtime for each in sources)


if __name__ == "__main__":
    site, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    if is_stale(out / "libplaceholders.so", [Path(__file__)]):
        build_placeholders(site, out)
    if is_stale(out / "libfaketorch.so", [out / "libplaceholders.so", *HERE.rglob("*.[ch]"), *SIMULATED]):
        build_runtime(site, out)
