"""Writes one process's part of a recording: blobs, documents and the log."""

from __future__ import annotations

import os
import time
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from cuda_graphkit._files import write_atomically
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._document import Header
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro import format
from cuda_graphkit.repro.format import Execution, digest_of, encode
from cuda_graphkit.repro.storage import blobs_of

HEADER = encode(Header(format.LOG, format.VERSIONS[format.LOG][-1])) + b"\n"

_own_logs: set[Path] = set()


class Writer:
    """With `keep_last`, the latest dumps are in a log of their own, which is replaced as older ones go.

    Their chunks are named after the process, so that no other process relies on one that is deleted.
    """

    def __init__(self, folder: Path, max_bytes: int, keep_last: int | None) -> None:
        if type(max_bytes) is not int or max_bytes < 0:
            raise ValueError(f"max_bytes must be an int of 0 or more, not {max_bytes!r}.")
        if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
            raise ValueError(f"keep_last must be None or an int of 1 or more, not {keep_last!r}.")
        self.folder, self._room, self._keep_last = folder, max_bytes, keep_last
        self._kept: deque[Execution] = deque()
        self._kept_log: Path | None = None
        self._deletable: dict[str, int] = {}
        if self._log().exists() and not self.has_logged():
            raise ReproError(f"{folder} has a log of an earlier process with this ID. Use an empty folder.")

    def _log(self) -> Path:
        return self.folder / f"log-{os.getpid()}.jsonl"

    def has_logged(self) -> bool:
        return self._log() in _own_logs

    def mark_start(self) -> set[Path]:
        """Note that a run begins, so that readers can tell it from earlier ones. Return the logs so far."""
        (self.folder / "blobs").mkdir(parents=True, exist_ok=True)
        if not self.has_logged():
            write_atomically(self.folder / format.START, str(time.time_ns()), durable=False)
        return set(self.folder.glob("log-*.jsonl"))

    def _write(self, name: str, data: bytearray | memoryview) -> bool:
        if (path := self.folder / "blobs" / name).exists():
            return False
        if len(data) > self._room:
            raise ReproError("The byte limit was reached. Raise max_bytes, or keep fewer dumps.")
        write_atomically(path, memoryview(data), durable=False)
        self._room -= len(data)
        return True

    def store_image(self, data: bytearray | memoryview) -> str:
        self._write(digest := digest_of(data), data)
        return digest

    def store_chunk(self, data: bytearray | memoryview) -> str:
        if self._keep_last is None:
            return self.store_image(data)
        if self._write(f"{os.getpid()}-{(digest := digest_of(data))}", data):
            self._deletable[digest] = len(data)
        return digest

    def store_document(self, document: GraphDocument) -> str:
        digest = digest_of(text := document.to_json().encode())
        path = self.folder / format.document_name(document.process, document.gid, digest)
        if not path.exists():
            write_atomically(path, text, durable=False)
        return digest

    def log(self, execution: Execution) -> None:
        _own_logs.add(self._log())
        if self._keep_last is None or execution.dump is None:
            self._append(execution)
        else:
            self._kept.append(execution)
            dropped = self._kept.popleft() if len(self._kept) > self._keep_last else None
            self._kept_log = self._kept_log or self.folder / f"log-{os.getpid()}-{execution.number}.jsonl"
            lines = b"".join(encode(each) + b"\n" for each in self._kept)
            write_atomically(self._kept_log, HEADER + lines, durable=False)
            if dropped:
                reason = f"Only the last {self._keep_last} dumps were kept."
                self._append(replace(dropped, dump=None, not_dumped=reason))
        if self._deletable and (execution.dump or execution.not_dumped):
            for digest in self._deletable.keys() - {
                digest for each in self._kept for digest in blobs_of(each)
            }:
                (self.folder / "blobs" / f"{os.getpid()}-{digest}").unlink()
                self._room += self._deletable.pop(digest)

    def _append(self, execution: Execution) -> None:
        with open(self._log(), "ab") as log:
            log.write((b"" if log.tell() else HEADER) + encode(execution) + b"\n")
