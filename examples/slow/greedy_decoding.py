"""Picks each next token on the CPU."""

import time

import torch
from torch import nn

device = "cuda"
model = nn.Sequential(nn.Embedding(50_000, 256), nn.Linear(256, 50_000))
model.to(device).requires_grad_(False)
tokens = torch.arange(32, device=device)

torch.cuda.synchronize()
start = time.perf_counter()
for _ in range(100):
    tokens = model(tokens).cpu().argmax(-1).to(device)
torch.cuda.synchronize()
seconds = time.perf_counter() - start
