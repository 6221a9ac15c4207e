"""Training frameworks, and several processes, around a graphed model."""

import copy
import os
import pathlib

import pytest
from support import gpu_library, replays, run_python

import cuda_graphkit as gk

torch = gpu_library("torch")
from training_support import like_eager  # noqa: E402

QUIET = {"enable_progress_bar": False, "enable_model_summary": False}


@pytest.mark.parametrize("wraps_the_task", [False, True])
def test_lightning_with_a_checkpoint(tmp_path, monkeypatch, wraps_the_task):
    pytest.importorskip("lightning")
    import lightning_fit

    monkeypatch.setattr("cuda_graphkit.cache.features.submodules.MOST_SHARE_OF_EAGER_TIME", float("inf"))

    def make_task(wrap):
        task = lightning_fit.Regression()
        task.net = task.net if wraps_the_task else wrap(task.net)
        return wrap(task) if wraps_the_task else task

    def program(wrap):
        task = make_task(wrap)
        lightning_fit.fit(task, 1, **QUIET).save_checkpoint(tmp_path / "first.ckpt")
        yield list(torch.load(tmp_path / "first.ckpt")["state_dict"].values())
        task = make_task(wrap)
        yield lightning_fit.fit(task, 2, tmp_path / "first.ckpt", **QUIET).callback_metrics.values()
        yield list(task.parameters())

    made, texts = like_eager(program)
    assert texts == [] and all(replays(each) >= 36 - 6 * wraps_the_task for each in made)


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True, "bf16": True}])
def test_transformers_trainer_with_lora(tmp_path, options):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = torch.randint(3, 200, (64, 16), generator=torch.Generator().manual_seed(0))
    data = [
        {"input_ids": row, "attention_mask": (torch.arange(16) < 14).long(), "labels": row, "text": ""}
        for row in ids
    ]
    steps = {"max_steps": 8, "save_steps": 4, "logging_steps": 1, "gradient_accumulation_steps": 2}

    def program(wrap):
        for resume in (None, os.fspath(tmp_path / "checkpoint-4")):
            torch.manual_seed(0)
            base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=200, **sizes))
            lora = peft.LoraConfig(
                target_modules=["q_proj", "v_proj"], lora_dropout=0.1, task_type="CAUSAL_LM"
            )
            model = wrap(peft.get_peft_model(base, lora))
            arguments = transformers.TrainingArguments(
                tmp_path,
                per_device_train_batch_size=4,
                disable_tqdm=True,
                learning_rate=1e-2,
                **steps,
                **options,
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=data)
            trainer.train(resume)
            assert "adapter_model.safetensors" in os.listdir(tmp_path / "checkpoint-8")
            yield [each["loss"] for each in trainer.state.log_history if "loss" in each]
            yield [each for each in model.parameters() if each.requires_grad]

    made, texts = like_eager(program, is_exact=False)
    assert texts == [] and all(replays(each) >= 8 for each in made), made[0].explain()


@pytest.mark.gpu("values")
def test_a_trained_model_can_be_copied():
    model = gk.graphed(torch.nn.Linear(4, 4).cuda())
    for each in [model] * 4 + [copy.deepcopy(model)] * 4:
        each(torch.ones(4, device="cuda")).sum().backward()
    assert model.bias.grad.tolist() == each.bias.grad.tolist() == [4] * 4


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 1)])
@pytest.mark.gpu("values")
def test_several_processes(backend, ranks):
    script = pathlib.Path(__file__).with_name("distributed_program.py")
    done = run_python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        script,
        backend,
    )
    assert done.returncode == 0 and done.stdout.count("equal to eager") == ranks, done.stderr[-3000:]
