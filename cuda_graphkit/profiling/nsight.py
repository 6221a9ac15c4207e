"""Reads an Nsight Systems SQLite export, whose tables and columns vary with the release and its options."""

from __future__ import annotations

import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec

from cuda_graphkit._tools_id import join_tools_id
from cuda_graphkit.errors import TraceError
from cuda_graphkit.profiling._progress import progress
from cuda_graphkit.profiling.trace import COPY, FILL, MOST_RECORDS, Record, Trace

TABLES = KERNELS, COPIES, FILLS, WHOLE_LAUNCHES = tuple(
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE")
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
    if not traces:
        raise TraceError("it has no GPU events. Record with `nsys profile -t cuda --cuda-graph-trace=node`")
    return traces


def _query(database: sqlite3.Connection, table: str) -> str:
    columns = {row[1] for row in database.execute(f"PRAGMA table_info({table})")}

    def first_of(*names: str) -> str:
        return f"coalesce({', '.join([*(name for name in names if name in columns), 'NULL', '0'])})"

    kernel = (
        f"(SELECT value FROM StringIds WHERE id = {first_of('mangledName', 'demangledName', 'shortName')})"
    )
    name = {KERNELS: kernel, COPIES: f"'{COPY}'", FILLS: f"'{FILL}'"}.get(
        table, "'[graph ' || graphId || ']'"
    )
    owners = f"graphId, {first_of('graphExecId', 'graphId')}" if table == WHOLE_LAUNCHES else "0, 0"
    return (
        f"SELECT {first_of('globalPid')} >> 24 & 0xFFFFFF, start, max(start, end), "
        f"CAST(coalesce({name}, '') AS TEXT), {first_of('graphNodeId')}, {owners}, "
        f"{first_of('correlationId')}, deviceId, streamId FROM {table} WHERE start >= 0"
    )


def _read(database: sqlite3.Connection) -> list[Trace]:
    # Tables only: a view of one of these names could be a query that never ends.
    present = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    tables = [table for table in TABLES if {table, "StringIds"} <= present]
    total = sum(database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)
    if total > MOST_RECORDS:
        raise TraceError(f"it has over {MOST_RECORDS:,} records. Profile a shorter stretch")
    names: dict[str, int] = {}
    whole_graphs: dict[int, int] = {}
    by_process: dict[int, list[Record]] = {}
    with progress() as bar:
        task = bar.add_task("Reading records", total=total)
        for table in tables:
            rows = database.execute(_query(database, table))
            while batch := rows.fetchmany(50_000):
                for process, start, end, name, node, graph, executable, correlation, device, stream in batch:
                    index = names.setdefault(name, len(names))
                    if table == WHOLE_LAUNCHES:
                        whole_graphs[index], owner = msgspec.convert((graph, executable), tuple[int, int])
                        node = join_tools_id(owner, 0)
                    record = start, end, index, node, correlation, device, stream, 0
                    by_process.setdefault(process, []).append(record)
                bar.advance(task, len(batch))
    return [
        Trace(process, list(names), records, whole_graphs=whole_graphs)
        for process, records in by_process.items()
    ]
