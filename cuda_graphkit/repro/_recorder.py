"""Logs each launch, and dumps the memory of those that are asked for."""

from __future__ import annotations

import itertools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cuda_graphkit._cupti.images import watch_loads
from cuda_graphkit._cupti.subscriber import subscription
from cuda_graphkit._driver import calls
from cuda_graphkit._files import write_atomically
from cuda_graphkit.document import GraphDocument
from cuda_graphkit.document._document import Header
from cuda_graphkit.document._flat import Flat, flatten
from cuda_graphkit.errors import CudaError, GraphKitError, ReproError
from cuda_graphkit.graph._annotations import annotations_of
from cuda_graphkit.graph._exec import GraphExec, launch_recorders
from cuda_graphkit.repro import _survey, format
from cuda_graphkit.repro._machine import current_architecture, read_chunks
from cuda_graphkit.repro.format import Dump, Execution, digest_of, encode
from cuda_graphkit.repro.steps import check_rerunnable

if TYPE_CHECKING:
    from cuda_graphkit.graph._numbering import Source

DEFAULT_LIMIT = 4 << 30

_numbers = itertools.count(1)
_own_logs: set[Path] = set()


@dataclass
class Known:
    """A graph whose document has been written."""

    document: GraphDocument
    digest: str
    flat: list[Flat]
    images: dict[int, str] | None = None


class Recorder:
    def __init__(self, folder: Path, dump: Container[int] | None, max_bytes: int) -> None:
        self.folder, self.wanted, self.room = folder, dump, max_bytes
        self.is_broken = False
        self.lock = threading.RLock()
        self.known: weakref.WeakKeyDictionary[Source, Known] = weakref.WeakKeyDictionary()
        (folder / "blobs").mkdir(parents=True, exist_ok=True)
        if (log := self.log_path()).exists() and log not in _own_logs:
            raise ReproError(f"{folder} has a log of an earlier process with this ID. Use an empty folder.")

    def log_path(self) -> Path:
        return self.folder / f"log-{os.getpid()}.jsonl"

    def store(self, data: memoryview) -> str:
        digest = digest_of(data)
        if not (path := self.folder / "blobs" / digest).exists():
            if len(data) > self.room:
                raise ReproError("The byte limit was reached. Raise max_bytes, or dump fewer executions.")
            write_atomically(path, data, durable=False)
            self.room -= len(data)
        return digest

    def know(self, source: Source | None) -> Known:
        if source is None or not source.is_unchanged():
            raise ReproError(
                "Its graph is unknown, closed or changed. Wrap it with wrap(executable, graph=...)."
            )
        known = self.known.get(source)
        if known is None or len(known.document.tensors) != len(annotations_of(source.graph).tensors):
            document = source.graph.to_document()
            document.executables = []
            text = document.to_json().encode()
            known = self.known[source] = Known(document, digest_of(text), flatten(document))
            path = self.folder / format.document_name(document.process, document.gid, known.digest)
            if not path.exists():
                write_atomically(path, text)
        return known

    def dump_before(self, source: Source, known: Known, stream: int) -> Dump:
        for each in known.flat:
            check_rerunnable(each)
        if known.images is None:
            live = {node.tools_id: node for node in source.nodes()}
            known.images = _survey.find_images(known.flat, live, self.store)
        memory = _survey.find_memory(known.document, known.flat)
        for allocation in memory:
            if allocation.before is not None:
                allocation.before = list(map(self.store, read_chunks(allocation, stream)))
        return Dump(
            current_architecture(), known.images, memory, _survey.locate_tensors(known.document, memory)
        )

    def dump_after(self, dump: Dump, stream: int) -> None:
        try:
            calls.call("cuStreamSynchronize", stream)
        except CudaError as error:  # the program meets it again at its own next call
            dump.fault = str(error)
        for allocation in dump.memory:
            is_readable = allocation.after is not None and dump.fault is None
            allocation.after = list(map(self.store, read_chunks(allocation, stream))) if is_readable else None

    @contextmanager
    def trying(self, execution: Execution) -> Iterator[None]:
        """Trouble with recording never stops the program or its launch."""
        try:
            with calls.relaxed_capture_mode():
                yield
        except GraphKitError as error:
            execution.dump, execution.not_dumped = None, str(error)
        except OSError as error:
            self.is_broken = True
            warnings.warn(
                f"Recording has stopped: {error}. Earlier executions are whole.", RuntimeWarning, stacklevel=1
            )

    @contextmanager
    def launching(self, executable: GraphExec, stream: int) -> Iterator[None]:
        with self.lock:
            execution = Execution(os.getpid(), 0, next(_numbers), time.time_ns())
            if not self.is_broken:
                with self.trying(execution):
                    known = self.know(source := executable._source)
                    execution.gid, execution.document = known.document.gid, known.digest
                    if source and (self.wanted is None or execution.number in self.wanted):
                        execution.dump = self.dump_before(source, known, stream)
            yield
            if execution.dump and not self.is_broken:
                with self.trying(execution):
                    self.dump_after(execution.dump, stream)
            if not self.is_broken:
                with self.trying(execution):
                    self.append(execution)

    def append(self, execution: Execution) -> None:
        path = self.log_path()
        _own_logs.add(path)
        with open(path, "ab") as log:
            header = b"" if log.tell() else encode(Header(format.LOG, format.VERSION)) + b"\n"
            log.write(header + encode(execution) + b"\n")


@contextmanager
def record(
    directory: str | os.PathLike[str],
    *,
    dump: Literal["all"] | Container[int] = "all",
    max_bytes: int = DEFAULT_LIMIT,
) -> Iterator[None]:
    """Log every launch of a cached or wrapped graph into `directory`, for ``cuda-graphkit repro``.

    `dump` holds the numbers of the executions whose memory is saved, which count from 1 in each process.
    Dumps stop at `max_bytes`. A kernel must be loaded inside the block for its image to be seen.
    """
    if dump != "all" and (isinstance(dump, str) or not isinstance(dump, Container)):
        raise TypeError(
            f"dump is 'all' or a collection of execution numbers such as range(3, 6), not {dump!r}."
        )
    if type(max_bytes) is not int or max_bytes < 0:
        raise ValueError(f"max_bytes must be an int of 0 or more, not {max_bytes!r}.")
    recorders = launch_recorders()
    with ExitStack() as stack:
        subscriber = stack.enter_context(subscription())
        recorder = Recorder(Path(directory).resolve(), None if isinstance(dump, str) else dump, max_bytes)
        watch_loads(subscriber, True)
        stack.callback(lambda: watch_loads(subscriber, bool(recorders)))
        recorders.append(recorder)
        stack.callback(recorders.remove, recorder)
        yield
