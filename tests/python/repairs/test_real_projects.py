"""Other people's training code runs unchanged on the GPU, real or simulated, with no finding."""

import pytest

import devguard

PROGRAMS = {
    "torchvision": """
model = __import__("torchvision").models.resnet18(num_classes=2).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
x, y, losses = torch.randn(4, 3, 32, 32).cuda(), torch.tensor([0, 1, 0, 1]).cuda(), []
for _ in range(3):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    losses.append(loss.item())
""",
    "accelerate": """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=9, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
model = BertForSequenceClassification(config)
data = [{"input_ids": torch.full((4,), i % 2 + 1), "labels": i % 2} for i in range(16)]
arguments = TrainingArguments(folder, num_train_epochs=8, learning_rate=0.02, logging_steps=1, report_to=[], disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
trainer.train(), trainer.evaluate()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
""",
    "lightning": """
import lightning
losses = []
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)
    def training_step(self, batch):
        assert batch.is_cuda
        losses.append(self.layer(batch).square().mean())
        self.log("loss", losses[-1], batch_size=8)
        return losses[-1]
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
model = Model()
trainer = lightning.Trainer(accelerator="gpu", devices=1, max_epochs=3, precision="16-mixed", default_root_dir=folder)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=8))
model.cuda()
""",
    "torch_geometric": """
from torch_geometric.datasets import KarateClub
from torch_geometric.nn import GAT
data, model, losses = KarateClub()[0].to("cuda"), GAT(34, 8, 2, 4).cuda(), []
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(5):
    loss = F.cross_entropy(model(data.x, data.edge_index), data.y)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
    losses.append(loss.item())
""",
}


@pytest.mark.parametrize("library", PROGRAMS)
def test_it_trains(program, tmp_path, library):
    pytest.importorskip(library)
    with devguard.record() as report, devguard.strict():
        names = program(PROGRAMS[library]).run(folder=str(tmp_path))
    assert names["losses"][-1] < names["losses"][0]
    assert next(names["model"].parameters()).is_cuda
    assert [f for f in report.findings if f.severity != "advice"] == []
