"""Correct programs on real libraries give the same bits with the guard as without it."""

import signal

import pytest

from support import REAL_GPU, read_report

START = """
import hashlib, warnings
warnings.simplefilter("ignore")
torch.use_deterministic_algorithms(True, warn_only=True)
def show(*tensors):
    data = b"".join(t.detach().cpu().numpy().tobytes() for t in tensors)
    print("result", hashlib.sha256(data).hexdigest())
def train(model, loss_of, steps=2):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()
    show(*model.state_dict().values())
torch.manual_seed(0)
"""

PROGRAMS = {
    "torchvision": """
model = __import__("torchvision").models.resnet50().cuda()
train(model, lambda: model(torch.randn(2, 3, 64, 64).cuda()).square().mean(), steps=1)
""",
    "transformers": """
from transformers import GPT2Config, GPT2LMHeadModel
config = GPT2Config(n_layer=2, n_embd=64, n_head=2, attn_implementation="eager")
model, ids = GPT2LMHeadModel(config).cuda(), torch.randint(999, (2, 8)).cuda()
train(model, lambda: model(ids, labels=ids).loss)
show(model.eval().generate(ids, max_new_tokens=4, do_sample=True, pad_token_id=0))
""",
    "lightning": """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)
    def training_step(self, batch): return self.layer(batch).square().mean()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
model = Model()
trainer = lightning.Trainer(accelerator="gpu", devices=1, max_epochs=2, barebones=True)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(8, 3), batch_size=4))
show(*model.parameters())
""",
    "checkpointing": """
from torch.utils.checkpoint import checkpoint
model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 1)).cuda()
x = torch.randn(4, 3, device="cuda", requires_grad=True)
for reentrant in (True, False):
    train(model, lambda: checkpoint(model, x, use_reentrant=reentrant).sum())
""",
    "loaders": """
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        loader = torch.utils.data.DataLoader(
            torch.randn(8, 3), 2, True, num_workers=1, pin_memory=True,
            multiprocessing_context=method)
        show(*[batch.cuda(non_blocking=True).exp() for batch in loader])
""",
    "inductor": """
model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda()
compiled = torch.compile(model)
train(model, lambda: compiled(torch.randn(4, 8).cuda()).sum(), steps=3)
counters = torch._dynamo.utils.counters
print("result", [dict(counters[name]) for name in ("stats", "frames", "graph_break")])
""",
    "cuda graphs": """
model = nn.Linear(8, 8).cuda()
graphed = torch.cuda.make_graphed_callables(model, (torch.randn(4, 8).cuda(),))
train(model, lambda: graphed(torch.randn(4, 8).cuda()).sum(), steps=3)
""",
}
LIBRARIES = {"torchvision", "transformers", "lightning"}
NEED_HARDWARE = {"inductor", "cuda graphs"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.gpu] * (n in NEED_HARDWARE)) for n in PROGRAMS]
)
def test_same_bits_and_no_finding(program, tmp_path, name):
    if name in LIBRARIES:
        pytest.importorskip(name)
    correct = program(START + PROGRAMS[name])
    fixed = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    # The simulator needs the preload, so there the reference is mode "off", which hooks nothing.
    stock = correct.launch(preload=not REAL_GPU, DEVGUARD_MODE="off", **fixed)
    guarded = correct.launch(DEVGUARD_REPORT="report.json", **fixed)
    assert stock.returncode == guarded.returncode == 0, stock.stderr + guarded.stderr
    assert "result" in stock.stdout
    assert guarded.stdout == stock.stdout
    reports = list(map(read_report, tmp_path.glob("report*.json")))
    assert reports
    assert [f for report in reports for f in report["findings"] if f["severity"] != "advice"] == []
    assert "switched off" not in guarded.stderr


def test_an_interrupted_program_ends_with_sigint_also_after_advice(program):
    source = "for x in torch.ones(40).cuda(): print((x + 1).item())\nraise KeyboardInterrupt"
    run = program(source).launch(DEVGUARD_SUMMARY="always")
    # On a real GPU this advice saves too little to be spelled out.
    assert ("1 finding (advice)" if REAL_GPU else "sync-in-loop") in run.stderr
    assert run.returncode == -signal.SIGINT
