"""Atomic writes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """`path` ends up with either all that the block writes, or what it held before."""
    path = path.resolve()
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        with open(path, "wb") as file:
            yield file
        return
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.filename in (None, str(partial)):
            error.filename, error.filename2 = str(path), None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes | memoryview, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(content.encode() if isinstance(content, str) else content)
