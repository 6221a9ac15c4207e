"""The workloads of headline.py. Each call makes fresh inputs, and reads its result back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

EAGER, BY_HAND, GRAPHED, OVERLAP = "eager", "hand-written graph", "`graphed`", "with `overlap`"
REDUCED, COMPILED = "reduce-overhead", "over `torch.compile`"
WAYS = (EAGER, BY_HAND, REDUCED, GRAPHED, OVERLAP, COMPILED)
Wrap = Callable[[Any], Any]


class Workload(NamedTuple):
    call: Callable[[], object]
    reset: Callable[[], object] = lambda: None  # before each round of calls


class Row(NamedTuple):
    build: Callable[[Wrap], Workload]
    calls: int  # in a round
    ways: tuple[str, ...] = WAYS


def llama(wrap: Wrap) -> Workload:
    import llama_decode
    from transformers import StaticCache

    model, fresh = llama_decode.make_model(layers=30), partial(torch.randint, 2000, (1, 1), device="cuda")
    cache = StaticCache(config=model.config, max_cache_len=256)

    @torch.no_grad()
    def step(token: torch.Tensor) -> torch.Tensor:
        return model(token, past_key_values=cache, use_cache=True).logits.argmax(-1)

    step(fresh())  # the prompt, which also makes the cache's tensors
    wrapped = wrap(step)
    return Workload(lambda: wrapped(fresh()).item(), cache.reset)


def generating(wrap: Wrap) -> Workload:
    """As in transformers' own compilation, the prompt goes through the plain model."""
    import generate
    import llama_decode
    from transformers import StaticCache

    model = llama_decode.make_model(layers=12)
    cache, plain = StaticCache(config=model.config, max_cache_len=64), model.forward
    wrapped = wrap(plain)

    def forward(
        input_ids: torch.Tensor, attention_mask: Any = None, position_ids: Any = None, **more: Any
    ) -> Any:
        chosen = wrapped if input_ids.shape[1] == 1 else plain
        return chosen(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **more)

    def call() -> object:
        cache.reset()
        prompt = torch.randint(3, 2000, (1, 8), device="cuda")
        return generate.generate(model, prompt, 32, past_key_values=cache, disable_compile=True).tolist()

    model.forward = forward
    return Workload(call)


def bert_serving(wrap: Wrap) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    with torch.device("cuda"):
        model = BertForSequenceClassification(BertConfig()).half().eval()
    wrapped = wrap(torch.no_grad()(lambda ids: model(ids).logits))
    return Workload(lambda: wrapped(torch.randint(30000, (1, 128), device="cuda")).tolist())


def classifying(name: str, size: int, wrap: Wrap, **options: Any) -> Workload:
    import torchvision

    model = torchvision.models.get_model(name, **options).cuda().half().eval()
    wrapped = wrap(torch.no_grad()(lambda images: model(images).argmax(1)))
    return Workload(lambda: wrapped(torch.randn(1, 3, size, size, device="cuda", dtype=torch.half)).item())


def bert_training(wrap: Wrap) -> Workload:
    """The forward and backward pass are wrapped together."""
    from transformers import BertConfig, BertForSequenceClassification

    with torch.device("cuda"):
        model = BertForSequenceClassification(BertConfig(num_hidden_layers=6)).bfloat16()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def loss_of(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(ids).logits.float(), labels)

    def passes(ids: torch.Tensor, labels: torch.Tensor, forward: Any = loss_of) -> torch.Tensor:
        optimizer.zero_grad(set_to_none=False)
        (loss := forward(ids, labels)).backward()
        return loss.detach()

    def fresh() -> tuple[torch.Tensor, torch.Tensor]:
        return torch.randint(30000, (4, 128), device="cuda"), torch.randint(2, (4,), device="cuda")

    passes(*fresh())  # which makes the gradients
    wrapped = wrap((passes, loss_of))
    return Workload(lambda: (wrapped(*fresh()), optimizer.step())[0].item())


def resnet_training(wrap: Wrap) -> Workload:
    """Only the model is wrapped."""
    import torchvision

    model, fresh = torchvision.models.resnet18().cuda(), partial(torch.randn, 8, 3, 224, 224, device="cuda")
    optimizer, scaler, wrapped = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(), wrap(model)

    def call() -> float:
        optimizer.zero_grad()
        with torch.autocast("cuda", cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(wrapped(fresh()), torch.randint(10, (8,), device="cuda"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return Workload(call)


def conjugate_gradients(wrap: Wrap) -> Workload:
    import cupy
    import cupy_cg

    matrix, step = cupy_cg.laplacian(4096), wrap(cupy_cg.iterate)
    return Workload(lambda: cupy_cg.solve(matrix, cupy.random.rand(4096), step)[0].get())


def relaxation(wrap: Wrap) -> Workload:
    import cupy
    import cupy_stencil

    relax = wrap(cupy_stencil.relax)
    return Workload(lambda: relax(cupy.random.rand(512, 512, dtype="f")).sum().get())


ROWS = {
    "Llama decode, a token": Row(llama, 10),
    "`generate()`, 32 tokens": Row(generating, 1, (EAGER, REDUCED, GRAPHED, OVERLAP, COMPILED)),
    "BERT serving": Row(bert_serving, 10),
    "ResNet-50": Row(partial(classifying, "resnet50", 224), 10),
    "Inception v3": Row(partial(classifying, "inception_v3", 299, init_weights=False), 10),
    "BERT training step": Row(bert_training, 5),
    "ResNet-18 training step": Row(resnet_training, 5, WAYS[:-1]),
    "CuPy conjugate gradients": Row(conjugate_gradients, 1, (EAGER, GRAPHED)),
    "CuPy stencil": Row(relaxation, 10, (EAGER, GRAPHED)),
}
