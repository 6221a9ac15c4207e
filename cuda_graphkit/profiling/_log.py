"""Keeps the documents of the graphs that run during a block, even if they are gone when it ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cuda_graphkit.document import GraphDocument
from cuda_graphkit.graph import GraphExec, wrap
from cuda_graphkit.graph._exec import observers
from cuda_graphkit.graph._ids import id_source
from cuda_graphkit.graph._numbering import Source
from cuda_graphkit.graph._resource import open_executables


class GraphLog:
    def __init__(self) -> None:
        self._launches_before: dict[GraphExec, int] = {}
        self._documents: dict[tuple[int, int], GraphDocument] = {}

    @property
    def documents(self) -> list[GraphDocument]:
        return list(self._documents.values())

    def started(self, executable: GraphExec) -> None:
        self._launches_before.setdefault(executable, executable._launches)

    def ending(self, executable: GraphExec) -> None:
        source: Source | None = executable._source
        if source is None or executable.closed or source.graph.closed:
            return
        before = self._launches_before.get(executable, 0)
        # Another library's launches go uncounted.
        if executable._launches > max(before, source.first_launch) or not executable._is_owned:
            document = source.graph.to_document()
            document.executables = [each for each in document.executables if each.id == executable.id]
            document.executables[0].logged_from = before
            self._documents[executable.id, source.first_launch] = document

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
                self.ending(executable)
            still_open = {each.id for each in open_executables()}
            for (executable_id, _), document in self._documents.items():
                document.executables[0].closed = executable_id not in still_open
            self._launches_before.clear()
