"""The one comparison of two graphs, behind `diff` and the cache's audit."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from cuda_graphkit._demangle import demangle
from cuda_graphkit.document._addresses import word_at
from cuda_graphkit.document._attributes import ACCESS_POLICY
from cuda_graphkit.document._document import GraphDocument
from cuda_graphkit.document._names import clipped, label_path, node_name
from cuda_graphkit.document._values import shown_argument
from cuda_graphkit.document.model import GraphBody, Kernel, Node, Tensor

# Aligning is quadratic, so longer stretches of differing nodes are paired by position.
LONGEST_ALIGNED = 3000

SameAddress = Callable[[int, int], bool]


class Difference(NamedTuple):
    """One way in which two graphs differ. `certain` is False where it may be only a struct's padding."""

    place: str
    what: str
    certain: bool = True

    def __str__(self) -> str:
        return f"{self.place}: {self.what}"


def compare(
    old: GraphDocument, new: GraphDocument, same_address: SameAddress, is_noise: SameAddress | None = None
) -> list[Difference]:
    """List how two graphs differ, apart from their IDs and the one-word arguments that are noise."""
    comparison = Comparison(old, new, same_address, is_noise)
    return [*comparison.graphs(old.graphs[0], new.graphs[0], ""), *comparison.tensors()]


def _align(old: list[Node], new: list[Node]) -> list[tuple[int, int]]:
    a, b = ([(node.type, node.kernel.name if node.kernel else "") for node in nodes] for nodes in (old, new))
    shortest = min(len(a), len(b))
    head = next((index for index in range(shortest) if a[index] != b[index]), shortest)
    tail = next(
        (index for index in range(shortest - head) if a[-1 - index] != b[-1 - index]), shortest - head
    )
    middle_a, middle_b = a[head : len(a) - tail], b[head : len(b) - tail]
    if max(len(middle_a), len(middle_b)) <= LONGEST_ALIGNED:
        blocks = difflib.SequenceMatcher(None, middle_a, middle_b, autojunk=False).get_opcodes()
    else:
        blocks = [("replace", 0, len(middle_a), 0, len(middle_b))]
    pairs = [(index, index) for index in range(head)]
    for _, a_start, a_stop, b_start, b_stop in blocks:
        pairs += zip(range(head + a_start, head + a_stop), range(head + b_start, head + b_stop), strict=False)
    return pairs + list(zip(range(len(a) - tail, len(a)), range(len(b) - tail, len(b)), strict=True))


def _place(prefix: str, index: int, node: Node) -> str:
    where = f" in {clipped(node.labels[-1].name)}" if node.labels else ""
    return f"{prefix}node {index} ({node_name(node)}{where})"


class Comparison:
    """Walks two documents side by side."""

    def __init__(
        self, old: GraphDocument, new: GraphDocument, same_address: SameAddress, is_noise: SameAddress | None
    ) -> None:
        self.old, self.new, self.same_address, self.is_noise = old, new, same_address, is_noise

    def graphs(self, old: GraphBody, new: GraphBody, prefix: str) -> Iterator[Difference]:
        pairs = _align(old.nodes, new.nodes)
        for graph, side, verb in ((old, 0, "removed"), (new, 1, "added")):
            paired = {pair[side] for pair in pairs}
            for index, node in enumerate(graph.nodes):
                if index not in paired:
                    yield Difference(_place(prefix, index, node), verb)
        for a, b in pairs:
            before, after = old.nodes[a], new.nodes[b]
            for what, certain in self.nodes(before, after):
                yield Difference(_place(prefix, a, before), what, certain)
            for body, (left, right) in enumerate(zip(before.children, after.children, strict=False)):
                inner = f"{prefix}node {a}, graph {body}, "
                yield from self.graphs(self.old.graphs[left], self.new.graphs[right], inner)
        yield from self.edges(old, new, pairs, prefix)

    def edges(
        self, old: GraphBody, new: GraphBody, pairs: list[tuple[int, int]], prefix: str
    ) -> Iterator[Difference]:
        as_old = {b: a for a, b in pairs}
        old_names = {node.local_id: str(index) for index, node in enumerate(old.nodes)}
        new_names = {
            node.local_id: str(as_old.get(index, f"new {index}")) for index, node in enumerate(new.nodes)
        }
        before, after = (
            dict.fromkeys(
                (names[e.source], names[e.target], e.from_port, e.to_port, e.type) for e in graph.edges
            )
            for graph, names in ((old, old_names), (new, new_names))
        )
        for edges, others, verb in ((before, after, "removed"), (after, before, "added")):
            for edge in edges:
                if edge not in others:
                    data = f" (ports {edge[2]} and {edge[3]}, type {edge[4]})" if any(edge[2:]) else ""
                    yield Difference(f"{prefix}edge {edge[0]} -> {edge[1]}{data}", verb)

    def nodes(self, old: Node, new: Node) -> Iterator[tuple[str, bool]]:
        if old.type != new.type or (old.kernel and new.kernel and old.kernel.name != new.kernel.name):
            name = node_name(new)
            if new.kernel and name == node_name(old):
                name = clipped(demangle(new.kernel.name), 400)
            yield f"became {name}", True
            return
        for field in ("kernel", "copy", "fill", "memory", "condition"):
            for what in self.fields(
                "" if field == "kernel" else field, getattr(old, field), getattr(new, field)
            ):
                yield what, True
        for what in self.fields("labels", label_path(old), label_path(new)):
            yield what, True
        for what in self.fields("the number of nested graphs", len(old.children), len(new.children)):
            yield what, True
        if old.kernel and new.kernel:
            before, after = old.kernel.arguments, new.kernel.arguments
            if [len(each.data) for each in before] != [len(each.data) for each in after]:
                yield "the number or sizes of its arguments changed", True
                return
            for index, (a, b) in enumerate(zip(before, after, strict=True)):
                if a.data != b.data and (found := self.argument(old.kernel, new.kernel, index)):
                    yield f"argument {index} {found[0]}", found[1]

    def fields(self, name: str, old: Any, new: Any) -> Iterator[str]:
        if isinstance(old, msgspec.Struct):
            for field in old.__struct_fields__:
                if field != "arguments":
                    yield from self.fields(
                        f"{name} {field}".strip(), getattr(old, field), getattr(new, field)
                    )
        elif name == "attributes":
            for key in {**old, **new}:
                was, now = old.get(key, "the usual"), new.get(key, "the usual")
                is_moved = key == ACCESS_POLICY and len(was) > 1 and was[1:] == now[1:]
                if was != now and not (is_moved and self.same_address(was[0], now[0])):
                    yield f"{clipped(key)} changed from {clipped(str(was))} to {clipped(str(now))}"
        elif name.endswith("address"):
            if old != new and not self.same_address(old, new):
                yield f"{name} changed from {old:#x} to {new:#x}"
        elif old != new:
            yield f"{name} changed from {clipped(str(old), 200)} to {clipped(str(new), 200)}"

    def argument(self, before: Kernel, after: Kernel, index: int) -> tuple[str, bool] | None:
        old, new, is_cpp = before.arguments[index], after.arguments[index], before.name.startswith("_Z")
        start, stop = old.significant or (0, 0)
        a, b = old.data, bytearray(new.data)
        if len(a) == 8 and self.is_noise and self.is_noise(word_at(a, 0), word_at(new.data, 0)):
            return None
        # An address whose memory has since been freed is known as one on only one side.
        for offset in {*old.pointers, *new.pointers}:
            was, now = word_at(a, offset), word_at(new.data, offset)
            if was == now or (was and now and self.same_address(was, now)):
                b[offset : offset + 8] = a[offset : offset + 8]
            elif start <= offset < stop or (not is_cpp and offset in old.pointers and offset in new.pointers):
                return f"points to {now:#x} instead of {was:#x}", True
        if a[start:stop] != b[start:stop]:
            return f"changed from {shown_argument(before, index)} to {shown_argument(after, index)}", True
        if a != b and old.significant is None:
            first = next(at for at in range(len(a)) if a[at] != b[at])
            return f"differs from byte {first} of {len(a)}, which may be padding", False
        return None

    def tensors(self) -> Iterator[Difference]:
        before, after = ({each.tid: each for each in document.tensors} for document in (self.old, self.new))
        for tid, tensor in {**after, **before}.items():
            if tid not in before or tid not in after:
                yield Difference(_tensor_place(tensor), "added" if tid in after else "removed")
            else:
                for what in self.fields("", tensor, after[tid]):
                    yield Difference(_tensor_place(tensor), what)


def _tensor_place(tensor: Tensor) -> str:
    return f"tensor {tensor.tid}" + (f" ({clipped(tensor.name)})" if tensor.name else "")
