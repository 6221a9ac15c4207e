"""`cuda-graphkit repro`."""

from __future__ import annotations

import argparse
import atexit
import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from cuda_graphkit._files import is_among_inputs
from cuda_graphkit.errors import ReproError
from cuda_graphkit.repro import nans, shrink
from cuda_graphkit.repro._children import run_child
from cuda_graphkit.repro._machine import AddressTaken
from cuda_graphkit.repro._recorder import DEFAULT_LIMIT, recording
from cuda_graphkit.repro._writer import Writer
from cuda_graphkit.repro.archive import Rerun, open_archive, write_archive
from cuda_graphkit.repro.format import Execution
from cuda_graphkit.repro.plan import write_plan
from cuda_graphkit.repro.storage import Blobs, Recording

SETTINGS_VARIABLE, ATTEMPT_VARIABLE = "CUDA_GRAPHKIT_RECORD", "CUDA_GRAPHKIT_ATTEMPT"
MOST_ATTEMPTS = 5


class Numbers:
    """Execution numbers as a user types them: all, none, or 3,7-9,20-."""

    def __init__(self, text: str) -> None:
        self.text, self.ranges = text, []
        for part in {"all": ["1-"], "none": []}.get(text, text.split(",")):
            found = re.fullmatch(r"\s*([0-9]{1,18})\s*(-\s*([0-9]{0,18}))?\s*", part)
            if found is None:
                raise argparse.ArgumentTypeError(
                    f"expected all, none or numbers such as 3,7-9,20-, not {text!r}"
                )
            self.ranges.append(
                range(int(found[1]), int(found[3] or (sys.maxsize if found[2] else found[1])) + 1)
            )

    def __contains__(self, number: object) -> bool:
        return any(number in each for each in self.ranges)


def _tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("a tolerance is a finite number of 0 or more")
    return float(text)


def _uid(text: str) -> tuple[int, int]:
    if not re.fullmatch(r"[0-9]{1,18}=-?[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"expected TID=UID, such as 1=100, not {text!r}")
    return int(text.partition("=")[0]), int(text.partition("=")[2])


def record_this_process() -> None:
    folder, dump, keep_last, max_bytes = json.loads(os.environ[SETTINGS_VARIABLE])
    stack = ExitStack()
    stack.enter_context(recording(Writer(Path(folder), max_bytes, keep_last), Numbers(dump)))
    atexit.register(stack.close)


def _record(options: argparse.Namespace) -> int:
    folder = options.output.resolve()
    writer = Writer(folder, options.max_bytes, options.keep_last)
    with recording(writer, None):  # what would fail in the program fails here, before it has run
        older = writer.mark_start()
    paths = [str(Path(__file__).with_name("_startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = json.dumps([str(folder), options.dump.text, options.keep_last, options.max_bytes])
    status = run_child(
        options.command, {**os.environ, "PYTHONPATH": os.pathsep.join(paths), SETTINGS_VARIABLE: settings}
    )
    if set(folder.glob("log-*.jsonl")) <= older:
        print(
            "cuda-graphkit: nothing was recorded. The program must be Python, and launch a CUDA graph."
            + f" {options.output} holds only an older run." * bool(older),
            file=sys.stderr,
        )
    return status


def _open(path: Path) -> tuple[list[Execution], set[int], Blobs]:
    """Return the executions, the processes of the latest run, and the blobs."""
    if path.is_dir():
        found = Recording(path)
        return found.executions, found.latest, found.blob
    executions, blobs = open_archive(path)
    return executions, {each.process for each in executions}, blobs


def _choose(options: argparse.Namespace, everything: bool = False) -> list[Rerun]:
    """The chosen execution, all that have dumps, or the last of those."""
    if getattr(options, "output", None) and is_among_inputs(options.output, [options.source]):
        raise ReproError("The output would overwrite its source. Choose another name.")
    executions, latest, blobs = _open(options.source)
    processes = latest if options.process is None else {options.process}
    if not processes:
        raise ReproError(
            f"The latest run into {options.source} recorded nothing. "
            f"For an older run, name its process: --process {executions[-1].process}."
        )
    found = [
        each for each in executions if options.execution in (None, each.number) and each.process in processes
    ]
    if not found:
        raise ReproError(f"There is no such execution. `repro list {options.source}` shows them.")
    if options.execution is not None and len(found) > 1:
        raise ReproError(
            f"Several processes have an execution {options.execution}. Choose one with --process."
        )
    dumped = [each for each in found if each.dump] or found[-1:]
    if getattr(options, "first_nan", False):
        rerun, symptom = nans.first_bad(Rerun(each, blobs) for each in dumped)
        print(f"Execution {rerun.execution.number} is the first dump with {symptom}.", file=sys.stderr)
        return [rerun]
    return [Rerun(each, blobs) for each in (dumped if everything else dumped[-1:])]


def _list(options: argparse.Namespace) -> int:
    from cuda_graphkit._tables import table_text

    def state(execution: Execution) -> str:
        if (dump := execution.dump) is None:
            return execution.not_dumped or "not asked for"
        return (
            f"{len(dump.tensors)} tensors, {sum(each.size for each in dump.memory):,} bytes"
            + ", faulted" * bool(dump.fault)
        )

    executions, latest, _ = _open(options.source)
    rows = [
        (
            each.process,
            each.gid or None,
            each.number,
            "older run: " * (each.process not in latest) + state(each),
        )
        for each in (executions if options.all else executions[-30:])
    ]
    print(table_text(("Process", "gid", "Execution", "Dump"), rows, whole=True).strip("\n"))
    if len(rows) < len(executions):
        print(f" … after {len(executions) - len(rows):,} more (--all lists them)")
    return 0


def _report_written(path: Path, what: str) -> None:
    is_stdout = path.exists() and os.path.samestat(path.stat(), os.fstat(1))
    print(
        f"Wrote {what} to {path} ({path.stat().st_size:,} bytes).\n"
        "It holds your data and kernels: every allocation that the nodes reach, whole. Share it accordingly.",
        file=sys.stderr if is_stdout else sys.stdout,
    )


def _extract(options: argparse.Namespace) -> int:
    reruns = _choose(options, options.all)
    write_archive(options.output, reruns)
    _report_written(
        options.output,
        f"{len(reruns)} executions" if options.all else f"execution {reruns[0].execution.number}",
    )
    return 0


def _run(options: argparse.Namespace) -> int:
    reruns = _choose(options, everything=True)
    for rerun in reruns:
        try:
            verdict = rerun.check(options.rtol, options.atol)
        except AddressTaken:
            if len(reruns) == 1:
                raise
            # Starting over would repeat the earlier executions, which may be what took the address.
            if status := _hand_over("run", options.source, rerun, rtol=options.rtol, atol=options.atol):
                return status
            continue
        print(f"Execution {rerun.execution.number}: {verdict.text}")
        if not verdict.matches:
            return 1
    return 0


def _shrink(options: argparse.Namespace) -> int:
    (rerun,) = _choose(options)
    if options.label is not None:
        kept = shrink.find_label(rerun, options.label)
    elif options.node is not None:
        kept = shrink.find_node(rerun, options.node)
    else:
        position, text = nans.find_culprit(rerun, options.nan)
        print(text, flush=True)
        # A fault ends this process's use of the GPU.
        node = rerun.flat[position].node.tools_id
        return _hand_over("shrink", options.source, rerun, output=options.output, node=node)
    write_archive(options.output, [shrink.cut(rerun, kept)])
    _report_written(options.output, f"{len(kept):,} of {len(rerun.flat):,} nodes")
    return 0


def _plan(options: argparse.Namespace) -> int:
    write_plan(options.output, _choose(options)[0], dict(options.uid), options.keep_the_rest)
    _report_written(options.output, "a plan")
    return 0


def _in_fresh_process(argv: Sequence[object], attempt: int) -> int:
    sys.stdout.flush()
    env = {**os.environ, ATTEMPT_VARIABLE: str(attempt)}
    return run_child([sys.executable, "-m", "cuda_graphkit", *map(str, argv)], env)


def _hand_over(command: str, source: Path, rerun: Rerun, **flags: object) -> int:
    """Run a command on this one execution, in a fresh process."""
    flags.update(execution=rerun.execution.number, process=rerun.execution.process)
    return _in_fresh_process(
        ["repro", command, *(f"--{name}={flags[name]}" for name in flags), "--", source], 0
    )


def _retrying(command: Callable[[argparse.Namespace], int]) -> Callable[[argparse.Namespace], int]:
    def attempt(options: argparse.Namespace) -> int:
        try:
            return command(options)
        except AddressTaken:
            attempts = int(os.environ.get(ATTEMPT_VARIABLE, 0)) + 1
            if attempts >= MOST_ATTEMPTS:
                raise
        return _in_fresh_process(options.argv, attempts)

    return attempt


def add_repro_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, output: str | None = None
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        if output:
            command.add_argument("-o", "--output", type=Path, default=Path(output), help=f"default: {output}")
        if name != "record":
            command.add_argument("source", type=Path, help="a recording's folder, or an archive")
        if name not in ("record", "list"):
            command.add_argument("--execution", type=int, help="its number in `repro list`")
            command.add_argument("--process", type=int)
        return command

    command = add("record", _record, "run a Python program, and record its graphs' executions", "recording")
    command.add_argument(
        "--dump", type=Numbers, default=Numbers("all"), help="all, none, or such as 3,7-9,20-"
    )
    command.add_argument("--keep-last", type=int, metavar="N", help="keep only the last N dumps")
    command.add_argument("--max-bytes", type=int, default=DEFAULT_LIMIT, help="of dumps, for each process")
    command.add_argument("command", nargs="+", help="after --, the program and its arguments")

    add("list", _list, "show the executions").add_argument("--all", action="store_true")
    command = add("extract", _extract, "make an archive of the last dumped execution, or others", "repro.zip")
    choice = command.add_mutually_exclusive_group()
    choice.add_argument(
        "--nan", dest="first_nan", action="store_true", help="the first with a NaN or an infinity"
    )
    choice.add_argument("--all", action="store_true", help="every execution that has a dump")

    command = add(
        "run", _retrying(_run), "run an archive's GPU code: exit 0 if it matches, 1 if not, 2 on trouble"
    )
    command.add_argument("--rtol", type=_tolerance, default=0.0)
    command.add_argument("--atol", type=_tolerance, default=0.0)

    choice = add(
        "shrink", _retrying(_shrink), "cut an execution down", "shrunk.zip"
    ).add_mutually_exclusive_group(required=True)
    choice.add_argument("--label", help="to the nodes from the first to the last with this label")
    choice.add_argument(
        "--node", type=lambda text: int(text, 0), help="to the node with this local ID or tools ID"
    )
    choice.add_argument(
        "--nan", action="store_true", help="to the first node that yields a NaN, overflows or faults"
    )
    choice.add_argument("--fault", action="store_true", help="to the first node that faults")

    command = add("plan", _plan, "make a plan, which Plan.load runs on new data", "plan.zip")
    command.add_argument("--uid", type=_uid, action="append", default=[], metavar="TID=UID")
    command.add_argument(
        "--keep-the-rest", action="store_true", help="tensors without a uid keep their contents"
    )
