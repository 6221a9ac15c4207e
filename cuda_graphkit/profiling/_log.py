"""Keeps the documents of the graphs that run during a block, even if they are gone when it ends."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from cuda_graphkit.document import GraphDocument
from cuda_graphkit.graph import GraphExec, wrap
from cuda_graphkit.graph._exec import observers
from cuda_graphkit.graph._ids import id_source
from cuda_graphkit.graph._numbering import Source
from cuda_graphkit.graph._resource import open_executables
from cuda_graphkit.graph.params import KernelParams


def _work_changed_in(source: Source) -> Hashable:
    """The changes to single nodes that a profiler's records can show. Arguments are not among them."""
    updated = source.updated.items()
    kernels = frozenset((at, each.name, each.grid) for at, each in updated if isinstance(each, KernelParams))
    return source.disabled, kernels


class GraphLog:
    """Holds a document for each form in which an executable was launched."""

    def __init__(self) -> None:
        self._launches_before: dict[GraphExec, int] = {}
        self._launches_logged: dict[GraphExec, int] = {}
        self._documents: dict[tuple[int, int, Hashable], GraphDocument] = {}

    @property
    def documents(self) -> list[GraphDocument]:
        return list(self._documents.values())

    def started(self, executable: GraphExec) -> None:
        self._launches_before.setdefault(executable, executable._launches)
        self._launches_logged[executable] = executable._launches

    def changing(self, executable: GraphExec) -> None:
        source, launches = executable._source, executable._launches
        if source is None or executable.closed or source.graph.closed:
            return
        # Another library's launches go uncounted.
        if launches > self._launches_logged.get(executable, 0) or not executable._is_owned:
            self._launches_logged[executable] = launches
            key = executable.id, source.first_launch, _work_changed_in(source)
            if key not in self._documents or self._documents[key].id != source.graph.id:
                self._documents[key] = executable.to_document()
            (logged,) = self._documents[key].executables
            logged.launches = launches - source.first_launch
            logged.logged_from = self._launches_before.get(executable, 0)

    @contextmanager
    def watching(self, foreign: Sequence[object]) -> Iterator[None]:
        id_source()
        named = [wrap(each, executable=True) for each in foreign]
        if not all(isinstance(each, GraphExec) and each._source for each in named):
            raise ValueError(
                "An executable and its graph are both needed. Make a PyTorch graph with keep_graph=True and "
                "instantiate it; for others, pass wrap(executable, graph=definition)."
            )
        for executable in open_executables():
            self.started(executable)
        observers.append(self)
        try:
            yield
        finally:
            observers.remove(self)
            for executable in self._launches_before:
                self.changing(executable)
            still_open = {each.id for each in open_executables()}
            for (executable_id, *_), document in self._documents.items():
                document.executables[0].closed = executable_id not in still_open
            self._launches_before.clear()
            self._launches_logged.clear()
