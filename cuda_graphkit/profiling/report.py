"""The report that users receive, and the forms that it can take."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from cuda_graphkit._files import write_atomically
from cuda_graphkit.profiling import outputs, page, perfetto
from cuda_graphkit.profiling.files import open_trace
from cuda_graphkit.profiling.timings import Timings

SUFFIXES = {".txt": "text", ".json": "json", ".csv": "csv", ".html": "html"}


class Report(Timings):
    """Where a profile's time went. Print it, or `save` it as a page.

    `kernels`, `module_types`, `launches`, `labels`, `nodes`, `unresolved`, `plain` and `breaks` are lists of
    Row, whose shares are of all the recorded time. `unlabelled` is the Row of the nodes without a label,
    `metadata` has each label's by its path, `graphs` has GraphTimes, and `counts` and `notes` say what may
    be missing.
    """

    def render(self, format: str = "text", *, whole: bool = False) -> str:
        """The report as "text", "json", "csv", "html" or "perfetto". Text is shortened unless `whole`."""
        writers = {
            "json": outputs.as_json,
            "csv": outputs.as_csv,
            "html": page.as_html,
            "perfetto": perfetto.as_perfetto,
        }
        if format != "text" and format not in writers:
            raise ValueError(f"format must be text, {', '.join(writers)}; not {format!r}.")
        return outputs.as_text(self, whole) if format == "text" else writers[format](self)

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the whole report, by default in the format that the file's suffix names."""
        format = format or SUFFIXES.get(Path(path).suffix.lower())
        if format is None:
            raise ValueError(f"Name the format, or end the file's name in one of {', '.join(SUFFIXES)}.")
        write_atomically(Path(path), self.render(format, whole=True))

    def __str__(self) -> str:
        return self.render()

    def _repr_html_(self) -> str:
        return page.as_frame(self)


def report_of_files(trace: Path, graphs: Sequence[Path], process: int | None) -> Report:
    return Report(open_trace(trace, graphs, process))
