"""Compares our hand-written declarations with NVIDIA's headers."""

import re
import subprocess
from pathlib import Path

import nvidia
import pytest
from backend import ROOT

from cuda_graphkit._cupti.library import ACCEPTED_RELEASES, CUDA_12_RELEASES

PACKAGE = ROOT / "cuda_graphkit"
INCLUDES = [Path(folder, "cu13", "include") for folder in nvidia.__path__]


def output_of(folder, header, body, *first):
    source = folder / "probe.c"
    source.write_text(f"#include <stddef.h>\n#include <stdio.h>\n{header}\nint main(void) {{\n{body}\n}}\n")
    flags = [f"-I{each}" for each in (*first, *INCLUDES, PACKAGE)]
    built = subprocess.run(
        ["cc", "-Werror", *flags, source, "-o", folder / "probe"], capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return subprocess.check_output([folder / "probe"], text=True).splitlines()


def measurements(header):
    """C expressions for the size, alignment and offsets of each type, and for each constant."""
    text = re.sub(r"/\*.*?\*/", "", header.read_text(), flags=re.S)
    found = re.findall(r"^    (CU\w+) = ", text, re.M)
    for body, name in re.findall(r"^typedef (?:struct|union)[^{\n]*\{(.*?)^\} (\w+);", text, re.M | re.S):
        found += [f"sizeof({name})", f"_Alignof({name})"]
        for field in re.findall(r"(\w+)(?:\[\d+\])?[,;]", body):
            if not field.startswith(("reserved", "pad", "accessPolicyWindow")):
                found += [f"offsetof({name}, {field})", f"sizeof((({name} *)0)->{field})"]
    return found + [f"sizeof({name})" for name in re.findall(r"^typedef [\w ]+ \*?(\w+);", text, re.M)]


def printed(expressions):
    return "\n".join(f'printf("{each} = %ld\\n", (long){each});' for each in expressions)


@pytest.fixture
def recent_headers(tmp_path):
    if int(output_of(tmp_path, "#include <cuda.h>", 'printf("%d", CUDA_VERSION);')[0]) < 13030:
        pytest.skip("needs the headers of CUDA 13.3")


def test_types_and_constants(tmp_path, recent_headers):
    body = printed(measurements(PACKAGE / "_driver" / "types.h"))
    ours, theirs = (output_of(tmp_path, f"#include <{name}>", body) for name in ("_driver/types.h", "cuda.h"))
    assert len(ours) > 100
    assert ours == theirs


def test_prototypes(tmp_path, recent_headers):
    table = re.findall(r"X\((\w+), (\d+), (\(.*\))\)", (PACKAGE / "_driver" / "functions.h").read_text())
    checks = [
        f"__builtin_types_compatible_p(PFN_{name}_v{abi}, CUresult (*){rest})" for name, abi, rest in table
    ]
    lines = output_of(tmp_path, "#include <cudaTypedefs.h>", printed(checks))
    assert len(lines) > 30
    assert [line for line in lines if not line.endswith("= 1")] == []


@pytest.mark.parametrize("release", ACCEPTED_RELEASES)
def test_cupti_records(tmp_path, release):
    folder = ROOT / "build" / "cupti" / f"{release // 100}.{release % 100}"
    if (include := next(folder.glob("nvidia/*/include"), None)) is None:
        pytest.skip("needs `make cupti-headers`")
    version = int(re.search(r"define CUPTI_API_VERSION (\d+)", (include / "cupti_version.h").read_text())[1])
    assert CUDA_12_RELEASES.get(version, version // 100) == release
    # The headers of the runtime API need a compiler's files, and the records need only one of its types.
    for name in ("builtin_types.h", "driver_types.h"):
        (tmp_path / name).write_text("typedef void *cudaStream_t;")
    declarations = (include / "cupti_activity.h").read_text()
    theirs = "#include <cupti_activity.h>\n#include <cupti_driver_cbid.h>\n" + "\n".join(
        f"typedef {name} {kind}Record;"
        for name, kind in re.findall(
            r"^\} (CUpti_Activity(Kernel|Memcpy|MemcpyPtoP|Memset)\d+);", declarations, re.M
        )
    )
    # Ours are the first parts of theirs, so whole sizes differ.
    wanted = [
        each
        for each in measurements(PACKAGE / "_cupti" / "types.h")
        if "," in each or "->" in each or "(" not in each
    ]
    body = printed(each for each in wanted if release >= 1304 or "sourceGraphNodeId" not in each)
    ours = output_of(tmp_path, "#include <_cupti/types.h>", body)
    assert len(ours) > 60
    assert ours == output_of(tmp_path, theirs, body, tmp_path, include)
