"""Builds an attention mask on the CPU for every batch."""

import time

import torch

device = "cuda"
x = torch.randn(8, 1024, 256, device=device)

torch.cuda.synchronize()
start = time.perf_counter()
for _ in range(100):
    mask = torch.full((1024, 1024), float("-inf")).triu(1).to(device)
    x = (x @ x.mT / 16 + mask).softmax(-1) @ x
torch.cuda.synchronize()
seconds = time.perf_counter() - start
