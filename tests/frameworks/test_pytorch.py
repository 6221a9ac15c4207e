import copy
import gc
import socket
import threading

import numpy as np
import pytest
from cuda.core import Stream
from kernels import enqueue
from support import gpu_library, replays, run_python, settle, until_replayed

import cuda_graphkit as gk

torch = gpu_library("torch")
pytestmark = pytest.mark.usefixtures("device")


def polynomial(x):
    return (x * x + 1) * (x - 2)


def network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4)).cuda()


@pytest.fixture
def x():
    return torch.linspace(-1, 1, 128, device="cuda").reshape(8, 16)


def agrees(cached, function, *args):
    return all(torch.equal(got, function(*args)) for got in until_replayed(cached, lambda: cached(*args)))


@pytest.mark.gpu("values")
def test_results_and_sentinels(x):
    cached, kept = gk.graphed(polynomial), []
    for _ in range(5):
        x += 1
        kept.append((cached(x), polynomial(x), torch.full_like(x, 7)))
        torch.cuda.empty_cache()
    assert replays(cached) == 3
    del cached
    settle()
    assert all(torch.equal(got, wanted) and (sentinel == 7).all() for got, wanted, sentinel in kept)


@pytest.mark.parametrize("view", [lambda x: x[:4], lambda x: x.T, lambda x: x.view(torch.int32)])
def test_another_shape_stride_or_dtype(x, view):
    cached = gk.graphed(polynomial)
    assert agrees(cached, polynomial, x) and agrees(cached, polynomial, view(x))


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y,
        lambda y: y[3:5],
        lambda y: y[2, 3],
        lambda y: y[:0],
        lambda y: y.T,
        lambda y: y[:, ::2],
        lambda y: y[0].expand(4, 16),
        lambda y: y.T[:, 2:3],
        lambda y: y > 0,
        lambda y: y.bfloat16(),
        lambda y: torch.view_as_complex(y.reshape(64, 2)).conj(),
        lambda y: torch.view_as_complex(y.reshape(64, 2))[:1].conj().imag,
    ],
)
def test_each_result_has_the_eager_layout(x, finish):
    cached, kept = gk.graphed(lambda x: finish(x * 3)), []
    for _ in range(5):
        x += 0.25
        kept.append((cached(x), finish(x * 3)))
    assert replays(cached) == 3
    for got, wanted in kept[1:]:
        assert torch.equal(got, wanted) and (got.dtype, got.stride()) == (wanted.dtype, wanted.stride())


@pytest.mark.parametrize("is_named", [False, True])
def test_a_result_is_copied_after_its_replay_on_a_busy_side_stream(x, is_named):
    side = torch.cuda.Stream()
    cached, kept = gk.graphed(polynomial, stream=side if is_named else None), []
    side.wait_stream(torch.cuda.current_stream())
    for _ in range(5):
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            wanted = polynomial(x.add_(1))
        with torch.cuda.stream(None if is_named else side):
            kept.append((cached(x), wanted))
    side.synchronize()
    assert replays(cached) == 3 and all(torch.equal(*pair) for pair in kept)


def test_a_lazy_conjugate(x):
    cached, z = gk.graphed(polynomial), torch.view_as_complex(x.reshape(64, 2))
    assert agrees(cached, polynomial, z) and agrees(cached, polynomial, z.conj())


def test_a_host_tensor_is_compared_by_contents(x):
    cached, factor = gk.graphed(lambda x, factor: x * factor), torch.tensor(2.0)
    assert agrees(cached, torch.mul, x, factor)
    assert agrees(cached, torch.mul, x, factor.fill_(3))


@pytest.mark.parametrize("pick", [lambda model: model, lambda model: model.forward])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "weight", torch.nn.Parameter(model[0].weight * 2)),
        lambda model: setattr(model[3].bias, "data", model[3].bias.data + 1),
        lambda model: model.cpu().cuda()[0].weight.mul_(2),
        lambda model: model.train(),
        lambda model: model.__setitem__(2, torch.nn.Tanh()),
        lambda model: setattr(model[1], "eps", 0.5),
        lambda model: model[2].register_forward_hook(lambda module, args, out: out + 1),
    ],
)
@torch.no_grad()
def test_a_changed_module(x, pick, change):
    model = network().eval()
    cached = gk.graphed(pick(model))
    assert agrees(cached, model, x)
    change(model)
    assert agrees(cached, model, x)


def test_autocast_and_grad_mode(x):
    model = network().eval()
    cached = gk.graphed(model)
    with torch.no_grad():
        assert agrees(cached, model, x)
        for dtype in (torch.float16, torch.bfloat16):
            with torch.autocast("cuda", dtype):
                assert agrees(cached, model, x)
    with torch.inference_mode():
        assert torch.equal(cached(x), model(x))
    assert not cached(x).is_inference()


def test_a_result_that_needs_autograd_keeps_its_gradients(x):
    model = network()
    twin, cached = copy.deepcopy(model), gk.graphed(model)
    for _ in range(6):
        model.zero_grad()
        cached(x).square().sum().backward()
    twin(x).square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad) and replays(cached) == 7


@pytest.mark.parametrize("generation", [0, 1])
def test_writes_without_a_result_are_seen_by_autograd(x, generation):
    def increment(x, other):
        x.add_(other)

    cached, other = gk.graphed(increment), torch.ones_like(x)
    until_replayed(cached, lambda: cached(x, other, generation=generation))
    version = x._version
    cached(x, other, generation=generation)
    assert (x._version, other._version) == (version + 1, 0)


def test_in_place_changes_are_seen_by_autograd(x):
    cached, weight = gk.graphed(lambda x: x.add_(1)), torch.ones_like(x, requires_grad=True)
    start = x.clone()
    assert all(each is x for each in until_replayed(cached, lambda: cached(x)))
    assert torch.equal(x, start + 1 + 1 + 1)
    loss = (weight * x).sum()
    cached(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("options", [{}, {"audit": 2}, {"check": "graph"}])
@pytest.mark.gpu("values")
def test_random_numbers_follow_the_eager_sequence(x, options):
    def noisy(x):
        return torch.nn.functional.dropout(x + torch.rand_like(x))

    cached, runs = gk.graphed(noisy, **options), []
    for function in (noisy, cached, cached):
        torch.manual_seed(5)
        runs.append(torch.stack([function(x) + torch.rand_like(x) for _ in range(5)]))
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    assert not torch.equal(runs[2][3], runs[2][4]) and cached.stats.eager == 1


@pytest.mark.parametrize("zero_grad", ["before", "after", "in place", "outside", "never"])
def test_training_steps(x, zero_grad):
    def train(wrap):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)

        def step(x):
            if zero_grad in ("before", "in place"):
                optimizer.zero_grad(set_to_none=zero_grad == "before")
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            if zero_grad == "after":
                optimizer.zero_grad()
            return loss.detach()

        step, seen = wrap(step), []
        for number in range(12):
            if zero_grad == "outside":
                optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.01 if number < 7 else 0.001
            seen += [step(x), *(p.grad.clone() for p in model.parameters() if p.grad is not None)]
        return step, [*seen, *model.state_dict().values()]

    cached, got = train(gk.graphed)
    assert replays(cached) >= 5, cached.explain()
    assert all(torch.equal(a, b) for a, b in zip(got, train(lambda step: step)[1], strict=True))


def test_a_capture_that_fails_a_hundred_times(x):
    def normalised(x):
        noisy = torch.rand_like(x) * 0 + x / x.max()
        torch.cuda.current_stream().synchronize()
        return noisy

    cached, reserved = gk.graphed(normalised, strict=True), []
    cached(x)
    for _ in range(100):
        with pytest.raises(gk.CaptureError):
            cached(x)
        reserved.append(torch.cuda.memory_reserved())
    settle()
    assert torch.cuda.memory_reserved() <= reserved[0] and torch.cuda.current_stream().cuda_stream == 0
    assert torch.equal(normalised(x), x) and agrees(gk.graphed(polynomial), polynomial, x)


@pytest.mark.gpu("values")
def test_inference_mode_and_a_stream_that_set_stream_made_current(x):
    def step(x):
        return x.add_(1) * 2

    cached, side = gk.graphed(step), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_stream(side)
    try:
        with torch.inference_mode():
            y = torch.zeros_like(x)
            assert [each[0, 0].item() for each in until_replayed(cached, lambda: cached(y))] == [2, 4, 6]
        assert torch.cuda.current_stream() == side
    finally:
        torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.mark.parametrize("cls", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
def test_requires_grad_is_noticed(x, cls):
    cached, x = gk.graphed(lambda x: x.detach() * (2 if x.requires_grad else 3)), x.as_subclass(cls)
    for factor in (3, 2):
        x.requires_grad_(factor == 2)
        assert all(torch.equal(got, x * factor) for got in until_replayed(cached, lambda: cached(x)))


def test_hundreds_of_pools(x):
    cached = gk.graphed(polynomial)
    for _ in range(300):
        assert agrees(cached, polynomial, x) and cached.stats.bytes
        cached.cache.invalidate("polynomial")
    gc.collect()


def test_pools_that_have_gone_leave_no_host_memory_behind():
    """In a new process, which has no freed memory for a leak to hide in."""
    code = """
    import resource, torch, cuda.core, cuda_graphkit as gk, kernels
    torch.ones(1, device="cuda")
    device = cuda.core.Device(); device.set_current()
    x, stream = kernels.Vector([0]), device.create_stream()
    def kibibytes_after(captures):
        for _ in range(captures):
            cached = gk.graphed(kernels.add, stream=stream)
            cached(x, 1), cached(x, 1)
            assert cached.stats.captures == 1
            cached.clear()
        return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 10
    print(-kibibytes_after(200) + kibibytes_after(400))
    """
    done = run_python(code=code)
    assert done.returncode == 0 and int(done.stdout) < 6000, done.stdout + done.stderr


def test_a_graph_without_pytorch_holds_none_of_its_memory(x):
    cupy = pytest.importorskip("cupy")
    settle()
    cached, y, before = gk.graphed(polynomial), cupy.arange(4.0), torch.cuda.memory_allocated()
    assert all((each == polynomial(y)).all() for each in until_replayed(cached, lambda: cached(y)))
    assert torch.cuda.memory_allocated() == before


def test_a_cuda_core_kernel_on_tensors_beside_cupy(x):
    cupy = pytest.importorskip("cupy")

    def mixed(x, y):
        out = torch.empty_like(x)
        stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
        enqueue("square", stream, out.data_ptr(), (x + 1).data_ptr(), np.int32(x.numel()))
        return out * 2, y * y + 1

    cached, y = gk.graphed(mixed), cupy.arange(4.0)
    for _ in range(5):
        x += 1
        y += 1
        a, b = cached(x, y)
        assert torch.equal(a, (x + 1) * (x + 1) * 2) and (b == y * y + 1).all()
    assert replays(cached) == 3


def test_copy_inputs_and_a_side_stream(x):
    cached, side = gk.graphed(polynomial, copy_inputs="x"), torch.cuda.Stream()
    inputs = [x + value for value in range(6)]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert all(torch.equal(cached(each), polynomial(each)) for each in inputs)
    assert replays(cached) == 4


def test_threads_share_a_cache_and_allocate_during_captures(x):
    cache, failures = gk.GraphCache(), []

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream() if number % 2 else None):
            for size in range(1, 9):
                mine = torch.full((size, 1000 * number + 1), float(number), device="cuda")
                if not all(
                    torch.equal(cache.run("k", polynomial, mine), polynomial(mine)) for _ in range(40)
                ):
                    failures.append(number)
        failures.append(None)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == [None] * 4 and replays(cache) > 100 and cache.stats.failures == 0


def test_audit_sees_an_ignored_scalar(x):
    class Deep:
        factor = 2.0

    deep = Deep()
    cached = gk.graphed(lambda x: polynomial(x) * deep.factor, audit=1, ignore=[deep])
    until_replayed(cached, lambda: cached(x))
    deep.factor = 3.0
    with pytest.raises(gk.AuditError, match=r"node 4 .*argument 1"):
        cached(x)


def test_pytorchs_own_capture(x):
    model, cached, theirs = network().eval(), gk.graphed(polynomial), torch.cuda.CUDAGraph(keep_graph=True)
    until_replayed(cached, lambda: cached(x))
    with torch.no_grad(), gk.label_modules(model):
        expected = model(polynomial(x + 1))
        with torch.cuda.graph(theirs):
            out = model(cached(x))
    graph = gk.wrap(theirs)
    paths = [tuple(label.name for label in node.labels) for node in graph.to_document().nodes]
    assert list(dict.fromkeys(paths)) == [(), *(("Sequential", str(index)) for index in range(4))]
    if not hasattr(theirs, "raw_cuda_graph_exec"):
        pytest.skip("this release does not show its executable")
    theirs.instantiate()
    x += 1
    exe = gk.wrap(theirs, executable=True)
    exe.launch(torch.cuda.current_stream())
    assert torch.equal(out, expected)
    theirs.reset()
    assert graph.closed and exe.closed


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int64"])
def test_declared_dtypes(stream, dtype):
    with gk.capture(stream) as graph:
        pass
    graph.tensor(torch.empty(2, 3, dtype=getattr(torch, dtype), device="cuda").T)
    (tensor,) = gk.GraphDocument.from_json(graph.to_json()).tensors
    assert (tensor.dtype, tensor.shape, tensor.strides) == (
        dtype,
        (3, 2),
        (tensor.itemsize, 3 * tensor.itemsize),
    )


@pytest.mark.gpu("NCCL")
def test_an_all_reduce_under_torchrun_with_one_rank(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text("""
import torch, torch.distributed as dist, cuda_graphkit as gk
torch.cuda.set_device(0)
dist.init_process_group("nccl")

@gk.graphed(strict=True)
def step(x):
    y = x * 2
    dist.all_reduce(y)
    return y + 1

x = torch.zeros(4, device="cuda")
print([step(x.fill_(value))[0].item() for value in range(5)], step.stats.checked_replays)
step.clear()
dist.destroy_process_group()
""")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = f"--master-port={unused.getsockname()[1]}"
    done = run_python(
        "-m", "torch.distributed.run", "--master-addr=127.0.0.1", port, "--nproc-per-node=1", script
    )
    assert "[1.0, 3.0, 5.0, 7.0, 9.0] 3" in done.stdout, done.stderr


def test_a_result_is_not_a_view_of_its_own_view():
    cached, x = gk.graphed(lambda x: ((new := x + 1).T, new)), torch.ones(4, 6, device="cuda")
    for view, new in until_replayed(cached, lambda: cached(x)):
        assert view._base is new and new._base is None and torch.equal(view, x.T + 1)
