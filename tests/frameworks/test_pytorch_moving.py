"""Ordinary PyTorch code: new tensors at each call, data from the host, many shapes."""

import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import against_eager, gpu_library, replays, run_python, until_replayed

import cuda_graphkit as gk
from cuda_graphkit.profiling.report import report_of_files

torch = gpu_library("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("device")


def numbers(*shape, dtype=torch.float32):
    return (torch.randn(*shape, device="cuda") * 9).to(dtype)


VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "a column": lambda x: x[:, 3],
    "a block": lambda x: x[1:5, 2:9],
    "every other": lambda x: x[::2, ::3],
    "misaligned": lambda x: x.flatten()[1:50],
    "no axes": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.int8, torch.complex128])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_that_moves_and_is_written(view, dtype):
    def program(wrap):
        torch.manual_seed(0)
        total = torch.zeros((), device="cuda")
        step = wrap(lambda x: (total.add_(1), x.add_(1) * 2, x[..., None]))
        wholes = [numbers(8, 16, dtype=dtype) for _ in range(5)]
        results = [(step(x := VIEWS[view](whole)), x) for whole in wholes]
        assert all(same.data_ptr() == x.data_ptr() for (_, _, same), x in results)
        return [(out.tolist(), out.stride(), x._version > 0) for (_, out, _), x in results], [
            each.tolist() for each in wholes
        ]

    assert replays(against_eager(program)[0]) == 3


def test_large_results_among_many_small_ones():
    sizes = [*range(1, 100), (5 << 20) + 1, 16 << 20, (16 << 20) + 4]
    inputs = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in sizes]
    cached = gk.graphed(lambda: [each + 1 for each in inputs])
    for _ in range(5):
        wanted = [each.random_() + 1 for each in inputs]
        assert all(map(torch.equal, cached(), wanted))
    assert replays(cached) == 3


def test_views_of_one_tensor_in_two_types():
    def program(wrap):
        torch.manual_seed(0)
        step = wrap(lambda x, bits, wide: (bits.add_(1), x * wide)[1])
        wholes = [numbers(16) for _ in range(5)]
        return [step(x, x.view(torch.int16)[2:6:2], x[3].expand(16)).tolist() for x in wholes]

    assert replays(against_eager(program)[0]) == 3


@pytest.mark.gpu("values")
def test_what_another_stream_writes_meanwhile_is_kept():
    def step(x):
        torch.cuda._sleep(20_000_000)
        x[0] += 1

    cached, side, inputs = (
        gk.graphed(step),
        torch.cuda.Stream(),
        [torch.zeros(2, 64, device="cuda") for _ in range(5)],
    )
    for x in inputs:
        torch.cuda.synchronize()
        cached(x)
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            x[1] = 7
    torch.cuda.synchronize()
    assert [x[:, 0].tolist() for x in inputs] == [[1, 7]] * 5 and replays(cached) == 3


def test_code_that_looks_behind_a_view():
    def program(wrap):
        step = wrap(lambda x: x.as_strided((8,), (1,), 0) + 1)
        wholes = [torch.arange(8.0, device="cuda") + value for value in range(4)]
        return [step(whole[4:]).tolist() for whole in wholes * 3]

    assert replays(against_eager(program)[0]) >= 4


def test_gradients_that_are_none_and_then_accumulate():
    def program(wrap):
        torch.manual_seed(0)
        model, seen = nn.Linear(8, 8).cuda(), []
        micro = wrap(lambda x: model(x).square().mean().backward())
        for _ in range(6):
            for _ in range(3):
                micro(numbers(4, 8))
            seen.append(model.weight.grad)
            model.zero_grad()
        return [each.tolist() for each in seen]

    cached, _ = against_eager(program)
    assert replays(cached) >= 11 and cached.stats.captures <= 4


def test_a_rotation_and_a_recurrent_state():
    def program(wrap):
        torch.manual_seed(0)
        state, held = types.SimpleNamespace(past=[numbers(4) for _ in range(3)], h=numbers(4)), []

        def step(x):
            state.past[0].add_(x)
            state.past = [*state.past[1:], state.past[0]]
            state.h = (state.h + state.past[0]).tanh()

        step = wrap(step)
        for _ in range(10):
            step(numbers(4))
            held.append(state.h)
        return [each.tolist() for each in (*held, *state.past)]

    assert replays(against_eager(program)[0]) >= 7


UPLOADS = {
    "as_tensor": lambda host: torch.as_tensor(host, device="cuda"),
    "tensor": lambda host: torch.tensor(host, dtype=torch.half, device="cuda"),
    "from_numpy": lambda host: torch.from_numpy(host).to("cuda", non_blocking=True),
    "cuda": lambda host: torch.as_tensor(host).T.cuda(),
    "a part": lambda host: torch.from_numpy(host[1:, ::2]).to(torch.device("cuda"), torch.double),
    "a new axis": lambda host: torch.from_numpy(host).float().unsqueeze(0).to("cuda"),
    "chunks": lambda host: torch.cat([each.cuda() for each in torch.from_numpy(host).unbind()]),
    "copy_": lambda host: torch.empty(host.shape, device="cuda").copy_(torch.from_numpy(host)),
}


@pytest.mark.parametrize("width", [4, 1 << 17])
@pytest.mark.parametrize("upload", UPLOADS)
def test_a_numpy_array_is_fed(upload, width):
    function = UPLOADS[upload]
    cached, host = gk.graphed(lambda host: function(host) * 2), np.empty((3, width), "f")
    results = []
    for value in range(5):
        host[:] = np.arange(width) % 7 + value
        results.append((cached(host), function(host) * 2))
    assert all(torch.equal(found, wanted) and found.stride() == wanted.stride() for found, wanted in results)
    assert replays(cached) == 3


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.gpu("values")
def test_a_cpu_tensor_may_be_refilled_as_soon_as_the_call_returns(pin_memory):
    cached, host = (
        gk.graphed(lambda batch: batch["x"].cuda() + 1),
        torch.zeros(1 << 16, pin_memory=pin_memory),
    )
    results = []
    for value in range(6):
        torch.cuda._sleep(5_000_000)
        results.append(cached({"x": host.fill_(value)}))
    assert [each.unique().tolist() for each in results] == [[value + 1] for value in range(6)]
    assert replays(cached) == 4


@pytest.mark.parametrize(
    "upload",
    [
        lambda host: host.cuda(non_blocking=True),
        lambda host: host.to("cuda"),
        lambda host: torch.empty(32, device="cuda").copy_(host, True),
        lambda host: host.cuda(non_blocking=host.is_pinned()),
    ],
)
@pytest.mark.gpu("values")
def test_an_upload_behind_a_pending_download(upload):
    staged, seen, cached = torch.ones(32).pin_memory(), [], gk.graphed(lambda host: upload(host) * 2)
    for _ in range(8):
        seen.append(cached(staged))
        torch.cuda._sleep(20_000_000)
        staged.copy_(seen[-1], non_blocking=True)
    assert [each[0].item() for each in seen] == [2, 4, 8, 16, 32, 64, 128, 256]


class Mask(torch.Tensor):
    """Like torchvision's, it keeps its type only through the functions in a table."""

    KEPT_BY = frozenset({torch.Tensor.to, torch.Tensor.cuda})

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            return result.as_subclass(cls) if function in cls.KEPT_BY else result


def test_a_capture_that_uploads_changes_nothing_for_other_threads():
    mask, seen = torch.ones(2).as_subclass(Mask), []

    def neighbour():
        with torch.device("meta"):
            default = torch.as_tensor([1.0]).device.type
        seen.append((type(mask.to(torch.half)), "to" in vars(torch.Tensor), default))

    def visit():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(neighbour).result()

    cached = gk.graphed(
        lambda host: visit() or torch.as_tensor(host, device="cuda") + 1, ignore=[visit, seen]
    )
    until_replayed(cached, lambda: cached(np.random.rand(4)))
    assert seen == [(Mask, False, "meta")] * 2


def test_code_that_tests_the_exact_type_of_a_host_tensor():
    def program(wrap):
        ones = torch.ones(2, device="cuda")
        step = wrap(lambda host: ones * 2 if type(host) is torch.Tensor else ones.repeat(2))
        return [step(torch.zeros(2)).shape for _ in range(4)]

    assert replays(against_eager(program)[0]) == 2


def test_a_host_tensor_that_is_returned_or_stored_is_the_callers():
    def step(host):
        state.last = host
        return host.cuda() + 1, host

    cached, state = gk.graphed(step), types.SimpleNamespace(last=torch.zeros(2))
    for value in range(5):
        host = torch.full((2,), float(value))
        assert cached(host)[1] is state.last is host


def test_a_host_tensor_that_is_copied_and_read():
    def program(wrap):
        step = wrap(lambda host: host.cuda() * host.max())
        return [step(torch.full((4,), value)).tolist() for value in (1.0, 2.0, 3.0, 3.0, 3.0, 4.0)]

    assert replays(against_eager(program)[0]) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_learning_rate_that_changes(dtype):
    weight, wanted = torch.ones(4, dtype=dtype, device="cuda"), torch.ones(4, dtype=dtype, device="cuda")
    cached = gk.graphed(lambda rate: weight.mul_(rate), copy_inputs="rate")
    for step in range(6):
        cached(0.1 + step)
        wanted.mul_(0.1 + step)
    assert torch.equal(weight, wanted) and (cached.stats.captures, replays(cached)) == (1, 4)


USES_OF_A_TIME = {
    "a difference": lambda x, t: x + (t - 1.7e9),
    "a period": lambda x, t: x * (t % 60),
    "a count": lambda x, t: x + (t * 0.5 - 8.5e8),
}


@pytest.mark.parametrize("times", [[1.7e9 + 20 * i for i in range(6)], [0.0, 0.5, 1.5, 1.7e9, 1.7e9 + 20]])
@pytest.mark.parametrize("use", USES_OF_A_TIME)
def test_a_unix_time_is_not_rounded(use, times):
    function, x = USES_OF_A_TIME[use], torch.ones(4, device="cuda")
    cached = gk.graphed(function, copy_inputs="t")
    for t in times:
        torch.testing.assert_close(cached(x, t), function(x, t))
    assert replays(cached)


def test_a_number_that_single_precision_holds_proves_nothing_about_others():
    def function(x, t):
        return x * (t - 1000)

    cached, x = gk.graphed(function, copy_inputs="t"), torch.ones(4, device="cuda")
    for t in (1001.0, 1000.001, 1000.002):
        torch.testing.assert_close(cached(x, t), function(x, t), atol=0, rtol=1e-6)


def test_a_number_that_no_array_can_replace_is_passed_as_it_is():
    def function(x, t):
        return x * 2 if isinstance(t, float) else x.repeat(2)

    cached, x = gk.graphed(function, copy_inputs="t"), torch.ones(4, device="cuda")
    with pytest.warns(gk.EagerFallbackWarning, match="the number `t`, which is passed as it is"):
        assert [cached(x, t).shape for t in (0.5, 0.5, 0.5, 1.5)] == [(4,)] * 4


@pytest.mark.gpu("values")
def test_a_function_that_was_written_for_the_array_of_a_number():
    cached, x = gk.graphed(lambda x, t: x + t.expand(4), copy_inputs="t"), torch.ones(4, device="cuda")
    results = [cached(x, t / 2) for t in range(6)]
    assert [each.tolist() for each in results] == [[1 + t / 2] * 4 for t in range(6)]
    assert results[-1].dtype == torch.float32 and replays(cached) == 4


@pytest.mark.gpu("values")
def test_shapes_and_functions_share_their_memory():
    code = """
    import torch, cuda_graphkit as gk
    torch.set_grad_enabled(False)
    model = torch.nn.Sequential(torch.nn.Linear(64, 8192), torch.nn.GELU(), torch.nn.Linear(8192, 64)).cuda()
    cached = gk.graphed(model, strict=True)  # which does not wait for the time budget
    inputs = [torch.randn(64 * rows, 64, device="cuda") for rows in range(16, 0, -1)]
    functions = [gk.graphed(lambda x, n=n: x * n + 1) for n in range(40)]
    results = [cached(x) for x in inputs * 3] + [each(inputs[-1]) for each in functions * 3]
    wanted = [model(x) for x in inputs * 3] + [inputs[-1] * n + 1 for n in range(40)] * 3
    assert all(map(torch.equal, results, wanted))
    assert cached.stats[:6] == (16, 16, 0, 16, 0, 0), cached.stats
    def pooled():
        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))
    assert 64 << 20 <= cached.stats.bytes <= pooled() <= 128 << 20, (cached.stats, pooled())
    cached.clear()
    assert pooled() <= 40 << 20, pooled()
    assert torch.equal(functions[3](inputs[-1]), inputs[-1] * 3 + 1)
    """
    assert (done := run_python(code=code)).returncode == 0, done.stderr


@pytest.mark.gpu("values")
def test_rising_sizes_do_not_each_keep_their_blocks():
    cached, x = gk.graphed(lambda x, size: (x.repeat(size << 20) + 1).max()), torch.ones(1, device="cuda")
    for size in [*range(3, 21)] * 3:
        assert [float(cached(x, size)) for _ in range(3)] == [2] * 3
    assert cached.stats.entries == 18 and cached.stats.bytes < 4 * (160 << 20)


@pytest.mark.gpu("values")
def test_after_a_failed_allocation_the_next_finds_the_graphs_room():
    code = """
    import contextlib, torch, cuda_graphkit as gk
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
    cached = gk.graphed(lambda x: x.repeat(75 << 20).sum(), max_bytes=1 << 29)
    x = torch.ones(1, device="cuda")
    assert len({float(cached(x)) for _ in range(3)}) == 1 and cached.stats.checked_replays
    with contextlib.suppress(torch.OutOfMemoryError):
        torch.empty(900 << 20, dtype=torch.uint8, device="cuda")
    torch.empty(900 << 20, dtype=torch.uint8, device="cuda")
    assert "short of memory" in cached.explain() and float(cached(x)) == 75 << 20
    """
    assert (done := run_python(code=code)).returncode == 0, done.stderr


@pytest.mark.gpu("values")
def test_a_tensor_that_ignored_state_keeps_is_not_overwritten_by_other_graphs():
    x, meter = torch.ones(64, device="cuda"), types.SimpleNamespace()
    other, cached = (
        gk.graphed(lambda x: x * 5 + 1),
        gk.graphed(lambda x: setattr(meter, "last", x * 2), ignore=[meter]),
    )
    for each in (other, cached, other):
        until_replayed(each, lambda each=each: each(x))
    assert meter.last.tolist() == [2] * 64


@pytest.mark.gpu("values")
def test_an_audit_of_a_graph_that_feeds():
    cached = gk.graphed(lambda x, host: x.add_(1) * host.cuda(), audit=2)
    inputs = [torch.zeros(8, device="cuda") for _ in range(8)]
    results = [cached(x, torch.full((8,), float(value))) for value, x in enumerate(inputs)]
    assert [each.tolist() for each in results] == [[value] * 8 for value in range(8)]
    assert cached.stats.audits == 3 and all(bool((x == 1).all()) for x in inputs)


@pytest.mark.gpu("CUPTI")
def test_pytorchs_trace_of_a_graph_that_feeds(tmp_path):
    code = """
    import sys, torch, cuda_graphkit as gk
    cached, inputs = gk.graphed(lambda x, y: x * y + 1), [torch.ones(4096, device="cuda") for _ in range(9)]
    results = [cached(x, y) for x, y in zip(inputs[:3], inputs[1:])]
    with gk.save_graphs(sys.argv[1] + "/graphs"), torch.profiler.profile() as prof:
        results += [cached(x, y) for x, y in zip(inputs[3:], inputs[4:])]
        torch.cuda.synchronize()
    prof.export_chrome_trace(sys.argv[1] + "/trace.json")
    """
    assert (done := run_python(tmp_path, code=code)).returncode == 0, done.stderr
    report = report_of_files(tmp_path / "trace.json", [tmp_path / "graphs"], None)
    assert [row.runs for row in report.nodes] == [5] * 4 and report.counts.unresolved == 0


def bert():
    transformers = pytest.importorskip("transformers")
    size = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 100}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=2, **size)).cuda().eval()


@torch.no_grad()
@pytest.mark.gpu("values")
def test_a_bert_with_buckets():
    model, chance = bert(), random.Random(0)
    cached = gk.graphed(model, buckets={"axes": "batch length", "batch": [1, 4], "length": [16, 32]})
    ids = torch.randint(0, 100, (2, 10), device="cuda")
    cached.capture_buckets(input_ids=ids, attention_mask=torch.ones_like(ids))
    before = cached.stats
    for _ in range(20):
        ids = torch.randint(0, 100, (chance.randint(1, 4), chance.randint(1, 32)), device="cuda")
        found, wanted = (each(input_ids=ids, attention_mask=torch.ones_like(ids)) for each in (cached, model))
        assert type(found) is type(wanted) and found.last_hidden_state.is_contiguous()
        torch.testing.assert_close(dict(found), dict(wanted), atol=1e-4, rtol=0)
    assert (cached.stats.captures, replays(cached) - before.checked_replays) == (4, 20)
    with pytest.raises(gk.AuditError, match="last_hidden_state"):
        cached(input_ids=ids[:1, :1].repeat(1, 3))


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.gpu("values")
def test_buckets_compare_gradients(is_masked):
    torch.manual_seed(0)
    layer, fired = nn.Linear(4, 4).cuda(), []

    def step(x):
        y = layer(x)
        # Its value is that of `y`, but its gradient depends on the number of rows.
        return y if is_masked else y + len(x) * (layer.bias - layer.bias.detach())

    layer.bias.register_hook(lambda _: fired.append(1))
    cached = gk.graphed(step, buckets={"axes": "n", "n": [8]})
    if not is_masked:
        with pytest.raises(gk.AuditError, match=r"the gradient of `layer\.bias`"):
            cached(numbers(5, 4))
        assert layer.bias.grad is None
        return
    for size in (5, 3, 3, 3, 4, 4):
        x = numbers(size, 4).requires_grad_()
        found, wanted = (
            torch.autograd.grad(each(x).square().sum(), [x, layer.bias]) for each in (cached, step)
        )
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)
    assert len(fired) == 12 and layer.bias.grad is None


@pytest.mark.gpu("values")
def test_a_bert_trains_with_buckets():
    model = bert()
    cached = gk.graphed(model, buckets={"axes": "batch length", "batch": [4], "length": [16]})
    for shape in [(2, 9), (3, 12), (3, 12), (2, 9), (2, 9), (1, 5)]:
        ids, gradients = torch.randint(0, 100, shape, device="cuda"), []
        for each in (cached, model):
            model.zero_grad()
            each(input_ids=ids, attention_mask=torch.ones_like(ids)).pooler_output.square().sum().backward()
            gradients.append([weight.grad for weight in model.parameters()])
        torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert replays(cached)


@pytest.mark.other_kernels("a padded call is compared with the plain one")
def test_the_comparison_with_eager_takes_back_draws_and_statistics():
    def program(wrap):
        torch.manual_seed(0)
        calls = torch.zeros((), device="cuda")

        def step(x):
            calls.add_(1)
            return x.mul_(2) + torch.rand((), device="cuda")

        step, inputs = wrap(step), [numbers(size) for size in (3, 5, 2, 3, 4, 1, 3)]
        return [(step(x).tolist(), x.tolist()) for x in inputs], calls.item()

    assert replays(against_eager(program, buckets={"axes": "n", "n": [4, 8]})[0]) >= 3


@pytest.mark.parametrize("size", [1 << 16, 1 << 21], ids=["256 KiB", "8 MiB"])
def test_a_new_batch_at_the_old_address_needs_no_later_capture(size, monkeypatch):
    monkeypatch.setattr("cuda_graphkit.cache.policy.stopwatch.SECONDS_PER_COPIED_BYTE", 1e-20)
    cached, kept, addresses = gk.graphed(lambda batch: batch["x"][:8] * 2), [], []
    for step in range(10):
        x = torch.full((size,), float(step), device="cuda")
        assert torch.equal(cached({"x": x}), torch.full((8,), 2.0 * step, device="cuda"))
        addresses.append(x.data_ptr())
        kept += [x] * (step >= 6)  # From here on, the allocator has to find other places.
        del x
        torch.cuda.synchronize()
    assert len(set(addresses[6:])) == 4
    assert cached.stats.captures == 1 and replays(cached) >= 7, cached.explain()
