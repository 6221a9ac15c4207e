"""`graphed(torch.compile(step))` does what the compiled function would have done."""

import pytest
from compiled_cases import CASES
from support import gpu_library, replays, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.cache.trace.trace import TraceBuilder

torch = gpu_library("torch")
pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", CASES)
def test_state_that_was_compiled_in_is_checked(name):
    (read, change), x = CASES[name](), torch.ones(4, device="cuda")
    compiled = torch.compile(lambda x: x * read(), backend="eager", dynamic=False)
    cached = gk.graphed(compiled)
    for value in (1.0, 2.0, 3.0):
        change(value)
        results = until_replayed(cached, lambda: cached(x))
        assert all(torch.equal(each, compiled(x)) for each in results)


@pytest.mark.gpu("values")
def test_a_global_that_it_does_not_read_may_change():
    scale, x = CASES["the_environment"](), torch.ones(4, device="cuda")
    scale[1](2.0)
    cached = gk.graphed(torch.compile(lambda x: x * scale[0](), backend="eager"))
    for step in range(8):
        globals()["unrelated"] = step
        assert cached(x).tolist() == [2] * 4
    assert replays(cached) >= 5


@pytest.mark.gpu("Triton")
def test_fused_kernels_replay_through_recompiles_and_a_reset():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU(), torch.nn.LayerNorm(16)).cuda()
    compiled = torch.compile(model.requires_grad_(False))
    cached = gk.graphed(compiled)

    def check(rows):
        def call():
            x = torch.randn(rows, 16, device="cuda")
            assert torch.equal(cached(x), compiled(x))

        until_replayed(cached, call)

    for rows in (4, 8, 4):
        check(rows)
    model[1].approximate = "tanh"
    check(4)
    model[0].weight = torch.nn.Parameter(torch.randn(16, 16, device="cuda"), requires_grad=False)
    check(4)
    captures = cached.stats.captures
    torch.compiler.reset()
    check(4)
    assert cached.stats.captures > captures


@pytest.mark.gpu("Triton")
def test_a_compiled_backward_pass_inside_replays_and_its_compiler_is_not_followed(monkeypatch):
    followed, add_code = set(), TraceBuilder.add_code

    def note_and_add(walk, code, namespace):
        followed.add(code.co_name)
        add_code(walk, code, namespace)

    monkeypatch.setattr(TraceBuilder, "add_code", note_and_add)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()).cuda()
    loss_of = torch.compile(lambda x: model(x).square().mean())

    def gradients(x):
        return torch.autograd.grad(loss_of(x), list(model.parameters()))

    cached = gk.graphed(gradients)
    for _ in range(8):
        x = torch.randn(4, 16, device="cuda")
        assert all(map(torch.equal, cached(x), gradients(x)))
    assert replays(cached) and "gradients" in followed and "compile_fx_inner" not in followed


@pytest.mark.gpu("values")
def test_a_stance_is_followed():
    x = torch.ones(4, device="cuda")
    cached = gk.graphed(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager"))
    assert all(each.tolist() == [2] * 4 for each in until_replayed(cached, lambda: cached(x)))
    with torch.compiler.set_stance("force_eager"):
        assert all(each.tolist() == [1] * 4 for each in until_replayed(cached, lambda: cached(x)))
    assert cached(x).tolist() == [2] * 4


def test_a_counter_in_compiled_code_keeps_counting():
    x, calls = torch.ones(4, device="cuda"), [0]

    def step(x):
        calls[0] += 1
        return x * 2

    cached = gk.graphed(torch.compile(step, backend="eager"))
    with pytest.warns(gk.EagerFallbackWarning):
        for _ in range(12):
            cached(x)
    assert calls == [12]
