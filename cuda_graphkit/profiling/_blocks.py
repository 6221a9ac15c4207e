"""The two blocks that users write: one records with CUPTI, the other goes with another profiler."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import TraceError
from cuda_graphkit.profiling._log import GraphLog

if TYPE_CHECKING:
    from cuda_graphkit.profiling.report import Report
    from cuda_graphkit.profiling.trace import Trace

_one_at_a_time = threading.Lock()


class Profile:
    """What a ``profile()`` block recorded. After the block, ask for its `report`, or `save` it."""

    _trace: Trace | None = None

    def _finished(self) -> Trace:
        if self._trace is None:
            raise TraceError("This profile is still recording. Use it after its block has ended.")
        return self._trace

    def report(self) -> Report:
        """Join the records with the graphs that ran."""
        from cuda_graphkit.profiling.report import Report

        return Report(self._finished())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the records and the graphs' documents to one file, for ``cuda-graphkit report``."""
        from cuda_graphkit.profiling.trace import save_trace

        save_trace(self._finished(), Path(path))


def _wait_for_device() -> None:
    # Without a context nothing has run, and after a fault the records so far are still worth having.
    calls.bindings().cuCtxSynchronize()


@contextmanager
def profile(*foreign: object) -> Iterator[Profile]:
    """Record every kernel, copy and fill of this process through CUPTI.

    Cached and wrapped graphs are known already. `foreign` names other libraries' graphs.
    """
    from cuda_graphkit._cupti import activity
    from cuda_graphkit._cupti.subscriber import subscription
    from cuda_graphkit.profiling.trace import MOST_RECORDS, Trace

    if not _one_at_a_time.acquire(blocking=False):
        raise TraceError("Another profile() block is open. End it first.")
    recorded, log = Profile(), GraphLog()
    with ExitStack() as stack:
        stack.callback(_one_at_a_time.release)
        _wait_for_device()
        stack.enter_context(subscription())
        watching = stack.enter_context(ExitStack())
        watching.enter_context(log.watching(foreign))
        activity.start(MOST_RECORDS)
        try:
            yield recorded
        finally:
            _wait_for_device()
            names, records, dropped = activity.stop()
            watching.close()
            recorded._trace = Trace(os.getpid(), names, records, log.documents, dropped)


@contextmanager
def save_graphs(directory: str | os.PathLike[str], *foreign: object) -> Iterator[None]:
    """Save the documents of the graphs that run in the block, to go with another profiler's trace."""
    folder, log = Path(directory), GraphLog()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with log.watching(foreign):
            yield
    finally:
        revisions: Counter[str] = Counter()
        for document in log.documents:
            (executable,) = document.executables
            name = f"graph-{document.process}-{executable.id}-{executable.first_launch}"
            revision = revisions[name]  # which differ in single nodes
            revisions[name] += 1
            document.save(folder / (f"{name}-{revision}.json" if revision else f"{name}.json"))
