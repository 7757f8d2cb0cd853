"""Each wasteful loop gets its rule and a hint that cures it. Deliberate patterns get nothing."""

import pytest

import devguard

START = """
device = "cuda"
data = torch.randn(40, 8).cuda()
"""
# The rule, the hint, and a program whose `result` the hint must not change.
CURED = {
    "running total": ("sync-in-loop", "total += (x * 2).sum().detach() * 3", """
total = 0
for x in data:
    total += (x * 2).sum().item() * 3  # slow
result = float(total)
"""),
    "collected": ("sync-in-loop", "losses.append(x.sum().detach().clone())", """
losses = []
for x in data:
    losses.append(float(x.sum()))  # slow
result = list(map(float, [losses[0], losses[-1]]))
"""),
    "mask": ("sync-in-loop", "total += torch.where(x > 0, x, 0).sum()", """
total = 0
for x in data:
    total += x[x > 0].sum()  # slow
result = total.item()
"""),
    "elements": ("sync-in-loop", "ids = ids.cpu()", """
ids, words, result = data[:, 0].gt(0).long(), ["no", "yes"], []
for i in range(len(ids)):
    result.append(words[ids[i]] == "no")  # slow
"""),
    "loop variable": ("sync-in-loop", "for value in values.cpu():", """
values, result = data[:, 0], []
for value in values:
    result.append(value.item())  # slow
"""),
    "synchronize": ("sync-in-loop", "pass  # was: torch.cuda.synchronize()", """
for x in data:
    x.mul_(2)
    torch.cuda.synchronize()  # slow
result = data.sum().item()
"""),
    "attribute": ("repeated-upload", 'self.register_buffer("table", torch.randn(300, 8), persistent=False)', """
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.randn(300, 8)
    def forward(self, x):
        return x + self.table.to(x.device)  # slow
layer = Layer().cuda()
result = sum(layer(x).sum() for x in data).item()
"""),
    "variable": ("repeated-upload", "weights = weights.to(device)", """
weights, total = torch.randn(8), 0
for x in data:
    total += x @ weights.to(device)  # slow
result = total.item()
"""),
    "factory": ("built-on-host", "total += x + torch.arange(8, device=x.device)", """
total = 0
for x in data:
    total += x + torch.arange(8).to(x.device)  # slow
result = total.sum().item()
"""),
    "derived": ("built-on-host", "mask = torch.ones(8, 8, device=device).tril()", """
total = 0
for x in data:
    mask = torch.ones(8, 8).tril()
    total += x @ mask.to(device)  # slow
result = total.sum().item()
"""),
    "cast": ("widened-upload", "x = frame.to(device).float() / 255", """
total = 0
for frame in torch.randint(256, (40, 64, 64), dtype=torch.uint8):
    x = frame.float() / 255
    total += x.to(device).mean()  # slow
result = total.item()
"""),
    "cast in the move": ("widened-upload", "total += frame.to(device).to(device, torch.float32).mean()", """
total = 0
for frame in torch.randint(256, (40, 64, 64), dtype=torch.uint8):
    total += frame.to(device, torch.float32).mean()  # slow
result = total.item()
"""),
    "round trip": ("round-trip", "total += (x * 2).argmax().to(device)", """
total = 0
for x in data:
    total += (x * 2).cpu().argmax().to(device)  # slow
result = total.item()
"""),
    "pageable": ("pageable-copy", "total += batch.pin_memory().to(device, non_blocking=True).mean()", """
total = 0
for batch in torch.randn(40, 250_000):
    total += batch.to(device).mean()  # slow
result = total.item()
"""),
    "loader": ("pageable-copy", "loader = torch.utils.data.DataLoader(torch.randn(40, 250_000), pin_memory=True)", """
loader = torch.utils.data.DataLoader(torch.randn(40, 250_000))
total = 0
for batch in loader:
    total += batch.to(device).mean()  # slow
result = total.item()
"""),
}  # fmt: skip
# These have no mechanical cure.
NAMED = {
    "through numpy": ("round-trip", """
for x in data:
    host = (x * 2).cpu().numpy()
    y = torch.from_numpy(np.sort(host)).to(device)  # slow
"""),
    "through a number": ("round-trip", "for x in data: torch.tensor([x.sum().item()], device=device)  # slow"),
    "literal": ("repeated-upload", "for x in data: x[:2] - torch.tensor([1., 2.], device=device)  # slow"),
    "index list": ("repeated-upload", "for x in data: x[[0, 2]]  # slow"),
    "condition": ("sync-in-loop", "for x in data:\n    if x.isnan().any(): break  # slow"),
    "nonzero": ("sync-in-loop", "for x in data: x.gt(0).nonzero()  # slow"),
    "row mask": ("sync-in-loop", "for x in data: data[data[:, 0] > x[0]].sum()  # slow"),
    "formatting": ("sync-in-loop", "for x in data: f'{x.sum():.3f}'  # slow"),
    "download": ("pageable-copy", "for x in data: x.repeat(32_000).cpu()  # slow"),
}  # fmt: skip
QUIET = {
    "31 repeats": "for x in data[:31]: x.sum().item()",
    "fresh batch": "for _ in range(50): torch.randn(8, 4).to(device).sum()",
    "padded batch": """
for i in range(50):
    batch = torch.zeros(4, 2000)
    batch[1, 7] = i
    batch.to(device).sum()
""",
    "changed through numpy": """
batch = torch.zeros(4, 2000)
for i in range(50):
    batch.numpy()[1, 7] = i
    batch.to(device).sum()
""",
    "occasional logging": """
model = nn.Linear(8, 1).cuda()
for step in range(1000):
    loss = model(data).mean()
    if step % 20 == 0:
        best = loss.abs()
        loss.item(), best.item()
""",
    "staging buffer": """
staging = torch.zeros(8).pin_memory()
for i in range(50):
    staging.fill_(i)
    staging.to(device, non_blocking=True).sum()
    torch.cuda.synchronize()
""",
    "prefetch": """
side, done = torch.cuda.Stream(), torch.cuda.Event()
for batch in torch.randn(40, 250_000).pin_memory():
    with torch.cuda.stream(side):
        x = batch.to(device, non_blocking=True)
        done.record()
    done.synchronize()
    x.sum()
""",
    "moving and saving a model": """
model = nn.Sequential(*[nn.LayerNorm(8) for _ in range(40)]).cuda()
torch.save(model.state_dict(), __import__("io").BytesIO())
[p.detach().cpu() for p in model.parameters()]
model.cpu()
""",
    "inference": "for x in torch.randn(20, 8): x.to(device).sin().cpu()",
    "allowed": """
with devguard.allow("sync-in-loop", "built-on-host", "repeated-upload"):
    for x in data: (x + torch.ones(8).cuda()).sum().item()
""",
}


@pytest.mark.parametrize("name", CURED)
def test_the_hint_cures_it_and_keeps_the_result(program, name):
    rule, hint, source = CURED[name]
    slow = program(START + source)
    with devguard.strict():
        before = slow.run()["result"]
    finding = slow.finding
    assert (finding.rule, finding.severity, finding.count) == (rule, "advice", 40)
    assert finding.site.line == slow.line("# slow")
    assert finding.hint.startswith(hint)
    assert slow.warnings == []
    fixed = slow.with_hint(finding)
    assert fixed.run()["result"] == pytest.approx(before, rel=1e-4)
    assert fixed.findings == []


@pytest.mark.parametrize("name", NAMED)
def test_it_is_named_without_an_edit(program, name):
    rule, source = NAMED[name]
    slow = program(START + source)
    slow.run()
    assert (slow.finding.rule, slow.finding.site.line) == (rule, slow.line("# slow"))
    assert slow.finding.edit is None
    compile(slow.finding.hint, "hint", "exec")


@pytest.mark.parametrize("name", QUIET)
def test_deliberate_patterns_stay_quiet(program, name):
    correct = program(START + QUIET[name])
    correct.run()
    assert correct.findings == []


def test_the_option_suppresses_it(program):
    slow = program(START + "for x in data[:32]: x.sum().item()")
    slow.run()
    assert slow.finding.count == 32
    devguard.configure(suppress="sync-in-loop:train.py")
    assert slow.findings == []


@pytest.mark.simulated
def test_untimed_advice_is_in_the_report_but_not_in_the_summary(program, tmp_path):
    run = program(START + "for x in data: x.sum().item()").launch(DEVGUARD_REPORT="report.json")
    assert (run.returncode, run.stderr) == (0, "")
    assert '"sync-in-loop"' in (tmp_path / "report.json").read_text()


@pytest.mark.gpu
def test_it_is_ranked_by_cost_and_printed_when_it_matters(program):
    slow = program(START + """
for x in data:
    x.sum().item()  # cheap
for x in data:
    torch.cuda._sleep(20_000_000)
    x.sum().item()  # dear
""")  # fmt: skip
    slow.run()
    assert [f.site.line for f in slow.findings] == [slow.line("# dear"), slow.line("# cheap")]
    assert f"sync-in-loop at train.py:{slow.line('# dear')}" in slow.launch().stderr
