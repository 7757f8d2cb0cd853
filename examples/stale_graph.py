"""Scores three batches with a CUDA graph, and gets the same wrong score for each.

devguard run --simulate auto examples/stale_graph.py
"""

import torch

torch.manual_seed(0)
model = torch.nn.Linear(8, 1).cuda().requires_grad_(False)
batch = torch.zeros(4, 8, device="cuda")
model(batch)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    score = model(batch).mean()

scores = []
for data in torch.randn(3, 4, 8):
    batch = data.cuda()
    graph.replay()
    scores.append(score)
print(torch.stack(scores).tolist())
