"""Labels the forward and the backward pass of each of a model's modules."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

LABELLED = "cuda_graphkit.labelled"


class Entry(NamedTuple):
    """A module that is running, and the number that autograd had for its next node when it began."""

    label: ModuleLabel
    first_node: int


class Running(threading.local):
    """The calling thread's modules, the outermost first."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []


running = Running()


class NodeLabel:
    """The hooks of one autograd node."""

    def __init__(self, labels: list[Any], span: Callable[..., Any]) -> None:
        self.labels, self.span, self.open = labels, span, list[Any]()

    def before(self, *_: object) -> None:
        self.open = [self.span(self.labels)]

    def after(self, *_: object) -> None:
        while self.open:
            self.open.pop().end()


class ModuleLabel:
    """The hooks of one module. They return nothing, which could replace its result."""

    def __init__(self, path: str, kind: str, label: Callable[..., Any], span: Callable[..., Any]) -> None:
        self.forward, self.backward = label(path, module=kind), label(f"{path} backward", module=kind)
        self.span = span

    def enter(self, *_: object) -> None:
        self.forward.__enter__()
        running.entries.append(Entry(self, torch.autograd._get_sequence_nr()))

    def leave(self, module: object, args: object, result: object) -> None:
        self.forward.__exit__()
        labels, entry = [each.label.backward for each in running.entries], running.entries.pop()
        if (
            torch.is_grad_enabled()
            and torch.cuda.is_initialized()
            and torch.cuda.is_current_stream_capturing()
        ):
            self._label_nodes(result, range(entry.first_node, torch.autograd._get_sequence_nr()), labels)

    def _label_nodes(self, result: object, numbers: range, labels: list[Any]) -> None:
        """Those that the module has made, and that none of its parts has labelled already."""
        pending = [each.grad_fn for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        seen = {None}
        while pending:
            if (node := pending.pop()) not in seen and node._sequence_nr() in numbers:
                seen.add(node)
                pending += [each for each, _ in node.next_functions]
                if LABELLED not in node.metadata:
                    hooks = node.metadata[LABELLED] = NodeLabel(labels, self.span)
                    node.register_prehook(hooks.before)
                    node.register_hook(hooks.after)


def label_modules(model: Any, label: Callable[..., Any], span: Callable[..., Any]) -> ExitStack:
    hooks = ExitStack()
    for path, part in model.named_modules():
        labels = ModuleLabel(path or type(part).__name__, type(part).__name__, label, span)
        hooks.enter_context(part.register_forward_pre_hook(labels.enter, prepend=True))
        hooks.enter_context(part.register_forward_hook(labels.leave, always_call=True))
    return hooks
