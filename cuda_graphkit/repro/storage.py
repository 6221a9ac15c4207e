"""Reads recordings, and reads and writes the zip files of archives and plans. No zip is ever unpacked."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cuda_graphkit._files import replacing
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._document import MOST_BYTES
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro import format
from cuda_graphkit.repro.format import CHUNK, Allocation, Execution, check_header, decode, digest_of, encode

MANIFEST = "manifest.json"
LARGEST_IMAGE = 1 << 30
SAMPLE = 1 << 14

# Gives the blob with a digest, which may be no larger than a limit.
Blobs = Callable[[str, int], bytes]


def _verified(data: bytes, digest: str, where: Path) -> bytes:
    if digest_of(data) != digest:
        raise ReproError(
            f"{where} is damaged: blob {digest[:12]} has the wrong checksum. Copy or record it again."
        )
    return data


class Recording:
    """A recording's folder. `latest` has the processes of the last run into it, which may be none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.executions = sorted(_logged(folder), key=lambda each: each.time)
        if not self.executions:
            raise ReproError(
                f"{folder} holds no executions. Pass the folder that a run with graphs recorded into."
            )
        start = folder / format.START
        started = decode(start.read_bytes(), int, str(start)) if start.exists() else 0
        self.latest = {each.process for each in self.executions if each.time >= started}
        self._processes = {each.process for each in self.executions}
        self._documents = {
            each.document: folder / format.document_name(each.process, each.gid, each.document)
            for each in self.executions
            if each.document
        }

    def blob(self, digest: str, limit: int) -> bytes:
        path = self._documents.get(digest) or self.folder / "blobs" / digest
        if not path.exists():  # a process that keeps only its last dumps puts its ID first
            path = next(filter(Path.exists, (path.with_name(f"{n}-{digest}") for n in self._processes)), path)
        with open(path, "rb") as file:
            return _verified(file.read(limit), digest, self.folder)


def _logged(folder: Path) -> Iterator[Execution]:
    for log in sorted(folder.glob("log-*.jsonl")):
        with open(log, "rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MOST_BYTES), b"")):
                # A killed process or a full disk leaves the last line without its end.
                if not line.endswith(b"\n") or not line.strip():
                    continue
                if number == 0:
                    check_header(line, format.LOG, str(log))
                else:
                    yield decode(line, Execution, f"Line {number + 1} of {log}")


class Zipped:
    """An open archive or plan."""

    def __init__(self, path: Path, expected_format: str) -> None:
        self.path = path
        with self._reading():
            self._zip = zipfile.ZipFile(path)
        self.manifest = self._member(MANIFEST, MOST_BYTES)
        check_header(self.manifest, expected_format, str(path))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, KeyError, EOFError, zlib.error, RuntimeError, UnicodeError) as error:
            raise ReproError(
                f"{self.path} is damaged, or is no archive ({error}). "
                "Pass a whole file from `repro extract` or `repro plan`."
            ) from error

    def _member(self, name: str, limit: int) -> bytes:
        with self._reading():
            info = self._zip.getinfo(name)
            # Other methods unpack without regard to the stated size.
            if info.file_size > limit or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ReproError(
                    f"{name} in {self.path} is over {limit:,} bytes, or was repacked. Extract it again."
                )
            with self._zip.open(info) as file:
                return file.read(info.file_size + 1)

    def blob(self, digest: str, limit: int) -> bytes:
        return _verified(self._member(f"blobs/{digest}", limit), digest, self.path)


def document_of(execution: Execution, blobs: Blobs) -> GraphDocument:
    if execution.dump is None or execution.document is None:
        reason = execution.not_dumped or "It was not among those to dump. Record again with dump= or --dump."
        raise ReproError(f"Execution {execution.number} has no dump. {reason}")
    return GraphDocument.from_json(blobs(execution.document, MOST_BYTES))


def chunks_of(allocation: Allocation, digests: list[str], blobs: Blobs) -> Iterator[bytes]:
    for index, digest in enumerate(digests):
        chunk = blobs(digest, CHUNK)
        if len(chunk) != min(CHUNK, allocation.size - index * CHUNK):
            raise ReproError(
                f"The contents at {allocation.address:#x} have the wrong size. Extract the archive again."
            )
        yield chunk


def blobs_of(execution: Execution) -> Iterator[str]:
    assert execution.dump and execution.document  # document_of has passed
    yield execution.document
    yield from execution.dump.images.values()
    for allocation in (*execution.dump.memory, *execution.dump.variables):
        yield from (allocation.before or []) + (allocation.after or [])


def write_zip(path: Path, manifest: object, digests: Iterable[str], blobs: Blobs) -> None:
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr(MANIFEST, encode(manifest))
        for digest in dict.fromkeys(digests):
            data = blobs(digest, LARGEST_IMAGE)
            # Weights hardly shrink, and deflating them would take most of the time.
            is_noise = (
                len(data) == CHUNK and len(zlib.compress(data[:: CHUNK // SAMPLE - 1], 1)) > 0.7 * SAMPLE
            )
            archive.writestr(f"blobs/{digest}", data, zipfile.ZIP_STORED if is_noise else None)
