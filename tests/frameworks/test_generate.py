"""transformers' own loops and result types."""

import pytest
from support import gpu_library, replays

import cuda_graphkit as gk

torch = gpu_library("torch")
transformers = pytest.importorskip("transformers")
example = pytest.importorskip("generate")
pytestmark = pytest.mark.usefixtures("device")
SIZE = {**example.SIZE, **example.HEADS, "num_hidden_layers": 2, "initializer_range": 0.1}


def tokens_of(model, rounds, **options):
    torch.manual_seed(1)
    for _ in range(rounds):
        prompt = torch.randint(3, 2000, (1, 8), device="cuda")
        fresh = {name: value() if callable(value) else value for name, value in options.items()}
        fresh |= {} if "past_key_values" in fresh else {"cache_implementation": "static"}
        yield example.generate(model, prompt, 16, disable_compile=True, **fresh).tolist()


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampled", "beams"]
)
@pytest.mark.gpu("values")
def test_each_new_static_cache_replays(options):
    model = example.make_model(transformers.LlamaConfig(**SIZE))
    wanted, kept = list(tokens_of(model, 6, **options)), []
    model.forward = cached = gk.graphed(model.forward)
    for tokens, expected in zip(tokens_of(model, 6, **options), wanted, strict=True):
        assert tokens == expected
        kept.append((cached.stats, torch.empty(1000, device="cuda")))  # so that the next cache lies elsewhere
    (settled, _), (last, _) = kept[3], kept[5]
    assert last.captures == settled.captures and last.checked_replays - settled.checked_replays >= 30


@pytest.mark.parametrize("family", ["MistralConfig", "Gemma2Config"])
@pytest.mark.gpu("values")
def test_plain_static_layers_for_sliding_windows(family):
    config = getattr(transformers, family)(**SIZE, sliding_window=12, head_dim=64, tie_word_embeddings=False)
    model = example.make_model(config)
    wanted = list(tokens_of(model, 2))
    model.forward = cached = gk.graphed(model.forward)

    def new_cache():
        return transformers.Cache(layers=[transformers.StaticLayer(max_cache_len=24) for _ in range(2)])

    assert list(tokens_of(model, 2, past_key_values=new_cache)) == wanted
    assert replays(cached) >= 24


@torch.no_grad()
def test_a_result_with_a_new_dynamic_cache():
    model = example.make_model(transformers.LlamaConfig(**SIZE))
    cached, prompts = gk.graphed(model), [torch.randint(3, 2000, (1, 8), device="cuda") for _ in range(5)]
    results = [cached(prompt) for prompt in prompts]
    for prompt, found in zip(prompts, results, strict=True):
        wanted = model(prompt)
        assert type(found) is type(wanted) and type(found.past_key_values) is transformers.DynamicCache
        steps = (
            model(prompt[:, :1], past_key_values=each.past_key_values).logits for each in (found, wanted)
        )
        torch.testing.assert_close(*steps)
    assert replays(cached) >= 2
