"""Fused graphs of PyTorch's operators. Here they always win their trials, so that they get tested."""

import concurrent.futures
import math

import faketorch
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rerunning import recorded, succeeds
from support import ROOT, gpu_library

import cuda_graphkit as gk
from cuda_graphkit.cache.features.fusion import checks, compiler, rewrite
from cuda_graphkit.cache.features.passes import state as rules

torch = gpu_library("torch")
from training_support import answering, like_eager, randn  # noqa: E402

from cuda_graphkit.interop.pytorch.operators import formulas  # noqa: E402
from cuda_graphkit.interop.pytorch.operators.log import TorchOperatorLog  # noqa: E402

nn, F, aten = torch.nn, torch.nn.functional, torch.ops.aten
pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.other_kernels]
CALLS = 12


@pytest.fixture(autouse=True)
def fusion_wins(monkeypatch):
    for name, value in {"LEAST_GAIN": 0, "SAMPLES": 1, "MOST_DEPTH": 1, "MOST_MEMORY": 100}.items():
        monkeypatch.setattr(rules, name, value)
    wait_for = rules.TrialState.wait_for
    monkeypatch.setattr(
        rules.TrialState, "wait_for", lambda self, work: wait_for(self, [*concurrent.futures.wait(work).done])
    )
    if faketorch.IS_ACTIVE:  # There, every formula that compiles is taken to match.
        compare = TorchOperatorLog.has_eagers_bits
        monkeypatch.setattr(TorchOperatorLog, "has_eagers_bits", staticmethod(lambda *args: [compare(*args)]))


def settled(function, *args, **options):
    cached = gk.graphed(function, fuse=True, **options)
    for _ in range(CALLS):
        cached(*args)
        torch.cuda.synchronize()
    return cached


def fused_operators(cached):
    labels = (node.labels[-1].name for each in cached.documents() for node in each.nodes if node.labels)
    return [each.removeprefix("fused ").split(", ") for each in labels if each.startswith("fused ")]


def have_same_bits(found, wanted):
    if faketorch.IS_ACTIVE or (found.dtype, found.stride()) != (wanted.dtype, wanted.stride()):
        return (found.dtype, found.stride()) == (wanted.dtype, wanted.stride())
    are_equal = (found == wanted) & (found.signbit() == wanted.signbit())
    return bool((are_equal | (found.isnan() & wanted.isnan())).all())


UNARY = "neg abs reciprocal sqrt rsqrt exp log log1p sin cos tanh erf relu sigmoid silu hardswish hardsigmoid"
BINARY = "add sub rsub mul div maximum minimum eq ne lt le gt ge logical_and logical_or"
BACKWARD = "tanh_backward sigmoid_backward silu_backward gelu_backward"
WITH_A_NUMBER = "add sub rsub mul div eq lt ge clamp_min clamp_max leaky_relu"
# Each case is an operator's name, and a call of it with three tensors and a mask.
CASES = [
    *((name, lambda a, b, c, m, name=name: getattr(aten, name)(a)) for name in UNARY.split()),
    *(
        (name, lambda a, b, c, m, name=name: getattr(aten, name)(a, b))
        for name in f"{BINARY} {BACKWARD}".split()
    ),
    *((name, lambda a, b, c, m, name=name: getattr(aten, name)(a, 0.3)) for name in WITH_A_NUMBER.split()),
    *(("pow", lambda a, b, c, m, power=power: a**power) for power in formulas.POWERS),
    ("add", lambda a, b, c, m: a.add(b, alpha=0.3)),
    ("addcmul", lambda a, b, c, m: a.addcmul(b, c, value=0.3)),
    ("addcdiv", lambda a, b, c, m: a.addcdiv(b, c, value=0.3)),
    ("clamp", lambda a, b, c, m: a.clamp(-0.3, 0.7)),
    ("hardtanh", lambda a, b, c, m: F.hardtanh(a, 0, 6)),
    ("gelu", lambda a, b, c, m: F.gelu(a)),
    ("gelu", lambda a, b, c, m: F.gelu(a, approximate="tanh")),
    ("where", lambda a, b, c, m: torch.where(m, a, b)),
    ("masked_fill", lambda a, b, c, m: a.masked_fill(m, -math.inf)),
    ("logical_not", lambda a, b, c, m: m.logical_not()),
    ("bitwise_not", lambda a, b, c, m: ~m),
    ("bitwise_and", lambda a, b, c, m: m & m.flip(0)),
    ("bitwise_or", lambda a, b, c, m: m | m.flip(0)),
    ("threshold_backward", lambda a, b, c, m: aten.threshold_backward(a, b, 0)),
    ("native_dropout_backward", lambda a, b, c, m: aten.native_dropout_backward(a, m, 1 / 0.9)),
    *(
        ("", lambda a, b, c, m, dtype=dtype: a.to(dtype))
        for dtype in (torch.half, torch.bfloat16, torch.float, torch.double, torch.bool)
    ),
]


def test_every_formula_has_a_case():
    assert {name for name, _ in CASES} >= {*formulas.FORMULAS} - {"square"}  # Only inference mode shows it.


def every_value(dtype):
    """Return each 16-bit pattern 8 times, shuffled, and then as many ordinary numbers."""
    patterns = torch.randperm(1 << 19).to(torch.int16).view(dtype)
    return torch.cat([patterns, torch.randn(len(patterns)).to(dtype)]).cuda()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float], ids=str)
def test_each_formula_is_used_and_has_eagers_bits(dtype):
    if faketorch.IS_ACTIVE and dtype is not torch.bfloat16:
        pytest.skip("without values, one dtype shows that the formulas compile")

    def each_case(*operands):
        # The sum ends the run, so that each case has a kernel of its own.
        return [(case(*operands).clone(), operands[0].sum())[0] for _, case in CASES]

    torch.manual_seed(0)
    operands = [every_value(dtype) for _ in range(3)]
    operands.append(every_value(dtype) > 0)
    cached = settled(each_case, *operands)
    assert "fuse: in use" in cached.explain(), cached.explain()
    results = zip(CASES, cached(*operands), each_case(*operands), strict=True)
    assert [name for (name, _), found, wanted in results if not have_same_bits(found, wanted)] == []
    used = [name for group in fused_operators(cached) for name in group]
    names = [name for name, _ in CASES if name]
    assert {name for name in names if used.count(name) < names.count(name)} == set()


def test_a_formula_that_differs_from_eager_is_left_out(monkeypatch):
    monkeypatch.setattr(checks, "_chosen", {})
    monkeypatch.setitem(
        formulas.FORMULAS, "exp", "no_such({self})" if faketorch.IS_ACTIVE else "__expf({self})"
    )

    def chain(x):
        return (x * 2 + 1).exp().neg() * x

    cached = settled(chain, x := randn(512))
    assert fused_operators(cached) == [["mul", "add"], ["neg", "mul"]] and have_same_bits(cached(x), chain(x))


# Each takes two 8 x 8 tensors, and gives another or changes the first.
OPERATIONS = {
    "add": lambda a, b: a + b,
    "multiply": lambda a, b: a * b.sigmoid(),
    "scale": lambda a, b: a / 3 - 0.1,
    "transposed": lambda a, b: a.t(),
    "contiguous": lambda a, b: a.contiguous(),
    "reshaped": lambda a, b: a.reshape(4, 16).t().reshape(8, 8),
    "broadcast": lambda a, b: a[:, 2:3] - b[5],
    "expanded": lambda a, b: a[3].expand(8, 8).clone(),
    "bfloat16": lambda a, b: a.bfloat16(),
    "float": lambda a, b: a.float(),
    "rotate": lambda a, b: torch.cat([-a[:, 3:], a[:, :3]], 1),
    "select": lambda a, b: torch.where(a > b, a, torch.zeros_like(a)),
    "positions": lambda a, b: a + torch.arange(8, device="cuda"),
    "reduction": lambda a, b: b - a.mean(0),
    "scale in place": lambda a, b: a.mul_(0.75),
    "add in place": lambda a, b: a.add_(b.sin()),
    "a row in place": lambda a, b: (a[2].zero_(), a)[1],
    "stencil": lambda a, b: (a[1:-1].copy_(a[2:] + b[:-2]), a)[1],
}
SLOTS = st.integers(0, 5)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(sorted(OPERATIONS)), SLOTS, SLOTS, SLOTS), min_size=4, max_size=16
)


@settings(max_examples=5 if faketorch.IS_ACTIVE else 30, phases=[Phase.generate])
@given(steps=PROGRAMS, overlap=st.booleans())
def test_random_programs_with_views_and_writes_equal_eager(steps, overlap):
    def step(x, state):
        values = [x, state[:8], state[4:12], state[12:], x * 2, x.cos()]
        for name, out, a, b in steps:
            values[out] = OPERATIONS[name](values[a], values[b])
        return [each.float() + 0 for each in values]

    def seen(function):
        torch.manual_seed(0)
        state = randn(20, 8)
        return torch.stack([torch.cat([*function(randn(8, 8), state), state]) for _ in range(CALLS)])

    cached = gk.graphed(step, fuse=True, overlap=overlap)
    assert have_same_bits(seen(cached), seen(step)) and "kernels and copies before" in cached.explain()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.scale = nn.Linear(32, 32), nn.Linear(32, 32), nn.Parameter(torch.ones(32))

    def forward(self, x):
        x = self.scale * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())
        return F.dropout(F.silu(self.gate(x)) * self.up(x).tanh(), 0.1) + x


@pytest.mark.parametrize("overlap", [False, True])
def test_the_forward_and_the_backward_pass_are_fused(overlap):
    def program(wrap):
        model = nn.Sequential(Gated(), Gated()).cuda()
        wrapped = wrap(model)
        for _ in range(3 * CALLS):
            (out := wrapped(randn(8, 32))).square().mean().backward()
            torch.cuda.synchronize()
            yield out, model

    (cached,), texts = like_eager(program, fuse=True, overlap=overlap)
    assert cached.explain().count(": in use") == 2 and "in the backward pass: in use" in cached.explain()
    assert not texts


def test_what_is_alive_at_a_read_is_stored_for_the_other_branch():
    def program(wrap):
        @wrap
        def step(x):
            kept = (x.sort().values + 1) * 2  # A sort has temporaries of its own.
            if (kept.sin() * 0 + x).sum() > 0:
                return x.exp() * 3
            return kept.cos() + 1

        for sign in [1] * CALLS + [-1, 1] * CALLS:
            with answering(sign > 0):
                yield [step(randn(64).abs() * sign)]

    (cached,), texts = like_eager(program, fuse=True)
    assert "fuse: in use" in cached.explain() and not texts, cached.explain()


def test_what_another_library_reads_is_stored():
    cupy = pytest.importorskip("cupy")
    out = cupy.zeros(64, "float32")

    def step(x):
        cupy.multiply(cupy.from_dlpack((x + 1) * 2), 3, out=out)
        return (x - 1).exp()

    cached = settled(step, x := randn(64))
    cached(x.normal_())
    assert "fuse: in use" in cached.explain() and torch.equal(torch.from_dlpack(out), (x + 1) * 2 * 3)


def test_explain_counts_the_kernels_and_audits_pass():
    cached = settled(lambda x: (x.sin() * 2).sum().exp() + 1, randn(64), audit=3)
    assert "5 kernels and copies before and 3 after" in cached.explain(), cached.explain()
    assert fused_operators(cached) == [["sin", "mul"], ["exp", "add"]]


def test_without_nvrtc_the_plain_graph_stays(monkeypatch):
    def refuse(name):
        raise RuntimeError("no such library")

    monkeypatch.setattr(compiler, "_nvrtc", refuse)
    monkeypatch.setattr(rewrite, "nvrtc_version", compiler.nvrtc_version.__wrapped__)
    cached = settled(lambda x: x.sin() * 2, randn(64))
    assert "not used, since NVRTC did not load (no such library). Install" in cached.explain()
    assert cached.stats.captures == 1 and cached.stats.checked_replays > CALLS / 2


@pytest.mark.gpu("CUPTI")
def test_a_profile_names_the_operators_of_a_fused_node():
    cached = settled(lambda x: x.sin() * x.cos(), x := randn(64))
    with gk.profile() as prof:
        cached(x)
        torch.cuda.synchronize()
    assert "fused sin, cos, mul" in [row.label[-1] for row in prof.report().nodes if row.label]


@pytest.mark.gpu("CUPTI")
def test_a_fused_graph_reruns_as_a_repro(tmp_path):
    script = ROOT / "tests/frameworks/framework_programs.py"
    recording = recorded(tmp_path, "fused_graph", "--keep-last", 1, script=script)
    assert "bit for bit" in succeeds("run", recording)
