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


def tokenized(count):
    """Yield a tokenizer's own batches, each of other words."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{number}" for number in range(count + 1))]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    for number in range(count):
        yield tokenizer([f"w{number} w{number + 1}", "w0"], padding=True, return_tensors="pt").to("cuda")


def test_a_tokenizers_batch_replays():
    def mask(batch):
        return batch["input_ids"] * batch.attention_mask + dict(**batch)["token_type_ids"]

    cached = gk.graphed(mask)
    for batch in tokenized(8):
        assert torch.equal(cached(batch), mask(batch))
    assert replays(cached) >= 5, cached.explain()


@pytest.mark.filterwarnings("ignore::cuda_graphkit.errors.EagerFallbackWarning")
@pytest.mark.parametrize(
    "words_of", [lambda batch: batch[0].tokens, lambda batch: batch.tokens()], ids=["index", "method"]
)
def test_a_batchs_words_are_its_own(words_of):
    cached = gk.graphed(lambda batch: (batch["input_ids"] + 1, words_of(batch)))
    found = [cached(batch)[1][1] for batch in tokenized(8)]
    assert found == [f"w{number}" for number in range(8)]
