"""Short, safe names for nodes."""

from __future__ import annotations

import functools
import math
import re

from cuda_graphkit._demangle import demangle
from cuda_graphkit.document.model import Node

LONGEST_NAME = 70
# Generic launchers say what they do only in their template arguments.
OPERATION = re.compile(r"\b(\w+(?:Functor\w*|_kernel_cuda|_kernel_impl|_cuda_out|_kernel|Ops))\b")
NOT_OPERATIONS = re.compile(r"gpu_kernel_impl\w*|[AB]?(Unary|Binary)Functor")
LAUNCHERS = frozenset({"Kernel", "Kernel2", "kernel", "device_kernel", "kernel_impl"})
RETURN_TYPE = re.compile(r"^(void|std::enable_if<.*?>::type) ")
FIRST_ARGUMENT = re.compile(r"(?:\w+::)*([^\W\d]\w*)")


def printable(text: str) -> str:
    """Escape control characters, so that a file's text cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clipped(text: str, length: int = LONGEST_NAME) -> str:
    return printable(text if len(text) <= length else text[: length - 1] + "…")


@functools.lru_cache(maxsize=8192)
def short_kernel_name(name: str) -> str:
    readable = demangle(name)
    if readable == name and not (name.startswith("void ") or "::" in name):  # PyTorch's come demangled
        return clipped(name)
    readable = readable.replace("(anonymous namespace)::", "")
    qualified, *rest = re.split(r"[<(]", RETURN_TYPE.sub("", readable), maxsplit=1)
    function = qualified.rpartition("::")[2]
    operations = (each for each in OPERATION.findall("".join(rest)) if not NOT_OPERATIONS.fullmatch(each))
    operation = next(operations, None)
    if function in LAUNCHERS and (first := FIRST_ARGUMENT.match(readable.partition(f"{function}<")[2])):
        operation = first[1]
    return clipped(f"{function}<{operation}>" if operation else function)


def node_name(node: Node) -> str:
    if node.kernel:
        return short_kernel_name(node.kernel.name)
    if node.copy:
        return f"copy of {math.prod(node.copy.extent)} bytes"
    if node.fill:
        return f"fill of {node.fill.width * node.fill.height * node.fill.element_size} bytes"
    if node.type == "conditional":
        return clipped(f"conditional ({node.condition or 'bodies not exported'})")
    return "child graph" if node.type == "graph" else clipped(node.type)


def graph_title(name: str | None, graph_id: int) -> str:
    return f"{clipped(name)} (graph {graph_id})" if name else f"Graph {graph_id}"


def label_path(node: Node) -> tuple[str, ...]:
    return tuple(label.name for label in node.labels)
