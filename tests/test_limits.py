"""Readers refuse input past their limits quickly, and within a cap on memory."""

import gzip
import zipfile

import pytest
from support import run_python

CAPPED = """
import resource, sys
from cuda_graphkit.cli import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[1]) << 20),) * 2)
sys.exit(main(sys.argv[2:]))
"""


def sparse(path):
    with open(path, "wb") as file:
        file.truncate(1 << 40)


def gzip_bomb(path):
    path.write_bytes(gzip.compress(b" " * (1 << 24)) * 1000)


def zip_bomb(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("manifest.json", "w") as file,
    ):
        for _ in range(300):
            file.write(bytes(1 << 20))


def too_many_nodes(path):
    nodes = ",".join(['{"local_id":0,"tools_id":0,"type":"empty"}'] * 1_000_001)
    head = '"format":"cuda_graphkit.graph","version":"2.0","process":1,"gid":1,"executables":[],"tensors":[]'
    path.write_text(f'{{{head},"graphs":[{{"id":1,"edges":[],"nodes":[{nodes}]}}]}}')


def large_trace(path):
    event = '{"cat":"kernel","name":"k","ts":1,"dur":1,"args":{}}'
    path.write_text(f"[{','.join([event] * 500_000)}]")


@pytest.mark.parametrize(
    ("command", "make", "mebibytes", "message"),
    [
        (["show"], sparse, 100, "at most 256 MiB"),
        (["show"], too_many_nodes, 600, "at most 1,000,000 nodes"),
        (["report"], sparse, 100, "over 1 GiB"),
        (["report"], gzip_bomb, 200, "over 1 GiB"),
        (["report"], large_trace, 40, "out of memory"),
        (["report"], large_trace, 110, "out of memory"),
        (["repro", "run"], zip_bomb, 100, "is over 268,435,456 bytes"),
        (["repro", "run"], sparse, 100, "is no archive"),
    ],
)
def test_past_a_limit(tmp_path, command, make, mebibytes, message):
    make(tmp_path / "input")
    done = run_python(mebibytes, *command, tmp_path / "input", code=CAPPED)
    assert done.returncode == 2 and message in done.stderr, done.stderr
