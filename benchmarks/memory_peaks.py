"""The simulator's peak memory beside a real GPU's, and the time to explain 100,000 live tensors."""

import os
import subprocess
import sys
import time

import torch
from torch import nn

import devguard


def resnet18():
    from torchvision.models import resnet18

    model, images = resnet18().cuda(), torch.randn(32, 3, 224, 224).cuda()
    return model, lambda: model(images).logsumexp(1).mean()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model, ids = GPT2LMHeadModel(GPT2Config()).cuda(), torch.randint(50257, (2, 512)).cuda()
    return model, lambda: model(ids, labels=ids).loss


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 6).cuda(), torch.randn(8, 512, 512).cuda()
    return model, lambda: model(x).square().mean()


MODELS = {model.__name__: model for model in (resnet18, gpt2, encoder)}


def peak_of(name):
    """Of two steps, because the optimizer makes its state in the first."""
    model, loss = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return torch.cuda.max_memory_allocated()


def start(name, simulated_gpus):
    environment = os.environ | {"DEVGUARD_SIMULATE": simulated_gpus, "OMP_NUM_THREADS": "4"}
    command = [sys.executable, __file__, name]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def time_to_explain():
    kept = [{"row": torch.zeros(128, device="cuda")} for _ in range(100_000)]
    began = time.perf_counter()
    try:
        torch.empty(1 << 42, device="cuda")
    except torch.OutOfMemoryError as error:
        assert f"kept in time_to_explain(): {len(kept)} tensors" in error.__notes__[0]
    return time.perf_counter() - began


def main():
    devguard.configure(summary="never")
    if sys.argv[1:]:
        print(peak_of(sys.argv[1]))
        return
    for name, runs in {name: [start(name, gpus) for gpus in "01"] for name in MODELS}.items():
        real, simulated = (int(run.communicate()[0]) for run in runs)
        print(f"{name}: {real / 1e6:.0f} MB, simulated {simulated / real - 1:+.1%}")
    print(f"out-of-memory with 100,000 live tensors: {time_to_explain():.2f} s")


if __name__ == "__main__":
    main()
