"""Turns video frames into floats before it uploads them."""

import time

import torch
from torch import nn

device = "cuda"
model = nn.Conv2d(3, 16, 3, stride=2).to(device).requires_grad_(False)
video = torch.randint(256, (40, 3, 720, 1280), dtype=torch.uint8)

features = []
torch.cuda.synchronize()
start = time.perf_counter()
for frame in video:
    features.append(model(frame.float().to(device) / 255).mean((1, 2)))
torch.cuda.synchronize()
seconds = time.perf_counter() - start
