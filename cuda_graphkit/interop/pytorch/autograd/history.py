"""Gives a replay's results an autograd history, which leads to the user's inputs.

One node for the whole call would make every result depend on every input. Parameters behind an unused result
would then have their hooks called, and a result could not get the gradient of those computed from it. So the
call gets a skeleton of light nodes, with the dependencies that eager has:

- A *result node* produces results. Its backward pass only notes the gradients that arrive.
- An *input node* takes the inputs on which the same results depend. These nodes are made first, so the
  engine runs them last. The first to run calls the whole tape, and each hands out its inputs' gradients.
- A *gate* lies between a result and those that were computed from it. It does nothing unless somebody can
  observe that result's gradient. Then it runs the tape early, and passes on what the later results
  contribute. If a hook or another user of the result changes that gradient, the tape has to run again.

The nodes are linked by empty tensors, called *tokens*, which never get a gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from cuda_graphkit.interop.pytorch.autograd.gradient_flow import Gate, GradientFlow, InputGroup, Producer
from cuda_graphkit.interop.pytorch.autograd.nodes import add_node
from cuda_graphkit.interop.pytorch.autograd.replayed_call import FinishedTape, ReplayedCall


@dataclass(eq=False)
class History:
    """A tape's AttachHistory, which makes the nodes for each replay."""

    tape: FinishedTape
    input_groups: list[InputGroup]
    producers: list[Producer]
    retaining: list[int]  # the results on which the function has called retain_grad()
    token: Any
    anchor: Any  # the input that stands for the leaves which the function has made itself

    def __call__(self, results: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        if not torch.is_grad_enabled():  # the function has turned it on for itself
            with torch.enable_grad():
                return self(results, arrays)
        flow = GradientFlow(ReplayedCall(self.tape, results, arrays), self.input_groups, self.producers)
        attached = self._add_result_nodes(flow, self._add_input_nodes(flow, [*arrays, self.anchor]), results)
        for index in self.retaining:
            attached[index].retain_grad()
        return attached

    def _add_input_nodes(self, flow: GradientFlow, arrays: Sequence[Any]) -> list[Any]:
        """Return the token of each input node."""
        tokens = []
        for index, group in enumerate(self.input_groups):
            inputs = [arrays[position] for position in group.positions]
            (token,) = add_node(partial(flow.leave_at_inputs, index), [self.token], (), *inputs)
            flow.input_nodes.append(weakref.ref(token.grad_fn))
            tokens.append(token)
        return tokens

    def _add_result_nodes(self, flow: GradientFlow, tokens: list[Any], results: Sequence[Any]) -> list[Any]:
        attached, gate_tokens = list(results), dict[int, Any]()
        for index, producer in enumerate(self.producers):
            links = [tokens[at] for at in producer.input_groups] + [gate_tokens[at] for at in producer.gates]
            outputs = [results[at] for at in producer.outputs]
            made = add_node(partial(flow.arrive_at_results, index, tokens), outputs, producer.views, *links)
            for at, tensor in zip(producer.outputs, made, strict=True):
                attached[at] = tensor
            node = weakref.ref(made[0].grad_fn)
            flow.call.roots.append((node, 1 << index))
            if producer.later_results:
                (token,) = add_node(partial(flow.pass_gate, index), [self.token], (), *made)
                flow.gates[index] = Gate(weakref.ref(token.grad_fn), node, [*map(weakref.ref, made)])
                gate_tokens[index] = token
        return attached
