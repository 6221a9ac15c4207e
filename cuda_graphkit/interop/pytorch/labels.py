"""Labels the graph nodes of each module's forward and backward pass, for `gk.label_modules`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

LABELLED = "cuda_graphkit.labelled"


class RunningModule(NamedTuple):
    """A module whose forward pass is running, and the sequence number of its first autograd node."""

    hooks: ModuleHooks
    first_node: int


class ModuleStack(threading.local):
    """The modules that are running on this thread, the outermost first."""

    def __init__(self) -> None:
        self.modules: list[RunningModule] = []


running = ModuleStack()


class NodeHooks:
    """Labels the graph nodes that one autograd node adds while it runs."""

    def __init__(self, labels: list[Any], span: Callable[..., Any]) -> None:
        self.labels, self.span, self.open = labels, span, list[Any]()

    def before(self, *_: object) -> None:
        self.open = [self.span(self.labels)]

    def after(self, *_: object) -> None:
        while self.open:
            self.open.pop().end()


class ModuleHooks:
    """The forward hooks of one module. They return None, since any other value would replace its result."""

    def __init__(self, path: str, kind: str, label: Callable[..., Any], span: Callable[..., Any]) -> None:
        self.forward, self.backward = label(path, module=kind), label(f"{path} backward", module=kind)
        self.span = span

    def enter(self, *_: object) -> None:
        self.forward.__enter__()
        running.modules.append(RunningModule(self, torch.autograd._get_sequence_nr()))

    def leave(self, module: object, args: object, result: object) -> None:
        self.forward.__exit__()
        labels, current = [each.hooks.backward for each in running.modules], running.modules.pop()
        if (
            torch.is_grad_enabled()
            and torch.cuda.is_initialized()
            and torch.cuda.is_current_stream_capturing()
        ):
            self._label_nodes(result, range(current.first_node, torch.autograd._get_sequence_nr()), labels)

    def _label_nodes(self, result: object, numbers: range, labels: list[Any]) -> None:
        """Add hooks to the autograd nodes that this module has made and no submodule has claimed."""
        pending = [each.grad_fn for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        seen = {None}
        while pending:
            if (node := pending.pop()) not in seen and node._sequence_nr() in numbers:
                seen.add(node)
                pending += [each for each, _ in node.next_functions]
                if LABELLED not in node.metadata:
                    hooks = node.metadata[LABELLED] = NodeHooks(labels, self.span)
                    node.register_prehook(hooks.before)
                    node.register_hook(hooks.after)


def label_modules(model: Any, label: Callable[..., Any], span: Callable[..., Any]) -> ExitStack:
    hooks = ExitStack()
    for path, module in model.named_modules():
        labels = ModuleHooks(path or type(module).__name__, type(module).__name__, label, span)
        hooks.enter_context(module.register_forward_pre_hook(labels.enter, prepend=True))
        hooks.enter_context(module.register_forward_hook(labels.leave, always_call=True))
    return hooks
