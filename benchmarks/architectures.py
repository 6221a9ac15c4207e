"""`overlap=True` against plain `graphed` on many models, in inference and in a forward and backward pass."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
from timing import Measured, end_to_end, interleaved, report
from workers import Remote, end_processes, new_process

import cuda_graphkit as gk

TABLE = "Overlap, by architecture"
PROCESSES, CALLS_OF_A_TRIAL, MOST_TRIALS = 12, 24, 3
VERDICT = re.compile("overlap: (?:in use|not used).*")
Built = tuple[torch.nn.Module, Callable[[], torch.Tensor]]


def of_images(model: torch.nn.Module, size: int = 224) -> Built:
    images = torch.randn(2, 3, size, size)
    return model, lambda: model(images)


def from_torchvision(name: str, size: int = 224, **options: Any) -> Built:
    import torchvision

    return of_images(torchvision.models.get_model(name, **options), size)


def from_timm(name: str) -> Built:
    import timm

    return of_images(timm.create_model(name))


def from_transformers(name: str, **options: Any) -> Built:
    import transformers

    sizes = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 4000}
    config = transformers.AutoConfig.for_model(name, **sizes, **options, use_cache=False, pad_token_id=0)
    model, ids = transformers.AutoModel.from_config(config), torch.randint(1, 4000, (2, 64))
    return model, lambda: model(ids)[0]


BRANCHED = {"aux_logits": False, "init_weights": False}
DECODER = {"intermediate_size": 1024, "num_key_value_heads": 4}
MODELS: dict[str, Callable[[], Built]] = {
    "inception_v3": partial(from_torchvision, "inception_v3", 299, **BRANCHED),
    "googlenet": partial(from_torchvision, "googlenet", **BRANCHED),
    **{
        name: partial(from_torchvision, name)
        for name in ("resnet50", "densenet121", "squeezenet1_1", "mobilenet_v3_small", "shufflenet_v2_x1_0")
    },
    **{name: partial(from_torchvision, name) for name in ("efficientnet_b0", "regnet_y_400mf")},
    **{
        name: partial(from_timm, name)
        for name in (
            "convnext_atto",
            "vit_tiny_patch16_224",
            "mixer_s16_224",
            "ghostnet_050",
            "res2net50_48w_2s",
        )
    },
    **{name: partial(from_transformers, name) for name in ("bert", "roberta", "electra", "albert", "gpt2")},
    **{name: partial(from_transformers, name, **DECODER) for name in ("llama", "qwen2", "phi")},
}


class Pair:
    """One model in one mode, behind both caches. Each has a pool of its own."""

    def __init__(self, name: str, is_training: bool) -> None:
        torch.backends.cudnn.deterministic = True
        with torch.device("cuda"):
            model, forward = MODELS[name]()
        weights = list(model.train(is_training).parameters())

        @torch.set_grad_enabled(is_training)
        def step() -> torch.Tensor:
            with torch.autocast("cuda", torch.bfloat16):
                result = forward()
            if not is_training:
                return result
            found = torch.autograd.grad(result.float().square().mean(), weights, allow_unused=True)
            return torch.stack(torch._foreach_norm([each for each in found if each is not None]))

        self.eager = step
        self.plain, self.wide = (gk.graphed(step, overlap=each, max_bytes=1 << 34) for each in (False, True))
        for call in (self.plain, self.wide):
            while not call.stats.checked_replays and call.stats.eager < 5:
                call()

    def compare(self) -> tuple[dict[str, Measured], list[int], str]:
        """The times, the temporaries, and the verdict."""

        def seeded(call: Callable[[], torch.Tensor]) -> torch.Tensor:
            torch.manual_seed(0)
            return call()

        assert self.plain.stats.checked_replays, self.plain.explain()
        wanted = [seeded(self.plain) for _ in range(4)]
        is_repeatable = all(torch.equal(each, wanted[0]) for each in wanted)
        tolerance = {"rtol": 0, "atol": 0} if is_repeatable else {"rtol": 0.02, "atol": 1e-4}
        for _ in range(MOST_TRIALS):
            for _ in range(CALLS_OF_A_TRIAL):
                torch.testing.assert_close(seeded(self.wide), wanted[0], **tolerance)
            if verdicts := VERDICT.findall(self.wide.explain()):
                break
        times = interleaved({"plain": end_to_end(self.plain, 4), "wide": end_to_end(self.wide, 4)}, 15, 1)
        verdict = verdicts[-1] + ("" if is_repeatable else "; adds in any order")
        return times, [self.plain.stats.bytes, self.wide.stats.bytes], verdict


def main() -> None:
    processes = itertools.cycle([new_process() for _ in range(PROCESSES)])
    pairs = {
        f"{name}, {'training' if is_training else 'inference'}": Remote(process, Pair, name, is_training)
        for name, process in zip(sys.argv[1:] or MODELS, processes, strict=False)
        for is_training in (False, True)
    }
    wait([each.made for each in pairs.values()])
    ratios, failed = [], []
    for name, pair in pairs.items():
        try:
            times, (plain_bytes, wide_bytes), verdict = pair.ask("compare")
        except Exception as error:
            failed.append(f"{name}: {error!r}")
            continue
        ratios.append(wide_bytes / plain_bytes)
        print(f"{name}: {ratios[-1]:.2f} of {plain_bytes >> 20} MiB; {verdict}", file=sys.stderr)
        report(TABLE, name, times["wide"], "us", ("plain", times["plain"]), "<= 1.02")
    report(TABLE, "the most temporaries of any", Measured(max(ratios)), "times plain's", target="<= 2")
    end_processes()
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
