"""Trains a small classifier. Without devguard, it stops at the first of its three device bugs."""

import torch
from torch import nn

device = torch.device("cuda")


class FourierNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(2, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        phases = x @ self.projection
        return self.head(phases.sin())


torch.manual_seed(0)
points = torch.randn(512, 2)
labels = (points.sum(1) > 0).long()
model = FourierNet().to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

for _ in range(100):
    logits = model(points.to(device))
    labels.to(device)
    loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

scores = logits.detach().to(device).numpy()
print(f"accuracy {(scores.argmax(1) == labels.cpu().numpy()).mean():.3f}")
