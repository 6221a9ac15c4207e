"""Compares our hand-written declarations with NVIDIA's headers."""

import re
import subprocess
from pathlib import Path

import nvidia
import pytest
from backend import ROOT

PACKAGE = ROOT / "cuda_graphkit"
INCLUDES = [Path(folder, "cu13", "include") for folder in nvidia.__path__]


def output_of(folder, header, body):
    source = folder / "probe.c"
    source.write_text(f"#include <stddef.h>\n#include <stdio.h>\n{header}\nint main(void) {{\n{body}\n}}\n")
    flags = [f"-I{each}" for each in (*INCLUDES, PACKAGE)]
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


@pytest.fixture(autouse=True)
def recent_headers(tmp_path):
    if int(output_of(tmp_path, "#include <cuda.h>", 'printf("%d", CUDA_VERSION);')[0]) < 13030:
        pytest.skip("needs the headers of CUDA 13.3")


def test_types_and_constants(tmp_path):
    body = printed(measurements(PACKAGE / "_driver" / "types.h"))
    ours, theirs = (output_of(tmp_path, f"#include <{name}>", body) for name in ("_driver/types.h", "cuda.h"))
    assert len(ours) > 100
    assert ours == theirs


def test_prototypes(tmp_path):
    table = re.findall(r"X\((\w+), (\d+), (\(.*\))\)", (PACKAGE / "_driver" / "functions.h").read_text())
    checks = [
        f"__builtin_types_compatible_p(PFN_{name}_v{abi}, CUresult (*){rest})" for name, abi, rest in table
    ]
    lines = output_of(tmp_path, "#include <cudaTypedefs.h>", printed(checks))
    assert len(lines) > 30
    assert [line for line in lines if not line.endswith("= 1")] == []
