"""A graph network with two device bugs: DGL's CPU build meets the GPU, and so does numpy."""

import dgl
import torch
from dgl.nn import GraphConv
from sklearn.metrics import f1_score

device = torch.device("cuda")
torch.manual_seed(0)

# Two communities. Every edge stays inside one.
labels = torch.arange(200) % 2
source = torch.randint(200, (1500,))
target = torch.randint(100, (1500,)) * 2 + labels[source]
features = (torch.randn(200, 8) + labels[:, None] - 0.5).to(device)
graph = dgl.add_self_loop(dgl.graph((source, target), num_nodes=200)).to(device)

model = GraphConv(8, 2).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(30):
    logits = model(graph, features)
    loss = torch.nn.functional.cross_entropy(logits, labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

predicted = logits.detach().to(device).numpy().argmax(1)
print(f"F1 {f1_score(labels, predicted):.3f}")
