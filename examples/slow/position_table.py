"""Uploads the same positional table on every forward pass."""

import time

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = torch.randn(4096, 1024)
        self.layer = nn.Linear(1024, 1024)

    def forward(self, x):
        return self.layer(x + self.positions.to(x.device)).tanh()


encoder = Encoder().cuda().requires_grad_(False)
x = torch.randn(4, 4096, 1024, device="cuda")

torch.cuda.synchronize()
start = time.perf_counter()
for _ in range(100):
    x = encoder(x)
torch.cuda.synchronize()
seconds = time.perf_counter() - start
