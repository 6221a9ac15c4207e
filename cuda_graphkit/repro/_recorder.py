"""Logs each launch of a graph, and dumps the memory of those that are asked for."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from cuda_graphkit._cupti.graph_calls import watch_graph_calls
from cuda_graphkit._cupti.images import watch_loads
from cuda_graphkit._cupti.subscriber import subscription
from cuda_graphkit._driver import calls
from cuda_graphkit.document._flat import flatten
from cuda_graphkit.errors import CudaError, GraphKitError
from cuda_graphkit.graph._exec import GraphExec, launch_recorders
from cuda_graphkit.repro._executables import Executable, Executables, Snapshot
from cuda_graphkit.repro._memory import read_chunks
from cuda_graphkit.repro._survey import Kernels, dump_memory, locate_tensors
from cuda_graphkit.repro._writer import Writer
from cuda_graphkit.repro.format import Dump, Execution
from cuda_graphkit.repro.steps import check_rerunnable

if TYPE_CHECKING:
    from cuda_graphkit.graph._numbering import Source

DEFAULT_LIMIT = 4 << 30
PER_THREAD_STREAM = 2

_numbers = itertools.count(1)
_executables = Executables()


class LaunchFailed(Exception):
    """Leaves a launch's context without logging it. The program has the driver's own error."""


class ThreadState(threading.local):
    launch: ExitStack | None = None  # from the start to the end of another library's launch
    is_launching = False


_thread = ThreadState()


class Written:
    """An executable's document as it was last written."""

    def __init__(self, executable: Executable, writer: Writer, kernels: Kernels) -> None:
        self.document, self.has_changes = executable.document(), executable.is_changed()
        self.digest, self.flat = writer.store_document(self.document), flatten(self.document)
        self.kernels = kernels


class Recorder:
    def __init__(self, writer: Writer, dump: Container[int] | None) -> None:
        self._writer, self._wanted = writer, dump
        self._is_broken = False
        self._lock = threading.RLock()
        self._written: weakref.WeakKeyDictionary[Snapshot, Written] = weakref.WeakKeyDictionary()

    def _document(self, executable: Executable, is_dumped: bool) -> Written:
        """Nodes may change before every launch, so only a dump gets a new document for that."""
        last = self._written.get(snapshot := executable.snapshot)
        if (
            last is None
            or len(last.document.tensors) != len(snapshot.tensors())
            or (is_dumped and (last.has_changes or executable.is_changed()))
        ):
            kernels = last.kernels if last else Kernels(self._writer.store_image)
            self._written[snapshot] = Written(executable, self._writer, kernels)
        return self._written[snapshot]

    def _before(self, execution: Execution, executable: Executable, stream: int) -> None:
        is_dumped = self._wanted is None or execution.number in self._wanted
        written = self._document(executable, is_dumped)
        execution.gid, execution.document = written.document.gid, written.digest
        execution.not_dumped = executable.problem
        if is_dumped and not executable.problem:
            for each in written.flat:
                check_rerunnable(each)
            images, variables = written.kernels.find(written.flat, executable.code())
            memory = dump_memory(written.document, written.flat, variables, stream, self._writer.store_chunk)
            tensors = locate_tensors(written.document, memory)
            execution.dump = Dump(
                calls.current_architecture(), images, memory, tensors, variables=tuple(variables)
            )

    def _after(self, dump: Dump, stream: int) -> None:
        try:
            calls.call("cuStreamSynchronize", stream)
        except CudaError as error:  # the program meets it again at its own next call
            dump.fault = str(error)
        for each in (*dump.memory, *dump.variables):
            is_readable = each.after is not None and dump.fault is None
            each.after = (
                list(map(self._writer.store_chunk, read_chunks(each, stream))) if is_readable else None
            )

    @contextmanager
    def _trying(self, execution: Execution) -> Iterator[None]:
        """Trouble with recording never stops the program or its launch."""
        try:
            with calls.relaxed_capture_mode():
                yield
        except GraphKitError as error:
            execution.dump, execution.not_dumped = None, str(error)
        except OSError as error:
            self._is_broken = True
            warnings.warn(
                f"Recording has stopped: {error}. Earlier executions are whole.", RuntimeWarning, stacklevel=1
            )

    def launching(self, executable: GraphExec, stream: int) -> AbstractContextManager[None]:
        """The context of a launch by the cache or by a GraphExec."""
        return self.around_launch(int(executable.handle), stream, executable._source)

    @contextmanager
    def around_launch(self, handle: int, stream: int, source: Source | None) -> Iterator[None]:
        with self._lock:
            execution = Execution(os.getpid(), 0, next(_numbers), time.time_ns())
            if not self._is_broken:
                with self._trying(execution):
                    self._before(execution, _executables.find(handle, source), stream)
            try:
                _thread.is_launching = True
                yield
            finally:
                _thread.is_launching = False
            if execution.dump and not self._is_broken:
                with self._trying(execution):
                    self._after(execution.dump, stream)
            if not self._is_broken:
                with self._trying(execution):
                    self._writer.log(execution)


def _is_worth_recording(handle: int, stream: int) -> bool:
    """A launch into a capture runs nothing. The cache launches empty graphs to advance generators."""
    failed, is_capturing = calls.bindings().cuStreamIsCapturing(stream)
    return not (failed or is_capturing or _executables.is_empty(handle))


def _on_graph_call(call: str, parameters: int, status: int | None) -> None:
    words = ctypes.cast(parameters, ctypes.POINTER(ctypes.c_uint64))
    if call == "cuGraphExecDestroy":
        if status is None:  # afterwards, another thread's new executable may have the handle
            _executables.forget(words[0])
    elif not call.startswith("cuGraphLaunch"):
        if status == 0:
            with calls.relaxed_capture_mode():
                _executables.apply(call, words)
    else:
        # An interrupt can leave a launch open, and then the next call's start closes it.
        launch, _thread.launch = _thread.launch, None
        with suppress(LaunchFailed), launch or ExitStack():
            if status != 0:
                raise LaunchFailed
        stream = words[1] or (PER_THREAD_STREAM if call.endswith("_ptsz") else 0)
        if status is None and not _thread.is_launching and _is_worth_recording(words[0], stream):
            for recorder in launch_recorders()[-1:]:
                _thread.launch = ExitStack()
                _thread.launch.enter_context(recorder.around_launch(words[0], stream, None))


@contextmanager
def recording(writer: Writer, dump: Container[int] | None) -> Iterator[None]:
    recorders = launch_recorders()

    def watch() -> None:
        watch_loads(subscriber, bool(recorders))
        watch_graph_calls(subscriber, _on_graph_call if recorders else None)
        if not recorders:
            _executables.clear()

    with subscription() as subscriber:
        recorders.append(recorder := Recorder(writer, dump))
        try:
            watch()
            yield
        finally:
            recorders.remove(recorder)
            watch()


@contextmanager
def record(
    directory: str | os.PathLike[str],
    *,
    dump: Literal["all"] | Container[int] = "all",
    keep_last: int | None = None,
    max_bytes: int = DEFAULT_LIMIT,
) -> Iterator[None]:
    """Log every launch of a graph, by any library, into `directory`, for ``cuda-graphkit repro``.

    `dump` holds the numbers of the executions whose memory is saved, which count from 1 in each process.
    With `keep_last`, only that many of the latest dumps are kept. Dumps stop at `max_bytes`.
    A kernel must be loaded inside the block for its image to be seen.
    """
    if dump != "all" and (isinstance(dump, str) or not isinstance(dump, Container)):
        raise TypeError(
            f"dump is 'all' or a collection of execution numbers such as range(3, 6), not {dump!r}."
        )
    writer = Writer(Path(directory).resolve(), max_bytes, keep_last)
    with recording(writer, None if isinstance(dump, str) else dump):
        older = writer.mark_start()
        yield
    if older and not writer.has_logged():
        message = f"Nothing was recorded, and {directory} holds only an older run."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
