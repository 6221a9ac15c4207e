"""The `cuda-graphkit` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from cuda_graphkit import __version__
from cuda_graphkit._files import is_among_inputs, right_command, write_atomically
from cuda_graphkit.doctor import examine
from cuda_graphkit.document import GraphDocument, picture
from cuda_graphkit.document._names import printable
from cuda_graphkit.errors import DocumentError, GraphKitError
from cuda_graphkit.graph._diff import diff
from cuda_graphkit.repro.commands import add_repro_commands

PICTURES = {"dot": picture.to_dot, "svg": picture.to_svg}
TROUBLE = 2


def _load(path: Path) -> GraphDocument:
    try:
        return GraphDocument.load(path)
    except DocumentError as error:
        raise GraphKitError(f"{path}: {right_command(path, 'show') or error}") from error


def _doctor(options: argparse.Namespace) -> int:
    findings, healthy = examine()
    for topic, finding in findings:
        print(f"{topic + ':':<30}{finding}")
    if options.self_test:
        from cuda_graphkit.self_test import PASSED, self_test

        verdicts = []
        for name, verdict in self_test():
            print(f"{name + ': ':<30}{printable(verdict)}", flush=True)
            verdicts.append(verdict)
        if not verdicts:
            print("Nothing was tested. Install PyTorch, CuPy, numba-cuda or cuda.core.")
        healthy = healthy and set(verdicts) == {PASSED}
    return 0 if healthy else 1


def _show(options: argparse.Namespace) -> int:
    document = _load(options.file)
    kind = options.format or (options.output.suffix[1:].lower() if options.output else None)
    if kind is None and options.label is None:
        from cuda_graphkit.document.summary import summary

        sys.stdout.write(summary(document, options.all))
    elif kind not in PICTURES:
        raise ValueError(
            "Name the picture's format: --format dot or svg, or an output ending in .dot or .svg."
        )
    elif options.output and is_among_inputs(options.output, [options.file]):
        raise ValueError("The picture would overwrite the document. Choose another output.")
    elif options.output:
        write_atomically(options.output, PICTURES[kind](document, options.label))
    else:
        sys.stdout.write(PICTURES[kind](document, options.label))
    return 0


def _diff(options: argparse.Namespace) -> int:
    found = diff(_load(options.old), _load(options.new), addresses=options.addresses, padding=True)
    shown = [each for each in found if each.certain or options.padding]
    for difference in shown:
        print(difference)
    if len(shown) < len(found):
        print(
            f"{len(found) - len(shown)} arguments differ in what may be padding; --padding counts them.",
            file=sys.stderr,
        )
    return 1 if shown else 0


def _report(options: argparse.Namespace) -> int:
    from cuda_graphkit.profiling.outputs import comparison
    from cuda_graphkit.profiling.report import report_of_files

    inputs = [options.trace, *options.graphs, *(options.baseline or ())]
    if options.output and is_among_inputs(options.output, inputs):
        raise ValueError("The report would overwrite one of its inputs. Choose another output.")
    if options.baseline and options.output:
        raise ValueError("A comparison is printed. Leave out --output, or --baseline.")
    report = report_of_files(options.trace, options.graphs, options.process)
    if options.baseline:
        print(
            comparison(report_of_files(options.baseline[0], options.baseline[1:], None), report, options.all)
        )
    elif options.output:
        report.save(options.output, options.format)
    else:
        sys.stdout.write(report.render(options.format or "text", whole=options.all))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cuda-graphkit", description="Look at CUDA graphs.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="say what this machine offers and what it lacks")
    doctor.add_argument(
        "--self-test",
        action="store_true",
        help="compare cached calls with eager ones, for each installed library",
    )
    doctor.set_defaults(run=_doctor)

    show = commands.add_parser("show", help="summarise or draw a graph document")
    show.add_argument("file", type=Path)
    show.add_argument("--all", action="store_true", help="list every node and tensor, with full kernel names")
    show.add_argument("-o", "--output", type=Path, help="write a picture to this .dot or .svg file")
    show.add_argument("--format", choices=PICTURES, help="draw in this format")
    show.add_argument("--label", help="draw only the nodes under this label")
    show.set_defaults(run=_show)

    diff = commands.add_parser("diff", help="compare two documents: exit 0 if equal, 1 if not, 2 on trouble")
    diff.add_argument("old", type=Path)
    diff.add_argument("new", type=Path)
    diff.add_argument("--addresses", action="store_true", help="compare addresses too")
    diff.add_argument("--padding", action="store_true", help="count bytes of structs that may be padding")
    diff.set_defaults(run=_diff)

    report = commands.add_parser(
        "report", help="join a trace with graph documents, and say where the time went"
    )
    report.add_argument(
        "trace", type=Path, help="from prof.save(), `nsys export -t sqlite` or torch.profiler"
    )
    report.add_argument("graphs", type=Path, nargs="*", help="documents, or folders from save_graphs()")
    report.add_argument("--all", action="store_true", help="list every label and node")
    report.add_argument("-o", "--output", type=Path, help="write to this .txt, .json, .csv or .html file")
    report.add_argument("--format", choices=("text", "json", "csv", "html", "perfetto"))
    report.add_argument("--process", type=int, help="the process ID, for a trace of several")
    report.add_argument(
        "--baseline", type=Path, nargs="+", metavar="FILE", help="an earlier trace and its graphs"
    )
    report.set_defaults(run=_report)

    add_repro_commands(commands.add_parser("repro", help="record executions, and rerun them on their own"))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv, argparse.Namespace(argv=argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = options.run(options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit flushes and fails again
        return TROUBLE
    except MemoryError:  # reported below, once the traceback has let go of what was read
        problem = "out of memory. Free some, or use a smaller input, such as a profile of a shorter stretch."
    except (GraphKitError, OSError, ValueError) as error:
        problem = printable(str(error))
    print(f"cuda-graphkit: {problem}", file=sys.stderr)
    return TROUBLE
