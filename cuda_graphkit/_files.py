"""Writes files atomically and never over an input, and tells our kinds of file apart."""

from __future__ import annotations

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

# Such a name leads to a file that the shell has opened, perhaps to append to.
OPEN_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")
READ_IN_FOLDERS = ("graph-*.json", "log-*.jsonl", "blobs/*")
# How each kind of file begins, what it is, and the command that opens it.
KINDS = (
    (rb"PK\x03\x04", "a zip archive, as a repro is", "repro run"),
    (rb'\{\s*"format":\s*"cuda_graphkit.graph"', "a graph document", "show"),
    (rb'SQLite format 3|\x1f\x8b|(?s:.)*"(traceEvents"|ph":|cuda_graphkit.profile")', "a trace", "report"),
)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file for writing. `path` ends up with all that the block writes, or with what it held before."""
    if OPEN_DESCRIPTOR.fullmatch(os.path.abspath(path)) or (path.exists() and not path.is_file()):
        with open(path, "ab") as stream, tempfile.TemporaryFile() as file:  # in which a zip can seek
            yield file
            file.seek(0)
            shutil.copyfileobj(file, stream)
        return
    path = path.resolve()
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as new:
            if path.exists():
                os.fchmod(new.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield new
            if durable:
                new.flush()
                os.fsync(new.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes | memoryview, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def is_among_inputs(output: Path, inputs: Iterable[Path]) -> bool:
    """Whether `output` is one of the inputs, or a file that a command reads in an input folder."""
    if not output.is_file():
        return False
    files = [
        file
        for each in inputs
        for file in (
            [f for pattern in READ_IN_FOLDERS for f in each.glob(pattern)] if each.is_dir() else [each]
        )
    ]
    return any(each.exists() and each.samefile(output) for each in files)


def right_command(path: Path, given: str) -> str | None:
    """For a file that the `given` command has refused, say so if it is meant for another command."""
    if not path.is_file():  # a pipe cannot be read again
        return None
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    what, command = next((kind[1:] for kind in KINDS if re.match(kind[0], start)), ("", given))
    return None if command == given else f"this looks like {what}. Open it with `cuda-graphkit {command}`."
