"""PyTorch's own state around a cached call: settings, hooks, optimisers, and what its libraries keep."""

import contextlib
import functools
import types
from unittest import mock

import faketorch
import pytest
from support import against_eager, gpu_library, line_of, replays, run_python, until_replayed

import cuda_graphkit as gk

torch = gpu_library("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("device")


def numbers(*shape):
    torch.manual_seed(0)
    return torch.randn(*shape, device="cuda")


def bystanders():
    """Tensors that take the place of whatever has just been freed."""
    return [torch.full((1 << power,), 7.0, device="cuda") for power in range(2, 22, 2) for _ in range(12)]


def are_intact(tensors):
    return all(bool((each == 7).all()) for each in tensors)


@contextlib.contextmanager
def changed(write, value, back):
    write(value)
    try:
        yield
    finally:
        write(back)


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result / 2 if function is nn.functional.linear else result


SETTINGS = {
    "matmul precision": lambda: changed(torch.set_float32_matmul_precision, "medium", "highest"),
    "default dtype": lambda: changed(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: torch.device("cuda"),
    "autocast": lambda: torch.autocast("cuda", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "attention": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    "function mode": Halving,
    "global hook": lambda: nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_changed_setting(setting):
    def program(wrap):
        x, layer = numbers(1, 1, 256, 256), nn.Linear(256, 256).cuda().requires_grad_(False)

        @wrap
        def step():
            y, blank = layer(x), torch.empty(0)
            return nn.functional.scaled_dot_product_attention(y, y, y), blank.dtype, blank.device

        def look():
            return [
                (out.sum().item(), out.is_inference(), *rest) for out, *rest in (step() for _ in range(4))
            ]

        before = look()
        with SETTINGS[setting]():
            during = look()
        assert during != before or faketorch.IS_ACTIVE  # where the launches are compared instead
        return before, during, look()

    cached, warned = against_eager(program)
    assert (replays(cached), warned) == (8, [])


def needing_gradients(tensor):
    tensor.add_(torch.ones((), device="cuda", requires_grad=True))


IN_PLACE = {
    "data": lambda x: setattr(x, "data", x * 2),
    "set_": lambda x: x.set_(x * 2),
    "offset": lambda x: x.as_strided_((2, 2), (2, 1), 1),
    "strides": lambda x: x.t_(),
    "sizes": lambda x: x.resize_(1, 2),
    "axes": lambda x: x.unsqueeze_(2),
    "dtype": lambda x: setattr(x, "data", x.view(torch.int32)),
    "storage": lambda x: x.untyped_storage().resize_(4096) and x.mul_(2),
    "swap": lambda x: torch.utils.swap_tensors(x, x * 2),
    "requires_grad": lambda x: x.requires_grad_(),
    "grad_fn": needing_gradients,
    "a base that needs gradients": lambda x: (x if x._base is None else x._base).requires_grad_(),
}


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("change", IN_PLACE)
def test_a_tensor_that_stays_the_same_object(change, is_view):
    def program(wrap):
        x = (
            numbers(8)[:4].view(2, 2)
            if is_view
            else numbers(8).resize_(2, 2).requires_grad_().requires_grad_(False)
        )
        step = wrap(lambda x: x * 3)
        results = [step(x) for _ in range(5)]
        IN_PLACE[change](x)
        return [(each.tolist(), each.dtype, each.requires_grad) for each in (*results, step(x))]

    assert replays(against_eager(program)[0]) == 3


HOST_STATE = {
    "threads": (lambda _: torch.get_num_threads(), lambda _, n: torch.set_num_threads(n)),
    "printing": (lambda view: len(str(view)), lambda _, n: torch.set_printoptions(precision=n)),
    "beyond a view": (lambda view: view._base[1].item(), lambda whole, n: whole[1:].fill_(n)),
}


@pytest.mark.parametrize("name", HOST_STATE)
def test_what_is_read_on_the_host(name):
    def program(wrap):
        whole, x = torch.full((2,), 1 / 3), torch.ones(1, device="cuda")
        view, step = whole[:1], wrap(lambda: x * read(view))
        return [(change(whole, n), step().item())[1] for n in (1, 1, 1, 1, 2, 2)]

    (read, change), threads = HOST_STATE[name], torch.get_num_threads()
    try:
        against_eager(program)
    finally:
        torch.set_num_threads(threads)
        torch.set_printoptions(profile="default")


def test_a_type_that_is_registered_with_pytree_later():
    def program(wrap):
        pytree, x, pair = torch.utils._pytree, torch.ones(1, device="cuda"), type("Pair", (), {})()
        step = wrap(lambda: x * len(pytree.tree_leaves(pair)))
        before = [step().item() for _ in range(4)]
        pytree.register_pytree_node(type(pair), lambda _: ([1, 2], None), lambda *_: pair)
        return before, step().item()

    assert replays(against_eager(program)[0]) == 2


def test_pytorch_is_left_as_it_was():
    cached, x = gk.graphed(lambda x: x * 2), numbers(4)
    until_replayed(cached, lambda: cached(x))
    assert torch._C._is_torch_function_enabled() and torch.autograd.is_multithreading_enabled()


def test_a_dispatch_mode_sees_every_call():
    from torch.utils.flop_counter import FlopCounterMode

    cached, x = gk.graphed(lambda x: x @ x), numbers(4, 4)
    until_replayed(cached, lambda: cached(x))
    with (
        pytest.warns(gk.EagerFallbackWarning, match="dispatch mode"),
        FlopCounterMode(display=False) as counter,
    ):
        for _ in range(5):
            cached(x)
    assert counter.get_total_flops() == 5 * 128


@pytest.mark.parametrize("seed", [torch.manual_seed, torch.cuda.manual_seed, torch.cuda.manual_seed_all])
def test_reseeding_inside(seed):
    def program(wrap):
        x, step = numbers(4), wrap(lambda x: (seed(1), torch.rand_like(x))[1])
        return [step(x).tolist() for _ in range(6)]

    assert "Seed outside the function" in against_eager(program)[1][0]


def test_what_hooks_and_backward_store_is_never_overwritten():
    def program(wrap):
        x, model, saved, kept = numbers(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh()).cuda(), {}, []
        model[0].register_forward_hook(lambda module, args, out: saved.update(hidden=out.detach()))

        @wrap
        def step(x):
            model.zero_grad()
            model(x).sum().backward()

        for _ in range(8):
            step(x.add_(0.25))
            kept += saved["hidden"], model[0].weight.grad
        return [each.tolist() for each in kept]

    assert replays(against_eager(program)[0]) >= 5


def test_a_tensor_hook_that_comes_later():
    def program(wrap):
        weight, seen = numbers(4).requires_grad_(), []
        step = wrap(lambda: torch.autograd.grad(weight.square().sum(), weight)[0])
        for index in range(10):
            if index == 5:
                weight.register_hook(lambda grad: grad * 3)
            seen.append(step().tolist())
        return seen

    assert replays(against_eager(program)[0]) >= 4


@pytest.mark.parametrize("options", [{}, {"check": "graph"}])
def test_a_gradient_scaler_and_a_scheduler(options):
    def program(wrap):
        weight = nn.Parameter(torch.zeros(1, device="cuda"))
        optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler(growth_interval=3)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)

        @wrap
        def step():
            optimizer.zero_grad()
            scaler.scale(weight.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        return [step() or (weight.item(), scaler.get_scale(), schedule.last_epoch) for _ in range(12)]

    against_eager(program, **options)


def test_default_adam_warns_once_with_the_remedy():
    def program(wrap):
        weight = numbers(4).requires_grad_()
        optimizer = torch.optim.Adam([weight])

        @wrap
        def step():
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

        return [step() or weight.tolist() for _ in range(300)]

    (message,) = against_eager(program)[1]
    remedy = "`Adam` keeps its step on the host. Pass `capturable=True`"
    assert line_of(program, "optimizer.step()") + remedy in message


def test_a_memo_that_is_keyed_by_a_temporary_is_computed_in_every_replay():
    def program(wrap):
        positions = functools.lru_cache(maxsize=1)(lambda mask: mask.cumsum(0))
        step = wrap(lambda x: x + positions(x > 0))
        return [(step(numbers(8) + shift).tolist(), len(positions(numbers(3)))) for shift in range(-3, 4)]

    cached, texts = against_eager(program)
    assert texts == [] and replays(cached) >= 4


def test_a_failed_capture_leaves_no_uncomputed_tensor():
    def program(wrap):
        state = types.SimpleNamespace(total=numbers(8))

        @wrap
        def step():
            state.total = state.total + 0.25
            torch.cuda.current_stream().synchronize()
            return state.total

        return [step().tolist() for _ in range(8)]

    assert against_eager(program)[0].stats.failures


def test_explain_names_a_weight_as_users_write_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4)])

        def forward(self, x):
            return self.layers[0](x)

    model, x = gk.graphed(Model().cuda().requires_grad_(False)), numbers(4)
    until_replayed(model, lambda: model(x))
    model.layers[0].weight.data = model.layers[0].weight.data.clone()
    model(x)
    assert model.explain().startswith("model.layers[0].weight.address changed")


def test_views_are_new_objects_that_alias_as_eagers_do_and_pin_no_input():
    def step(x):
        y = x * 2
        return x, x[1:], y, y[::2]

    cached = gk.graphed(step, copy_inputs="x")
    until_replayed(cached, lambda: cached(numbers(8)))
    x = numbers(8)
    (same, tail, y, half), again = cached(x), cached(x)
    assert same is x and tail is not again[1] and tail.data_ptr() == x[1:].data_ptr()
    assert (half.data_ptr(), half.stride()) == (y.data_ptr(), (2,)) and y.data_ptr() != again[2].data_ptr()
    before = torch.cuda.memory_allocated()
    del x, same, tail, again
    assert torch.cuda.memory_allocated() <= before - 2 * 512


@pytest.mark.gpu("values")
def test_a_tensor_in_a_memo_is_not_used_after_it_is_dropped():
    table = functools.lru_cache(maxsize=1)(lambda size: torch.ones(size, device="cuda"))
    cached, x = gk.graphed(lambda x: x + table(len(x))), numbers(4)
    until_replayed(cached, lambda: cached(x))
    table(5)
    others = bystanders()
    assert all(torch.equal(each, x + 1) for each in until_replayed(cached, lambda: cached(x)))
    assert are_intact(others)


@pytest.mark.parametrize(
    ("function", "release"),
    [
        (lambda x: torch.fft.fft(x[:, :1009]).abs(), lambda: torch.backends.cuda.cufft_plan_cache.clear()),
        (lambda x: x.half() @ x.half().T, lambda: torch._C._cuda_clearCublasWorkspaces()),
    ],
)
@pytest.mark.gpu("values")
def test_a_librarys_buffers_are_not_used_after_they_are_released(function, release):
    cached, x = gk.graphed(function), numbers(16, 1 << 16)
    until_replayed(cached, lambda: cached(x))
    release()
    torch.cuda.empty_cache()
    others = bystanders()
    assert all(torch.equal(each, function(x)) for each in until_replayed(cached, lambda: cached(x)))
    assert are_intact(others)


@pytest.mark.parametrize("audit", [0, 2])
@pytest.mark.gpu("cuFFT")
def test_a_graph_whose_fft_kernels_are_gone_is_only_destroyed(audit):
    x, cached = numbers(4, 1013), gk.graphed(lambda x: torch.fft.fft(x).abs(), audit=audit)
    for _ in range(4):
        assert torch.equal(until_replayed(cached, lambda: cached(x))[-1], torch.fft.fft(x).abs())
        torch.backends.cuda.cufft_plan_cache.clear()
        assert cached.documents() == []
    cached.clear()


@pytest.mark.gpu("cuDNN")
def test_cudnns_dropout_state_is_followed_through_reseeding():
    def program(wrap):
        x, network = numbers(5, 2, 16), nn.LSTM(16, 16, 2, dropout=0.5).cuda()
        step = wrap(torch.no_grad()(lambda x: network(x)[0]))
        seen = [step(x).tolist() for _ in range(5)]
        torch.manual_seed(1)
        seen.append(step(x).tolist())
        others = bystanders()
        return seen + [step(x).tolist() for _ in range(5)], are_intact(others)

    assert replays(against_eager(program)[0]) >= 5


@pytest.mark.parametrize("backend", ["backend:cudaMallocAsync", "expandable_segments:True"])
@pytest.mark.gpu("values")
def test_the_other_allocators(backend):
    done = run_python(
        code="""
        import torch, cuda_graphkit as gk
        cached, x = gk.graphed(lambda x: x * 2 + 1), torch.zeros(4, device="cuda")
        print([cached(x.fill_(value))[0].item() for value in range(5)], cached.stats.checked_replays)
        """,
        env={"PYTORCH_CUDA_ALLOC_CONF": backend},
    )
    is_async = "Async" in backend
    assert (done.returncode, done.stdout) == (0, f"[1.0, 3.0, 5.0, 7.0, 9.0] {0 if is_async else 3}\n"), (
        done.stderr
    )
    assert done.stderr.count("EagerFallbackWarning") == is_async


# A sliding window's position is counted on the device, where eager adds a number from the host.
SLIDING = [pytest.param(family, marks=pytest.mark.other_kernels) for family in ("Mistral", "Gemma2")]


@pytest.mark.parametrize("family", ["Llama", *SLIDING])
def test_decoding_with_a_static_cache(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}

    def program(wrap):
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(**sizes, **heads)
        model = transformers.AutoModelForCausalLM.from_config(config).cuda().eval()
        cache = transformers.StaticCache(config=config, max_cache_len=32)
        token = torch.ones(1, 1, dtype=torch.long, device="cuda")
        step = wrap(torch.no_grad()(lambda: model(token, past_key_values=cache, use_cache=True).logits))
        return [token.copy_(step().argmax(-1)).item() for _ in range(24)], int(cache.get_seq_length())

    cached, warned = against_eager(program)
    assert replays(cached) >= 8
    assert not warned if family == "Llama" else "`model` replays" in cached.explain()


def before_and_after(step, change):
    seen = [step().tolist() for _ in range(4)]
    with change():
        return seen + [step().tolist() for _ in range(4)]


def test_a_patched_operator():
    def program(wrap):
        x = numbers(4)
        return before_and_after(
            wrap(lambda: x * 3), lambda: mock.patch.object(torch.Tensor, "__mul__", lambda a, b: a - b)
        )

    cached, _ = against_eager(program)
    assert replays(cached) == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this release has no torch.jit.trace")
def test_a_traced_module_gets_another_parameter():
    def program(wrap):
        x = numbers(4)
        traced = torch.jit.trace(nn.Linear(4, 4).cuda().requires_grad_(False), x)
        bias = nn.Parameter(x, requires_grad=False)
        return before_and_after(
            wrap(lambda: traced(x)), lambda: contextlib.nullcontext(setattr(traced, "bias", bias))
        )

    cached, _ = against_eager(program)
    assert replays(cached) >= 2


@pytest.mark.parametrize("devices", [None, "cuda"])
def test_an_operator_gets_another_kernel(devices):
    def program(wrap):
        @torch.library.custom_op("graphkit_tests::changing", mutates_args=(), device_types=devices)
        def changing(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        x, call = numbers(4), changing if devices else torch.ops.graphkit_tests.changing
        return before_and_after(
            wrap(lambda: call(x)), lambda: contextlib.nullcontext(changing.register_kernel("cuda", torch.neg))
        )

    cached, _ = against_eager(program)
    assert replays(cached) >= 2


@pytest.mark.parametrize("query", ["memory_allocated", "max_memory_reserved", "mem_get_info"])
def test_a_look_at_the_memory_in_use(query):
    x, look = numbers(4), getattr(torch.cuda, query)
    cached = gk.graphed(lambda: (x + 1, look()))
    with pytest.warns(gk.EagerFallbackWarning, match="how much device memory"):
        for _ in range(4):
            cached()
    assert replays(cached) == 0


@pytest.mark.parametrize("api", [torch.cuda, torch])
def test_a_prefetching_stream_and_an_event(api):
    def program(wrap):
        side, done, batch, seen = api.Stream(device="cuda"), api.Event(), numbers(4), []
        torch.cuda.synchronize()

        @wrap
        def step():
            current = torch.accelerator.current_stream() if api is torch else torch.cuda.current_stream()
            current.wait_stream(side)
            result = batch * 2
            done.record(current)
            return result

        for value in range(6):
            with side:
                torch.cuda._sleep(20_000_000)
                batch.fill_(value)
            seen.append(step())
            side.wait_event(done)
        return [each.tolist() for each in seen]

    cached, warned = against_eager(program)
    assert (replays(cached), warned) == (4, [])
