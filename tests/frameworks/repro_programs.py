"""Programs whose graphs PyTorch and CuPy launch themselves: `python repro_programs.py NAME...`."""

import sys

import cuda_graphkit as gk

BATCH, HEADS, LONGEST, WIDTH = 3, 4, 256, 128
LENGTHS = 256, 17, 130


def replayed(work, offsets=None, **inputs):
    """Capture `work`, which returns its outputs by name, and replay it once through PyTorch."""
    import torch

    theirs, stream = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.current_stream()
    work()
    with torch.cuda.graph(theirs, stream=stream):
        outputs = work()
    graph = gk.wrap(theirs)
    shared = None if offsets is None else graph.tensor(offsets, "offsets")
    for name, tensor in {**inputs, **outputs}.items():
        is_ragged = name in ("q", "k", "v", "o", "dO", "dQ", "dK", "dV")
        graph.tensor(tensor, name, ragged_offset=shared if is_ragged else None)
    for tensor in outputs.values():
        tensor.detach().zero_()
    theirs.replay()
    for name, tensor in outputs.items():
        assert tensor.float().any() and not tensor.float().isnan().any(), name
    return outputs


class Cudnn:
    """A graph of cuDNN's front end, with the PyTorch tensors that it runs on."""

    def __init__(self, dtype):
        import cudnn
        import torch

        self.handle, single = cudnn.create_handle(), cudnn.data_type.FLOAT
        cudnn.set_stream(self.handle, torch.cuda.current_stream().cuda_stream)
        self.graph = cudnn.pygraph(
            io_data_type=cudnn._library_type(dtype),
            intermediate_data_type=single,
            compute_data_type=single,
            handle=self.handle,
        )
        self.bound = {}

    def input(self, tensor):
        described = self.graph.tensor(list(tensor.shape), list(tensor.stride()), tensor.dtype)
        self.bound[described] = tensor
        return described

    def run(self, operation, inputs, outputs, offsets, **options):
        import cudnn
        import torch

        described = {name: self.input(tensor) for name, tensor in inputs.items()}
        results = getattr(self.graph, operation)(**described, attn_scale=WIDTH**-0.5, **options)
        for (name, tensor), result in zip(outputs.items(), results, strict=True):
            result.set_output(True).set_dim(list(tensor.shape)).set_stride(list(tensor.stride()))
            result.set_data_type(tensor.dtype)
            described[name], self.bound[result] = result, tensor
        if offsets is not None:
            shared = self.input(offsets)
            for name in described.keys() & {"q", "k", "v", "o", "dO", "dQ", "dK", "dV"}:
                described[name].set_ragged_offset(shared)
        self.graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.zeros(self.graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

        def work():
            self.graph.execute(self.bound, workspace, handle=self.handle)
            return outputs

        return replayed(work, offsets, **inputs)


def cudnn_attention(is_fp8=False, has_lengths=False, is_ragged=False):
    """A forward and a backward execution."""
    import torch

    dtype = torch.float8_e4m3fn if is_fp8 else torch.bfloat16

    def heads():
        return torch.randn(BATCH, LONGEST, HEADS, WIDTH, device="cuda").to(dtype).transpose(1, 2)

    def scalars(names):
        return {name: torch.ones(1, 1, 1, 1, device="cuda") for name in names.split() if is_fp8}

    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device="cuda").view(-1, 1, 1, 1)
    starts = torch.tensor([0, *LENGTHS], device="cuda").cumsum(0) * HEADS * WIDTH
    offsets = starts.int().view(-1, 1, 1, 1) if is_ragged else None
    common = {"q": heads(), "k": heads(), "v": heads()}
    common |= scalars("descale_q descale_k descale_v descale_s scale_s")
    common |= {"seq_len_q": lengths, "seq_len_kv": lengths} if has_lengths else {}
    operation = "sdpa_fp8" if is_fp8 else "sdpa"
    masks = {"use_causal_mask": True, "use_padding_mask": has_lengths}

    saved = {"o": heads(), "stats": torch.zeros(BATCH, HEADS, LONGEST, 1, device="cuda")}
    inputs, outputs = common | scalars("scale_o"), saved | scalars("amax_s amax_o")
    Cudnn(dtype).run(operation, inputs, outputs, offsets, generate_stats=True, **masks)

    if is_fp8 and is_ragged:  # cuDNN has no such backward kernel for Hopper
        return
    inputs = common | saved | {"dO": heads()}
    inputs |= scalars("descale_o descale_dO descale_dP scale_dQ scale_dK scale_dV scale_dP")
    outputs = {"dQ": heads(), "dK": heads(), "dV": heads()} | scalars("amax_dQ amax_dK amax_dV amax_dP")
    Cudnn(dtype).run(f"{operation}_backward", inputs, outputs, offsets, **masks)


def cudnn_lengths():
    cudnn_attention(has_lengths=True)


def cudnn_ragged():
    cudnn_attention(has_lengths=True, is_ragged=True)


def cudnn_fp8():
    cudnn_attention(is_fp8=True)


def cudnn_fp8_lengths():
    cudnn_attention(is_fp8=True, has_lengths=True)


def cudnn_fp8_ragged():
    cudnn_attention(is_fp8=True, has_lengths=True, is_ragged=True)


def flash_ragged():
    """A forward execution, and one with the backward pass too."""
    import torch
    from torch.nn.attention.varlen import varlen_attn

    q, k, v, grad = (torch.randn(sum(LENGTHS), HEADS, WIDTH, device="cuda").half() for _ in range(4))
    offsets = torch.tensor([0, *LENGTHS], device="cuda").cumsum(0).int()

    def backward():
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        out = varlen_attn(*leaves, offsets, offsets, LONGEST, LONGEST)
        return dict(zip(("dQ", "dK", "dV"), torch.autograd.grad(out, leaves, grad), strict=True))

    replayed(lambda: {"o": varlen_attn(q, k, v, offsets, offsets, LONGEST, LONGEST)}, offsets, q=q, k=k, v=v)
    replayed(backward, offsets, q=q, k=k, v=v, dO=grad)


def theirs_then_ours():
    """Two launches by PyTorch, and three by the cache, which has PyTorch advance the generator for each."""
    import torch

    x = torch.ones(8, device="cuda")
    with torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
        x += 1
    for _ in range(2):
        theirs.replay()
    cached = gk.graphed(lambda x: x + torch.rand_like(x), strict=True)
    for _ in range(4):
        cached(x)


def sound():
    """Four executions with no NaN, in plain graphs, which PyTorch destroys once they are instantiated."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attention

    q = torch.randn(4, 8, 1024, 64, device="cuda").half()
    z = torch.randn(512, 512, dtype=torch.complex128, device="cuda")

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def flash():
        leaf = q.detach().requires_grad_()
        torch.autograd.grad(attention(leaf, q * 0.5, leaf, is_causal=True).square().mean(), leaf)

    for work in (
        flash,
        lambda: attention(q, q * 0.5, q, is_causal=True).sum(),
        lambda: (z * z).exp() @ z,
        lambda: torch.nn.functional.dropout(q).float().argsort(),
    ):
        work()
        with torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
            work()
        theirs.replay()
        torch.cuda.synchronize()


def overflowing():
    """A float16 product overflows in one element of execution 3, after a softmax with a mask."""
    import torch

    x, weight = (torch.randn(256, 256, device="cuda").half() for _ in range(2))
    hidden = torch.ones(256, 256, device="cuda").triu(1).bool()

    def work():
        scores = x.masked_fill(hidden, -torch.inf).softmax(-1)
        with gk.label("culprit"):
            y = x @ weight
        return torch.nn.functional.layer_norm(y + scores, [256])

    work()
    with torch.cuda.graph(theirs := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        out = work()
    for step in range(1, 5):
        if step == 3:
            x[7, 8] = weight[8, 9] = 300
        theirs.replay()
        assert out.isnan().any() == (step >= 3)


def cupy_fft():
    """Transforms of several sizes, then a kernel that reads constant memory."""
    import cupy

    module = cupy.RawModule(
        code='__constant__ float c[2]; extern "C" __global__ void shift(float *x) { x[threadIdx.x] += c[1]; }'
    )
    cupy.ndarray(2, "f", module.get_global("c")).set(cupy.asnumpy(cupy.arange(2, dtype="f")))
    x = cupy.zeros(32, "f")
    fields = [cupy.random.rand(*shape).astype(kind) for shape, kind in FIELDS]
    steps = [lambda u=u: cupy.fft.ifftn(cupy.fft.fftn(u) * 0.5).real + 1 for u in fields]
    steps += [lambda u=u: cupy.fft.irfftn(cupy.fft.rfftn(u) * 0.5) for u in fields[:2]]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for step in (*steps, lambda: module.get_function("shift")((1,), (32,), (x,))):
            step()
            stream.begin_capture()
            out = step()
            graph = stream.end_capture()
            if out is not None:
                out.fill(0)
            graph.launch(stream)
            stream.synchronize()


FIELDS = [((256, 256), "d"), ((1000,), "f"), ((1009,), "d"), ((1 << 18,), "f"), ((24, 30, 64), "f")]

if __name__ == "__main__":
    if sys.argv[1] != "cupy_fft":
        import torch

        torch.manual_seed(0)
        torch.cuda.set_stream(torch.cuda.Stream())
    for name in sys.argv[1:]:
        globals()[name]()
