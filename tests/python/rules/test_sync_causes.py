"""Each row of _devguard/cures/sync_causes.py names its cause, and its cure makes the syncs go."""

import pytest
import torch

import devguard
from support import REAL_GPU

pytestmark = pytest.mark.alone

START = """
data, total = torch.randn(40, 6, 8).cuda(), torch.zeros((), device="cuda")
"""
END = "\nresult = total.item()"
LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 1)
    def training_step(self, x):
        loss = self.layer(x).square().mean()
        {log}
        return loss
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(40, 8)))
"""
TRAINER = """
import transformers
config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
model, rows = transformers.GPT2LMHeadModel(config), torch.randint(16, (40, 8))
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no", report_to=[]
)
dataset = [dict(input_ids=row, labels=row) for row in rows]
transformers.Trainer(model, arguments, train_dataset=dataset).train()  # library
total += model.lm_head.weight.detach().abs().sum()
"""
# Words of the message, and a program.
CURED = {
    "distribution": ("validate_args", """
for x in data:
    choices = torch.distributions.Categorical(logits=x)
    total += choices.log_prob(x.argmax(1)).sum()
"""),
    "normal": ("rsample", """
for x in data:
    noise = torch.distributions.Normal(x, x.exp(), validate_args=False)
    total += noise.sample().sum()
"""),
    "encoder": ("is_causal", """
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).cuda()
mask = nn.Transformer.generate_square_subsequent_mask(6).cuda()
for x in data:
    total += encoder(x[None], mask)[0, -1, 0].detach()
"""),
    "decoder": ("tgt_is_causal", """
decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 8, batch_first=True), 1).cuda()
mask = nn.Transformer.generate_square_subsequent_mask(6).cuda()
for x in data:
    total += decoder(x[None], x[None], tgt_mask=mask)[0, -1, 0].detach()
"""),
    "step counters": ("step counters", """
model = nn.Linear(8, 1).cuda()
optimizer = torch.optim.Adam(model.parameters())
model(data).sum().backward()
optimizer.step()
for state in optimizer.state.values():
    state["step"] = state["step"].cuda()
for x in data:
    model(x).sum().backward()
    optimizer.step()
total += model.weight.detach().sum() + state["step"]
"""),
    "gradient scaler": ("fused=True", """
model, scaler = nn.Linear(8, 1).cuda(), torch.amp.GradScaler()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for x in data:
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
total += model.weight.detach().abs().sum()
"""),
    "linear algebra": ("_ex", """
eye = torch.eye(6, device="cuda")
for x in data:
    square = x @ x.T + eye
    total += torch.linalg.cholesky(square).sum()
    total += torch.linalg.inv(square).sum()
    total += torch.linalg.solve(square, x).sum()
"""),
    "transformers": ("logging_nan_inf_filter", TRAINER),
    "torchmetrics": ("validate_args", """
import torchmetrics
accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=8).cuda()
for x in data:
    accuracy.update(x.argmax(1), x.abs().argmax(1))
total += accuracy.compute()
"""),
}  # fmt: skip
# Words of the message, the slow line of a loop, and the cure that the message describes.
DESCRIBED = {
    "repeats": ("output_size", "x.repeat_interleave(twos, 0)", "x.repeat_interleave(twos, 0, output_size=12)"),
    "classes": ("num_classes", "F.one_hot(x.argmax(1))", "F.one_hot(x.argmax(1), 8)"),
    "nonzero": ("nonzero_static", "x.gt(0).nonzero()", "torch.nonzero_static(x.gt(0), size=48)"),
    "selection": ("torch.where", "x.masked_select(x > 0)", "torch.where(x > 0, x, 0)"),
    "counts": ("index_add_", "x.argmax(1).bincount()", "twos.new_zeros(8).index_add_(0, x.argmax(1), twos // 2)"),
    "draws": ("randn_like", "torch.normal(x, x.exp())", "x + x.exp() * torch.randn_like(x)"),
    "distinct values": ("distinct", "x.argmax(1).unique()", None),
    "variance": ("gaussian_nll_loss", "F.gaussian_nll_loss(x, x, x.exp())", None),
    "batch norm": ("momentum=None", "averaging(x)", "decaying(x)"),
    "packing": ("enforce_sorted", "pack(x * 2, [6, 5, 4, 3, 2, 2, 1, 1], enforce_sorted=False)", "pack(x * 2, [6, 5, 4, 3, 2, 2, 1, 1])"),
    "cache": ("empty_cache", "x.repeat(100_000, 1).sum(); torch.cuda.empty_cache()", "x.repeat(100_000, 1).sum()"),
    "scale": ("get_scale", "scaler.scale(x); scaler.get_scale()", "scaler.scale(x)"),
    "mask of unknown shape": ("is_causal", "encoder(x * 2, x[:, :6] > 9)", "encoder(x * 2, x[:, :6] > 9, is_causal=False)"),
}  # fmt: skip
LOOP = """
twos, pack, scaler = torch.full([6], 2).cuda(), nn.utils.rnn.pack_padded_sequence, torch.amp.GradScaler()
averaging, decaying = nn.BatchNorm1d(8, momentum=None).cuda(), nn.BatchNorm1d(8).cuda()
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).cuda()
for x in data:
    {line}
"""
# The simulator runs these operators whole on the CPU, and so does not show the syncs inside them.
ONLY_ON_A_GPU = {
    "normal",
    "linear algebra",
    "counts",
    "draws",
    "cache",
    "distinct values",
}


def skip_what_cannot_run(name):
    if name in ONLY_ON_A_GPU and not REAL_GPU:
        pytest.skip("needs a GPU")
    if name in ("transformers", "torchmetrics"):
        pytest.importorskip("accelerate" if name == "transformers" else name)


def syncs_of(program):
    rows = [t for t in devguard.report().transfers if t.site.file == str(program.path)]
    return sum(row.count for row in rows if row.kind == "sync")


@pytest.fixture(autouse=True)
def _keep_the_default_of_distributions():
    # In older releases, an earlier test's torch.compile has switched it off.
    torch.distributions.Distribution.set_default_validate_args(True)
    yield
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.mark.parametrize("name", CURED)
def test_the_fix_removes_the_syncs_and_keeps_the_result(program, name):
    skip_what_cannot_run(name)
    words, source = CURED[name]
    slow = program(START + source + END)
    before, findings = slow.run()["result"], slow.findings
    assert findings
    assert all(f.rule == "sync-in-loop" and words in f.message and f.edits for f in findings)
    fixed = slow.with_edits(findings)
    assert not any(edit.safe for finding in findings for edit in finding.edits)
    rounds = name in ("gradient scaler", "linear algebra")
    assert fixed.run()["result"] == pytest.approx(before, rel=1e-4 if rounds else 1e-6)
    assert fixed.findings == []
    assert syncs_of(fixed) <= syncs_of(slow) - 35


@pytest.mark.parametrize("name", DESCRIBED)
def test_a_cure_that_is_only_described_removes_the_syncs(program, name):
    skip_what_cannot_run(name)
    words, line, cure = DESCRIBED[name]
    slow = program(START + LOOP.format(line=line))
    slow.run()
    assert words in slow.finding.message
    assert slow.finding.hint == ""
    if cure:
        fixed = program(START + LOOP.format(line=cure), "fixed.py")
        fixed.run()
        assert fixed.findings == []
        assert syncs_of(fixed) <= syncs_of(slow) - 35


@pytest.mark.parametrize(
    ("words", "log", "cure"),
    [
        (
            "prog_bar=True",
            "loss, prog_bar=True",
            "loss, prog_bar=True, on_step=False, on_epoch=True",
        ),
        ("Python number", "0.5", "loss"),
    ],
)
def test_lightnings_logging(program, words, log, cure):
    pytest.importorskip("lightning")
    slow = program(LIGHTNING.format(log=f'self.log("loss", {log})'))
    fixed = program(LIGHTNING.format(log=f'self.log("loss", {cure})'), "fixed.py")
    slow.run(), fixed.run()
    assert words in slow.finding.message
    assert fixed.findings == []
    assert syncs_of(fixed) <= syncs_of(slow) - 35


def test_checks_that_the_user_has_asked_for_stay(program):
    slow = program(
        START + "for x in data: torch.distributions.Bernoulli(logits=x * 2, validate_args=True)"
    )
    slow.run()
    assert slow.finding.hint == ""
    assert slow.finding.inside.file.endswith("distributions/distribution.py")


def test_a_librarys_transfers_are_broken_down_by_its_own_lines(program):
    skip_what_cannot_run("transformers")
    slow = program(START + TRAINER)
    slow.run()
    report = devguard.report()
    (syncs,) = [
        t
        for t in report.transfers
        if (t.site.line, t.kind) == (slow.line("# library"), "sync")
        and t.site.file == str(slow.path)
    ]
    assert syncs.in_loop
    assert sum(line.count for line in syncs.inside) == syncs.count
    assert any(
        x.site.file.endswith("transformers/trainer.py") and x.count == 80 for x in syncs.inside
    )
    assert "  in transformers/trainer.py:" in repr(report)
