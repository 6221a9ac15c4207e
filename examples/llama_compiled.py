"""torch.compile fuses the kernels, and graphed replays them behind a cheaper check than its own."""

import llama_decode
import torch

import cuda_graphkit as gk

if __name__ == "__main__":
    step, (token,) = llama_decode.setup()
    step(token)  # the prompt, which also makes the cache's tensors
    step = gk.graphed(torch.compile(step))
    print([step(token).argmax().item() for _ in range(10)], step.stats)
