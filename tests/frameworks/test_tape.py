"""The history of a replay's results, against eager's. These tapes run on the host, with real values."""

import gc
import weakref
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import gpu_library

torch = gpu_library("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from cuda_graphkit.interop.base import Uncacheable  # noqa: E402
from cuda_graphkit.interop.pytorch.adapter import Adapter  # noqa: E402
from cuda_graphkit.interop.pytorch.autograd.tape import SAVING_HOOK_METHODS  # noqa: E402


class HostContext:
    """The cache's side of a tape whose saved tensors are all constants."""

    held = ()

    def __init__(self, proxies):
        self.positions = {id(each): index for index, each in enumerate(proxies)}
        self.memory, self.runs = self, 0

    def position_of(self, proxy):
        return self.positions[id(proxy)]

    def path_of(self, value):
        return None

    def cache_backward(self, backward):
        def counted(*args):
            self.runs += 1
            return backward(*args)

        return counted

    def holds(self, address):
        return False

    def set_pending(self, call):
        self.pending = weakref.ref(call)

    def disable(self, reason):
        self.reason = reason

    def with_activations_of(self, call, function, *args):
        return function(*args)


def replayed(function, inputs, builtins=()):
    """Return the function's results, with the history that a replay gives them, and the tape's context."""
    tape = Adapter().tape(())
    proxies = [tape.proxy(each, each) for each in inputs]
    with ExitStack() as stack:
        tape.record(stack)
        results = function(*proxies)
    tape.runs_user_code(results, builtins)
    attach = tape.finish(results, context := HostContext(proxies))
    return attach([each.detach() for each in results], inputs), context


def like_eager(function, count, use, dtype=torch.bfloat16, tolerance=0, builtins=()):
    """`use(results, inputs)` returns what it has seen. Returns how often the tape has run."""

    def seen(call):
        torch.manual_seed(0)
        inputs = [torch.randn(16, 16, dtype=dtype, requires_grad=True) for _ in range(count)]
        results, context = call(inputs)
        return [*(use(results, inputs) or ()), *(each.grad for each in inputs)], context

    wanted, _ = seen(lambda inputs: (function(*inputs), None))
    found, context = seen(lambda inputs: replayed(function, inputs, builtins))
    assert [each is None for each in found] == [each is None for each in wanted]
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)
    return context.runs


@st.composite
def programs(draw):
    """A function of three inputs whose results depend on one another at random, and those that are used."""
    steps = [
        (draw(st.integers(0, 2)), draw(st.integers(0, at + 2)), draw(st.integers(0, at + 2)))
        for at in range(draw(st.integers(1, 12)))
    ]
    returned = draw(st.lists(st.integers(3, len(steps) + 2), min_size=1, max_size=5, unique=True))

    def function(*inputs):
        values = list(inputs)
        for kind, first, second in steps:
            values.append(
                (torch.add, torch.mul, lambda a, b: (a @ b).tanh())[kind](values[first], values[second])
            )
        return [values[at] for at in returned]

    return function, draw(st.lists(st.integers(0, len(returned) - 1), min_size=1, unique=True))


def loss_of(results, used):
    return sum(results[at].sin().sum() for at in used)


@given(programs())
def test_gradients_have_eagers_bits_from_one_run_of_the_tape(program):
    function, used = program

    def use(results, inputs):
        fired = []
        for index, each in enumerate(inputs):
            each.register_hook(lambda _, index=index: fired.append(index))
        loss_of(results, used).backward()
        return [sorted(fired)]

    assert like_eager(function, 3, use) == 1


@given(
    programs(),
    st.lists(st.sampled_from(["retain", "scale", "node hook", "ask", None]), min_size=5, max_size=5),
)
def test_the_gradients_of_results_can_be_observed_and_changed(program, ways):
    function, used = program

    def use(results, inputs):
        for result, way in zip(results, ways, strict=False):
            if way == "retain":
                result.retain_grad()
            elif way == "scale":
                result.register_hook(lambda gradient: gradient * 3)
            elif way == "node hook":
                result.grad_fn.register_prehook(lambda gradients: tuple(each * 2 for each in gradients))
        asked = [each for each, way in zip(results, ways, strict=False) if way == "ask"]
        loss = loss_of(results, used)
        found = torch.autograd.grad(loss, [*asked, inputs[0]], retain_graph=True, allow_unused=True)
        loss.backward()
        return [*found, *(each.grad for each in results if each.retains_grad)]

    like_eager(function, 3, use, torch.float64, 1e-9)


@given(programs())
def test_higher_derivatives(program):
    function, used = program

    def use(results, inputs):
        loss, seen = loss_of(results, used), []
        for _ in range(2):
            slopes = torch.autograd.grad(loss, inputs, create_graph=True, allow_unused=True)
            seen += [each if each is None else each.detach() for each in slopes]
            loss = loss + sum(each.tanh().sum() for each in slopes if each is not None)
        loss.backward()
        return seen

    like_eager(function, 3, use, torch.float64, 1e-6)


class NeedsItsGradient(torch.autograd.Function):
    """Like cuDNN's attention, this computes NaNs from an undefined gradient."""

    @staticmethod
    def forward(context, x):
        context.set_materialize_grads(False)
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return torch.full((16, 16), torch.nan, dtype=torch.bfloat16) if gradient is None else gradient


def test_no_node_runs_on_an_undefined_gradient():
    def tied(x, weight):
        key = NeedsItsGradient.apply(x @ weight)
        return key, key @ weight

    assert like_eager(tied, 2, lambda results, _: results[1].sum().backward()) == 1


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_user_code_runs_once_though_a_result_is_observed_and_used(is_reentrant):
    calls = []

    def function(x, weight):
        def block(x):
            calls.append(None)
            return (x @ weight).tanh()

        return (hidden := checkpoint(block, x, use_reentrant=is_reentrant)), hidden.sin()

    def use(results, _):
        calls.clear()
        results[0].retain_grad()
        loss_of(results, [0, 1]).backward()
        return [results[0].grad, len(calls)]

    like_eager(function, 2, use, builtins=SAVING_HOOK_METHODS)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_user_code_between_results_is_refused(is_reentrant):
    def function(x):
        return (hidden := x.sin()), checkpoint(torch.tanh, hidden, use_reentrant=is_reentrant)

    with pytest.raises(Uncacheable, match="computed from another"):
        replayed(function, [torch.randn(4, requires_grad=True)])


def test_a_backward_pass_frees_only_what_it_has_used():
    def heads(x, first, second):
        trunk = x.tanh()
        return first.tanh(), trunk * first, trunk * second

    def use(results, inputs):
        results[0].sum().backward()
        results[1].sum().backward()
        found = torch.autograd.grad(results[2].sum(), inputs[2], retain_graph=True)
        for result in results:
            with pytest.raises(RuntimeError, match="a second time"):
                torch.autograd.grad(result.sum(), inputs, allow_unused=True)
        return found

    like_eager(heads, 3, use)


@pytest.mark.parametrize("creates_graph", [False, True])
def test_a_call_is_freed_with_its_results_and_without_the_collector(creates_graph):
    x = torch.randn(4, requires_grad=True)
    results, context = replayed(lambda x: ((y := x.tanh()), y.square()), [x])
    gc.disable()
    try:
        slopes = torch.autograd.grad(results[1].sum(), x, create_graph=creates_graph)
        assert context.pending() is not None
        del results, slopes
        assert context.pending() is None
    finally:
        gc.enable()
