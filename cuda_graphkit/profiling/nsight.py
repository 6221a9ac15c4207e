"""Reads an Nsight Systems SQLite export."""

from __future__ import annotations

import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from cuda_graphkit.errors import TraceError
from cuda_graphkit.profiling._progress import progress
from cuda_graphkit.profiling.trace import COPY, FILL, MOST_RECORDS, Record, Trace

TABLES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": "(SELECT value FROM StringIds WHERE id = mangledName)",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"'{COPY}'",
    "CUPTI_ACTIVITY_KIND_MEMSET": f"'{FILL}'",
}
NO_NODES = (
    "it has no records of graph nodes. Record with `nsys profile --cuda-graph-trace=node`, while graphs run"
)


def read_nsight(path: Path) -> list[Trace]:
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            traces = _read(database)
        for trace in traces:
            trace.records = msgspec.convert(trace.records, list[Record])
    except (sqlite3.Error, msgspec.ValidationError) as error:
        raise TraceError(
            f"it is cut short or damaged ({error}). Run `nsys export -t sqlite` again"
        ) from error
    if not any(record[3] for trace in traces for record in trace.records):
        raise TraceError(NO_NODES)
    return traces


def _read(database: sqlite3.Connection) -> list[Trace]:
    # Tables only: a view of one of these names could be a query that never ends.
    present = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    tables = [table for table in TABLES if {table, "StringIds"} <= present]
    total = sum(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)
    if total > MOST_RECORDS:
        raise TraceError(f"it has over {MOST_RECORDS:,} records. Profile a shorter stretch")
    names: dict[str, int] = {}
    by_process: dict[int, list[Record]] = {}
    with progress() as bar:
        task = bar.add_task("Reading records", total=total)
        for table in tables:
            rows = database.execute(
                f"SELECT coalesce(globalPid, 0) >> 24 & 0xFFFFFF, start, max(start, end), "
                f"CAST(coalesce({TABLES[table]}, '') AS TEXT), coalesce(graphNodeId, 0), "
                f"coalesce(correlationId, 0), deviceId, streamId FROM {table} WHERE start >= 0"
            )
            while batch := rows.fetchmany(50_000):
                for process, start, end, name, node, correlation, device, stream in batch:
                    record = (
                        start,
                        end,
                        names.setdefault(name, len(names)),
                        node,
                        correlation,
                        device,
                        stream,
                        0,
                    )
                    by_process.setdefault(process, []).append(record)
                bar.advance(task, len(batch))
    return [Trace(process, list(names), records) for process, records in by_process.items()]
