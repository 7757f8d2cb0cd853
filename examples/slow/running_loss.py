"""Adds up the loss on the host, so the GPU stands still while the next batch is prepared."""

import time

import numpy as np
import torch
from torch import nn

model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(4)]).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
features = torch.randn(65_536, 2048, device="cuda")
sampler = np.random.default_rng(0)

total = 0.0
torch.cuda.synchronize()
start = time.perf_counter()
for _ in range(100):
    hardest = np.argsort(sampler.random(len(features)))[:2048]
    rows = torch.from_numpy(hardest).pin_memory().cuda(non_blocking=True)
    loss = model(features[rows]).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss.item()
torch.cuda.synchronize()
seconds = time.perf_counter() - start
mean_loss = total / 100
