"""`gk.graphed(model).generate(...)`, with transformers' own caches, against eager's tokens and logits."""

import pytest
from support import gpu_library, replays

import cuda_graphkit as gk

torch, transformers = gpu_library("torch"), gpu_library("transformers")
from training_support import answering, like_eager  # noqa: E402

TOKENS, WORDS = 10, 200
SPECIAL = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, **SPECIAL}
DECODER = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 1}
TWO_STACKS = {"d_model": 128, "decoder_start_token_id": 1, **SPECIAL} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 128))
}
SETTINGS = {
    "llama": DECODER,
    "gpt2": SIZES,
    "mistral": {**DECODER, "sliding_window": 8},
    "gemma3_text": {**DECODER, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {**DECODER, "num_local_experts": 4, "experts_implementation": "batched_mm"},
    "bart": TWO_STACKS,
    "whisper": {**TWO_STACKS, "max_source_positions": 50, "begin_suppress_tokens": None},
}


def make(name, **changes):
    config = transformers.AutoConfig.for_model(name, **SETTINGS[name] | changes)
    auto = {"bart": "AutoModelForSeq2SeqLM", "whisper": "AutoModelForSpeechSeq2Seq"}
    cls = getattr(transformers, auto.get(name, "AutoModelForCausalLM"))
    return cls.from_config(config, dtype=torch.bfloat16).cuda().eval()


def prompt(length, rows=1):
    """All rows but the first are padded on the left."""
    mask = (torch.arange(length, device="cuda") >= torch.arange(rows, device="cuda")[:, None]).long()
    return {
        "input_ids": torch.randint(3, WORDS, (rows, length), device="cuda") * mask,
        "attention_mask": mask,
    }


def generate(model, inputs, **options):
    options |= {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "return_dict_in_generate": True}
    with answering(*[False] * 3 * TOKENS, True):  # Without values, only a read can end the loop.
        result = model.generate(**inputs, output_logits=True, **options)
    return result.sequences, *result.logits


def decodes_like_eager(program, least, allows_warnings=False):
    (cached,), texts = like_eager(program)
    assert (allows_warnings or texts == []) and replays(cached) >= least, (
        texts,
        cached.stats,
        cached.explain(),
    )
    return cached


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "gemma3_text", "mixtral"])
def test_one_graph_serves_every_length(name, rows):
    def program(wrap):
        model = wrap(make(name))
        for length in (5, 12, 7):
            yield generate(model, prompt(length, rows))

    assert decodes_like_eager(program, 3 * (TOKENS - 1) - 5).stats.captures <= 2


@pytest.mark.gpu("values")
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}, {"repetition_penalty": 1.3}])
def test_other_ways_to_choose_tokens(options):
    def program(wrap):
        model = wrap(make("llama"))
        for length in (5, 9):
            yield generate(model, prompt(length, 2), **options)

    decodes_like_eager(program, TOKENS)


@pytest.mark.gpu("values")
def test_a_streamer_and_a_stopping_criterion():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    def is_long(ids, scores):
        return ids.new_full((1,), ids.shape[1] >= 14, dtype=torch.bool)

    def program(wrap):
        model, streamer = wrap(make("llama")), Streamer()
        yield *generate(model, prompt(6), streamer=streamer, stopping_criteria=[is_long]), *streamer

    decodes_like_eager(program, 3)


@pytest.mark.gpu("values")
@pytest.mark.parametrize("name", ["bart", "whisper"])
def test_an_encoder_and_a_decoder(name):
    def program(wrap):
        model = wrap(make(name))
        for _ in range(5):
            speech = {"input_features": torch.randn(2, 80, 100, device="cuda", dtype=torch.bfloat16)}
            yield generate(model, speech if name == "whisper" else prompt(8, 2))

    assert "`model.encoder`" in decodes_like_eager(program, 3 * TOKENS).explain()


def test_a_model_with_an_adapter():
    peft = pytest.importorskip("peft")

    def program(wrap):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        model = wrap(peft.get_peft_model(make("llama"), config).eval())
        for length in (5, 9, 6):
            yield generate(model, prompt(length))

    decodes_like_eager(program, 2 * TOKENS - 8)


@pytest.mark.gpu("values")
def test_a_pipeline():
    tokenizers = pytest.importorskip("tokenizers")
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{each}": each for each in range(WORDS)}, "w3")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="w0")

    def program(wrap):
        pipeline = transformers.pipeline(
            "text-generation", wrap(make("llama")), tokenizer=tokenizer, device=0
        )
        for text in ("w5 w6", "w9 w8 w7"):
            (result,) = pipeline(text, min_new_tokens=TOKENS, max_new_tokens=TOKENS, return_tensors=True)
            yield (torch.tensor(result["generated_token_ids"]),)

    decodes_like_eager(program, TOKENS)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_a_static_cache_is_not_compiled(name):
    def program(wrap):
        model = wrap(plain := make(name))
        options = {"disable_compile": True} if model is plain else {}
        for length in (12, 5, 7, 9):
            yield generate(model, prompt(length), cache_implementation="static", **options)
        assert not hasattr(plain, "_compiled_call")

    decodes_like_eager(program, 2 * TOKENS)


@pytest.mark.other_kernels("the positions are added to a length that is on the device")
@pytest.mark.parametrize("wraps_forward", [False, True])
def test_a_loop_of_ones_own_gets_its_cache_back(wraps_forward):
    @torch.no_grad()
    def program(wrap):
        model, cache, ids = make("llama"), transformers.DynamicCache(), prompt(5)["input_ids"]
        call = wrap(model.forward if wraps_forward else model)
        for count in range(8):
            result = call(ids, past_key_values=cache, use_cache=True)
            assert result.past_key_values is cache and cache.get_seq_length() == 5 + count
            ids = result.logits[:, -1:].argmax(-1)
            yield result.logits, cache.layers[1].values

    decodes_like_eager(program, 3)


@pytest.mark.other_kernels("the step that fails its trial runs again")
def test_a_model_that_uses_its_keys_in_another_way_runs_as_before():
    def program(wrap):
        plain, calls = make("llama", attn_implementation="eager"), []
        plain.model.embed_tokens.register_forward_hook(lambda *_: calls.append(None))
        yield *generate(wrap(plain), prompt(5)), torch.tensor(len(calls))
        counts.append(len(calls))

    counts = []
    cached = decodes_like_eager(program, 0, allows_warnings=True)
    assert counts[0] == counts[1] and "outside the attention" in cached.explain()


def test_the_model_is_left_as_it_was():
    model = make("llama")
    before = [set(vars(each)) for each in model.modules()]
    generate(gk.graphed(model), prompt(5))
    assert [set(vars(each)) for each in model.modules()] == before
