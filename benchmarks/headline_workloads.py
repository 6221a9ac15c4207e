"""The workloads of headline.py. In each, `wrap` stands for the line that a user adds."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

EAGER, BY_HAND, REDUCED = "eager", "hand-written graph", "`reduce-overhead`"
GRAPHED, REWRITTEN = "`graphed`", "with `fuse` and `overlap`"
WAYS = (EAGER, BY_HAND, REDUCED, GRAPHED, REWRITTEN)
Wrap = Callable[[Any], Any]
DECODERS = {  # hidden size, intermediate size, layers, query heads, key heads
    "Llama": (576, 1536, 30, 9, 3),
    "Qwen3": (1024, 3072, 28, 16, 8),
}


class Workload(NamedTuple):
    """`call` makes fresh inputs and returns a device array. `reset` restores all that calls change."""

    call: Callable[[], Any]
    reset: Callable[[], object] = lambda: None


class Row(NamedTuple):
    build: Callable[[Wrap], Workload]
    calls: int  # in a round
    ways: tuple[str, ...] = WAYS
    rounds: int = 9


def decoder(family: str) -> Any:
    import transformers

    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    config = getattr(transformers, f"{family}Config")(
        **dict(zip(names.split(), DECODERS[family], strict=True))
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()


def decoding(family: str, wrap: Wrap) -> Workload:
    from transformers import StaticCache

    model, fresh = decoder(family), partial(torch.randint, 2000, (1, 1), device="cuda")
    cache = StaticCache(config=model.config, max_cache_len=256)

    @torch.no_grad()
    def step(token: torch.Tensor) -> torch.Tensor:
        return model(token, past_key_values=cache, use_cache=True).logits

    step(fresh())  # The first call makes the cache's tensors.
    wrapped = wrap(step)
    return Workload(lambda: wrapped(fresh()), cache.reset)


def generating(wrap: Wrap) -> Workload:
    """The cache is the default one, except where transformers compiles, for which it needs a static cache."""
    from generate import generate

    model, options = wrap((decoder("Llama"), "generate"))
    return Workload(lambda: generate(model, torch.randint(3, 2000, (1, 16), device="cuda"), 128, **options))


def padded_text(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return tokens and their mask."""
    mask = (torch.arange(128, device="cuda") < torch.randint(64, 128, (rows, 1), device="cuda")).long()
    return torch.randint(1, 30000, (rows, 128), device="cuda") * mask, mask


def bert_serving(wrap: Wrap) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    with torch.device("cuda"):
        model = BertForSequenceClassification(BertConfig()).half().eval()
    wrapped = wrap(torch.no_grad()(lambda ids, mask: model(ids, mask).logits))
    return Workload(lambda: wrapped(*padded_text(2)))


def classifying(name: str, size: int, wrap: Wrap, **options: Any) -> Workload:
    import torchvision

    model = torchvision.models.get_model(name, **options).cuda().half().eval()
    wrapped = wrap(torch.no_grad()(lambda images: model(images)))
    return Workload(lambda: wrapped(torch.randn(1, 3, size, size, device="cuda", dtype=torch.half)))


def restoring(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], object]:
    """Return a function that takes training back to its start."""
    start = {name: each.clone() for name, each in model.state_dict().items()}
    return lambda: (model.load_state_dict(start), optimizer.state.clear())


def bert_training(wrap: Wrap) -> Workload:
    """The forward and backward pass are wrapped together."""
    from transformers import BertConfig, BertForSequenceClassification

    with torch.device("cuda"):
        model = BertForSequenceClassification(BertConfig(num_hidden_layers=6)).bfloat16()
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)

    def loss_of(ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(ids, mask).logits.float(), labels)

    def passes(*batch: torch.Tensor, forward: Any = loss_of) -> torch.Tensor:
        optimizer.zero_grad(set_to_none=False)
        (loss := forward(*batch)).backward()
        return loss.detach()

    def fresh() -> tuple[torch.Tensor, ...]:
        return *padded_text(4), torch.randint(2, (4,), device="cuda")

    passes(*fresh())  # The first call makes the gradients.
    wrapped = wrap((passes, loss_of))
    return Workload(lambda: (wrapped(*fresh()), optimizer.step())[0], restoring(model, optimizer))


def resnet_training(wrap: Wrap) -> Workload:
    """Only the model is wrapped."""
    import torchvision

    model, fresh = torchvision.models.resnet18().cuda(), partial(torch.randn, 8, 3, 224, 224, device="cuda")
    optimizer, wrapped = torch.optim.Adam(model.parameters()), wrap(model)

    def call() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(wrapped(fresh()), torch.randint(10, (8,), device="cuda"))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return Workload(call, restoring(model, optimizer))


def smoothing(wrap: Wrap) -> Workload:
    start = torch.rand(4096, 4096, device="cuda")
    u = start.clone()

    def sweeps() -> torch.Tensor:
        for _ in range(5):
            u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        return u[::64, ::64].clone()

    return Workload(wrap(sweeps), lambda: u.copy_(start))


def conjugate_gradients(wrap: Wrap) -> Workload:
    import cupy
    import cupy_cg

    matrix, step = cupy_cg.laplacian(4096), wrap(cupy_cg.iterate)
    return Workload(lambda: cupy_cg.solve(matrix, cupy.random.rand(4096), step)[0])


ROWS = {
    "`generate()`, 128 tokens": Row(generating, 1, (EAGER, REDUCED, GRAPHED, REWRITTEN), rounds=2),
    "Llama decoding step": Row(partial(decoding, "Llama"), 10),
    "Qwen3 decoding step": Row(partial(decoding, "Qwen3"), 10),
    "BERT serving": Row(bert_serving, 10),
    "ResNet-50": Row(partial(classifying, "resnet50", 224), 10),
    "Inception v3": Row(partial(classifying, "inception_v3", 299, init_weights=False), 10),
    "BERT training step": Row(bert_training, 8),
    "ResNet-18 training step": Row(resnet_training, 8),
    "Stencil on 4096 x 4096": Row(smoothing, 10),
    "CuPy conjugate gradients": Row(conjugate_gradients, 1, (EAGER, GRAPHED), rounds=5),
}
