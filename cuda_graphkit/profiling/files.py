"""Opens a trace of any source, and picks out one process with its graphs."""

from __future__ import annotations

import gzip
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from cuda_graphkit._files import right_command
from cuda_graphkit._gc import collector_paused
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.errors import DocumentError, TraceError
from cuda_graphkit.profiling._progress import progress
from cuda_graphkit.profiling.chrome import read_chrome
from cuda_graphkit.profiling.nsight import read_nsight
from cuda_graphkit.profiling.trace import FORMAT, Trace, read_saved

MOST_BYTES = 1 << 30
SOURCES = "Pass a file from prof.save(), `nsys export -t sqlite` or export_chrome_trace(), then the graphs"


class Envelope(msgspec.Struct):
    format: Any = None
    version: Any = None
    events: list[msgspec.Raw] | None = msgspec.field(default=None, name="traceEvents")


def _read_text(path: Path, is_packed: bool) -> str:
    size = path.stat().st_size
    if is_packed and size <= MOST_BYTES:
        with gzip.open(path) as packed:
            size = packed.seek(MOST_BYTES + 1)  # measures without keeping anything
    if size > MOST_BYTES:
        raise TraceError(f"it holds over {MOST_BYTES >> 30} GiB of JSON. Profile a shorter stretch")
    with progress() as bar, bar.open(path, "rb", description="Reading the trace") as file:
        return (gzip.GzipFile(fileobj=file) if is_packed else file).read().decode("utf-8-sig")


def _read_from_pipe(path: Path) -> list[Trace]:
    """A pipe can be read only once, and SQLite needs a file."""
    with open(path, "rb") as pipe, tempfile.NamedTemporaryFile() as copy:
        while copy.tell() <= MOST_BYTES and (block := pipe.read(1 << 20)):
            copy.write(block)
        if copy.tell() > MOST_BYTES:
            raise TraceError(f"a pipe may bring at most {MOST_BYTES >> 30} GiB. Pass a file")
        copy.flush()
        return _read(Path(copy.name))


def _read(path: Path) -> list[Trace]:
    with open(path, "rb") as file:
        start = file.read(16)
    if start.startswith(b"SQLite format 3"):
        return read_nsight(path)
    if path.suffix in (".nsys-rep", ".qdrep", ".qdstrm"):
        raise TraceError(
            "this is Nsight's own format. Convert it with `nsys export -t sqlite`, and pass that"
        )
    try:
        text = _read_text(path, is_packed=start.startswith(b"\x1f\x8b"))
        envelope = msgspec.json.decode(text, type=Envelope | list[msgspec.Raw])
        if isinstance(envelope, list):
            return [read_chrome(envelope)]
        if envelope.format == FORMAT:
            return [read_saved(text, envelope.version)]
        if envelope.events is not None:
            return [read_chrome(envelope.events)]
    except UnicodeError as error:
        raise TraceError(f"it is neither UTF-8 text nor an SQLite file. {SOURCES}") from error
    except (msgspec.ValidationError, DocumentError, RecursionError) as error:
        raise TraceError(f"it is not laid out as a trace ({str(error).rstrip('.')}). {SOURCES}") from error
    except (msgspec.DecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(
            f"it is cut short or damaged ({error}). Let the profiler finish, and copy the whole file"
        ) from error
    raise TraceError(f"this is not a trace. {SOURCES}")


def _documents(paths: Sequence[Path]) -> list[GraphDocument]:
    found = []
    for path in paths:
        for file in sorted(path.glob("graph-*.json")) if path.is_dir() else [path]:
            try:
                found.append(GraphDocument.load(file))
            except DocumentError as error:
                raise TraceError(f"{file}: {right_command(file, 'show') or error}") from error
    return found


def open_trace(path: Path, graphs: Sequence[Path], process: int | None) -> Trace:
    try:
        with collector_paused():
            traces = _read_from_pipe(path) if path.is_fifo() else _read(path)
    except TraceError as error:
        raise TraceError(f"{path}: {right_command(path, 'report') or f'{error}.'}") from error
    documents = [*traces[0].documents, *_documents(graphs)]
    owners = sorted({document.process for document in documents})
    if not traces[0].process:  # a trace with no host calls does not name its process
        traces[0].process = owners[0] if len(owners) == 1 else process
    traced = sorted(trace.process or 0 for trace in traces)
    chosen = [t for t in traces if process in (None, t.process) and (t.process in owners or not owners)]
    if not chosen:
        raise TraceError(
            f"The trace is of process {traced} and the graphs are of {owners}. "
            "IDs hold within one process, so pass graphs and a --process from the traced run."
        )
    if len(chosen) > 1:
        raise TraceError(f"The trace holds processes {traced}. Choose one with --process.")
    (trace,) = chosen
    trace.documents = [document for document in documents if document.process == trace.process]
    return trace
