"""Who holds GPU memory: on request, and while it keeps rising."""

import gc
import json

import pytest
import torch

import devguard
from renaming import renamed
from support import REAL_GPU, Program, read_report

MB = 1_000_000
MODEL = """
model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 64)).cuda()
optimizer = torch.optim.Adam(model.parameters())
def batch():
    return torch.randn(512, 64, device="cuda")
def train():
    model(batch()).sum().backward()
    optimizer.step()
"""


def held(rows):
    sums = {}
    for row in rows:
        sums[row.holder, row.kind] = sums.get((row.holder, row.kind), 0) + row.bytes
    return sums


def test_it_tells_the_kinds_apart_and_names_their_holders(program):
    script = program(f"""{MODEL}
class Log:
    def __init__(self):
        self.history = dict(scores=[torch.zeros(1000, device="cuda") for _ in range(3)])  # scores
train()
log = Log()
views = log.history["scores"][0][:10], log.history["scores"][0][10:]
loss = model(batch()).sum()
def look():
    scratch = torch.zeros(500, device="cuda")
    return devguard.memory()
memory = look()
""")
    memory = script.run()["memory"]
    found, weights = held(memory.rows), (2 * 64 * 1024 + 1024 + 64) * 4
    assert found["model", "parameters"] == found["model", "gradients"] == weights
    assert found["optimizer", "optimizer state"] == 2 * weights
    assert found["loss", "saved activations"] == 512 * (64 + 1024) * 4
    assert found["log.history['scores']", "tensors"] + found["views", "tensors"] == 12_000
    assert found["scratch in look()", "tensors"] == 2000
    (scores,) = [row for row in memory.rows if row.holder.startswith("log")]
    assert scores.site.line == script.line("# scores")
    assert "log.history['scores']" in str(memory)
    assert "log.history[&#39;scores&#39;]" in memory._repr_html_()


def test_looking_runs_none_of_the_programs_code_and_keeps_nothing(program):
    names = program("""
        from torch.utils.checkpoint import checkpoint
        calls = []
        class Hostile(dict):
            def __getattribute__(self, name): calls.append(name); raise KeyError(name)
            def __len__(self): calls.append("len")
            def __iter__(self): calls.append("iter")
        hostile = Hostile(x=torch.ones(100_000, device="cuda"))
        chain = None
        for _ in range(50_000):
            chain = (chain or torch.ones(1).cuda(),)
        leaf = torch.ones(4, device="cuda", requires_grad=True)
        y = checkpoint(lambda x: calls.append("forward") or x.sin().sin(), leaf, use_reentrant=False)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        before = torch.cuda.memory_allocated()
        memory = devguard.memory()
        allocations -= torch.cuda.memory_stats()["allocation.all.allocated"]
        del hostile
        freed = before - torch.cuda.memory_allocated()
        """).run()
    assert (names["calls"], names["allocations"]) == (["forward"], 0)
    assert held(names["memory"].rows)["hostile['x']", "tensors"] == 400_000 <= names["freed"]


# A loop, the holder, the bytes per step, and the hint.
GROWING = {
    "sum with its graph": ("""
totals = dict(count=0, loss=0.0)
for _ in range(60):
    totals["count"] += 1
    totals["loss"] += model(batch()).sum() * 2  # keeps
""", "totals['loss']", "2.2 MB", 'totals["loss"] += (model(batch()).sum() * 2).detach()  # keeps'),
    "meter after long training": ("""
class Meter:
    def reset(self):
        self.sum = 0
    def update(self, value):
        self.sum = self.sum + value  # keeps
def evaluate():
    meter = Meter()
    meter.reset()
    for _ in range(60):
        meter.update(model(batch()).sum())
small = nn.Linear(1, 1).cuda()
for _ in range(3000):
    small(small.bias)
evaluate()
""", "meter.sum in evaluate()", "2.2 MB", "self.sum = self.sum + value.detach()  # keeps"),
    "list of graphs": ("""
losses = []
for step in range(60):
    losses.append(model(batch()).sum())  # keeps
    if step % 10 == 0:
        mean = sum(losses) / len(losses)
losses.clear()
""", "losses", "2.2 MB", "losses.append(model(batch()).sum().detach())  # keeps"),
    "hook while training": ("""
seen = []
def remember(module, inputs, output):
    seen.append(output.detach())  # keeps
model[1].register_forward_hook(remember)
for _ in range(60):
    train()
""", "seen", "2.1 MB", ""),
    "concatenated graphs": ("""
scores = torch.empty(0, device="cuda")
for _ in range(60):
    scores = torch.cat([scores, model(batch()).sum(1)])  # keeps
""", "scores", "2.2 MB", "scores = torch.cat([scores, model(batch()).sum(1).detach()])  # keeps"),
    "concatenated while training": ("""
seen = None
for _ in range(60):
    train()
    new = model[0](batch()).detach()
    seen = new if seen is None else torch.cat((seen, new), dim=1)  # keeps
""", "seen", "2.1 MB", ""),
    "concatenated features": ("""
@torch.no_grad()
def extract():
    features = torch.empty(0, 1024, device="cuda")
    for _ in range(60):
        features = torch.cat([features, model[:2](batch())], 0)  # keeps
    return features
extract()
""", "features in extract()", "4.1 kB per row", ""),
}  # fmt: skip


def growth_in(script):
    return [finding for finding in script.findings if finding.rule == "memory-growth"]


@pytest.mark.parametrize("name", GROWING)
def test_growth_is_told_at_the_line_that_keeps_it(program, capsys, name):
    loop, holder, rate, hint = GROWING[name]
    script = program(f"{MODEL}{loop}import sys; print('the end', file=sys.stderr)")
    script.run()
    (finding,) = growth_in(script)
    assert (finding.site.line, finding.severity, finding.hint) == (
        script.line("# keeps"),
        "advice",
        hint,
    )
    assert f"{holder} holds" in finding.message
    assert float(finding.message.split()[4]) == pytest.approx(float(rate.split()[0]), rel=0.15)
    assert ("kB per row" if "row" in rate else "MB per step") in finding.message
    assert "is full in about" in capsys.readouterr().err.partition("the end")[0]
    if hint:
        gc.collect()
        cured = script.with_edits([finding])
        cured.run()
        assert growth_in(cured) == []


QUIET = {
    "steady": "for _ in range(60):\n    train()",
    "deque": "import collections\nkept = collections.deque(maxlen=1000)\nfor _ in range(60):\n    kept.append(wide())",
    "trimmed": "kept = []\nfor _ in range(60):\n    kept.append(wide())\n    kept = kept[-1000:]",
    "popped": "kept = []\nfor _ in range(60):\n    kept.append(wide())\n    if len(kept) > 1000:\n        kept.pop(0)",
    "ring": "kept = [None] * 1000\nfor i in range(60):\n    kept[i % 1000] = wide()",
    "rollout": "for _ in range(2):\n    kept = []\n    for _ in range(60):\n        kept.append(wide())",
    "cache by key": "kept = {}\nfor i in range(60):\n    if i not in kept:\n        kept[i] = wide()",
    "decoder by cat": "keys = wide()[:0]\nfor _ in range(40):\n    keys = torch.cat([keys, wide()])\n"
    "    keys.softmax(0)",
    "cache object": "class Cache:\n    def update(self, new):\n        self.keys = torch.cat([self.keys, new])\n"
    "        return self.keys\ncache = Cache()\ncache.keys = wide()[:0]\nfor _ in range(40):\n    cache.update(wide())",
    "sliding window": "kept = wide()\nfor _ in range(40):\n    kept = torch.cat([kept, wide()])[-100_000:]",
    "trimmed tensor": "kept = wide()\nfor _ in range(40):\n    kept = torch.cat([kept, wide()])\n"
    "    kept = kept[-100_000:]",
    "concatenated terms": "terms = torch.empty(0, device='cuda')\nfor _ in range(60):\n"
    "    terms = torch.cat([terms, model(batch()).sum(1)])\nterms.sum().backward()",
    "decoder by list": "keys = []\nfor _ in range(40):\n    keys.append(wide())\n    torch.stack(keys)",
    "unrolled": "total = 0\nfor _ in range(60):\n    total += model(batch()).sum()\nloss = total / 60\nloss.backward()",
    "deep": "net = nn.Sequential(model, *[nn.Tanh() for _ in range(400)])\nnet(batch()).sum().backward()",
    "recurrent": "class Net(nn.Module):\n    def forward(self):\n        ys = []\n        for _ in range(60):\n"
    "            ys.append(model(batch()))\n        return torch.stack(ys)\nNet()().sum().backward()",
    "episode": "def update(terms):\n    sum(terms).backward()\nterms = []\nfor _ in range(60):\n"
    "    terms.append(model(batch()).sum())\nupdate(terms)",
    "collected terms": "class Terms:\n    def __init__(self):\n        self.terms = []\n    def add(self, term):\n"
    "        self.terms.append(term)\n    def total(self):\n        return sum(self.terms)\nkept = Terms()\n"
    "for _ in range(60):\n    kept.add(model(batch()).sum())\nkept.total().backward()",
    "ring by key": "kept, at = {}, 0\nfor _ in range(60):\n    kept[at] = wide()\n    at = (at + 1) % 1000",
    "first few": "kept = []\nfor i in range(60):\n    if i < 1000:\n        kept.append(wide())",
    "small": "losses = []\nfor _ in range(200):\n    losses.append(wide().sum())",
    "loading": "data = []\nfor _ in range(60):\n    data.append(torch.zeros(500_000).cuda())",
}


@pytest.mark.parametrize("name", QUIET)
def test_memory_that_is_meant_to_fill_is_quiet(program, name):
    script = program(f"{MODEL}def wide():\n    return model[:2](batch()).detach()\n{QUIET[name]}")
    script.run()
    assert growth_in(script) == []


@pytest.mark.parametrize("function", ["evaluate", "rollout"])
@pytest.mark.parametrize(("mode", "findings"), [("eval", 1), ("train", 0)])
def test_the_mode_tells_an_evaluation_and_not_the_name(program, function, mode, findings):
    script = program(f"""{MODEL}
def {function}(report):
    total = 0
    for _ in range(60):
        total += model(batch()).sum()
    report(total)
model.{mode}()
{function}(id)
""")
    script.run()
    assert [len(finding.edits) for finding in growth_in(script)] == [1] * findings


@pytest.mark.parametrize("name", GROWING)
def test_growth_is_found_under_other_names(program, name):
    loop, *_, hint = GROWING[name]
    named = program(MODEL + loop)
    script = Program(named.path, renamed(named.source), "")
    gc.collect()  # Samples are sparser the more tensors of earlier tests are alive.
    script.run()
    (finding,) = growth_in(script)
    assert (finding.site.line, bool(finding.edits)) == (script.line("# keeps"), bool(hint))


@pytest.mark.parametrize(("key", "stops"), [("step % 40", True), ("step", False)])
def test_growth_that_stops_is_withdrawn(program, key, stops):
    script = program(f"""
        weight, store = torch.ones(1, device="cuda", requires_grad=True), dict()
        for step, key in enumerate([{key} for step in range(150)]):
            store[key] = torch.ones(500_000, device="cuda") * 2
            (weight * 2).sum().backward()
        """)
    # Samples are sparser the more tensors are alive, so those of earlier tests could hide the rise.
    said = script.launch(DEVGUARD_REPORT="report.json").stderr
    findings = read_report(script.path.with_name("report.json"))["findings"]
    assert "is full in about" in said
    assert ("has stopped at 8" in said, findings == []) == (stops, stops)


def test_the_page_counts_memory_in_one_way_and_ends_before_the_program_frees_it(program):
    script = program("""
        import devguard
        def main():
            layer, kept = nn.Linear(2, 2).cuda(), []
            for _ in range(40):
                out = layer(torch.ones(8, 2).cuda())
                out.sum().backward()
                kept.append(out.argmax(1))  # kept
            print([t.cpu() for t in kept])  # afterwards
        main()
        open("page.html", "w").write(devguard.report().to_html())
        """)
    script.launch(DEVGUARD_REPORT="report.json")
    report = read_report(script.path.with_name("report.json"))
    sizes = [sample["allocated_bytes"] for sample in report["memory"]["samples"]]
    assert sizes[-1] == max(sizes)
    (kept,) = [x for x in report["memory"]["lines"] if x["site"]["line"] == script.line("# kept")]
    assert (kept["bytes"], kept["allocated_bytes"]) == (64 * kept["tensors"], 512 * kept["tensors"])
    page = script.path.with_name("page.html").read_text()
    loop, _, rest = page.partition("<summary>In the loop")[2].partition("Outside the training loop")
    place = f"train.py:{script.line('# afterwards')}"
    assert place not in loop and place in rest.partition("</details>")[0]
    assert ("dashed one" in page) == REAL_GPU  # The simulator reserves nothing more.


@pytest.mark.parametrize("steps", [60, 333])
def test_the_plot_reaches_the_last_step_of_a_function_that_has_returned(program, steps):
    script = program(f"""
        def main():
            layer, x = nn.Linear(64, 64).cuda(), torch.ones(32, 64, device="cuda")
            for _ in range({steps}):
                layer(x).sum().backward()
        main()
        """)
    script.launch(DEVGUARD_REPORT="report.json")
    memory = read_report(script.path.with_name("report.json"))["memory"]
    *earlier, last = memory["samples"]
    assert (last["step"], last["allocated_bytes"]) == (steps, earlier[-1]["allocated_bytes"])
    assert memory["lines_step"] in [sample["step"] for sample in earlier]


def test_a_budget_limits_the_peak_and_leaves_torchs_own_peak_alone(program):
    torch.empty(50 * MB, dtype=torch.uint8, device="cuda")
    older, peak = (
        torch.empty(20 * MB, dtype=torch.uint8, device="cuda"),
        torch.cuda.max_memory_allocated(),
    )
    with devguard.budget(memory="3 MB"):
        older[: MB // 2].clone()
    over = pytest.raises(
        devguard.DeviceError, match=r"a peak of [45]\.\d MB of GPU memory, over a budget of 3.0 MB"
    )
    with over, devguard.budget(memory="3 MB"):
        older[: 4 * MB].clone()
        with devguard.budget(memory=0):
            assert torch.cuda.max_memory_allocated() == peak
        torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    keeps = program("with devguard.budget(memory=10):\n    x = torch.zeros(1000, device='cuda')")
    with pytest.raises(devguard.DeviceError, match=r"train.py:3 in <module>: 4.0 kB still live"):
        keeps.run()


def test_the_report_has_memory_by_line_and_over_steps(program):
    script = program(f"""import devguard{MODEL}
table = torch.zeros(5_000_000, device="cuda")  # table
for _ in range(100):
    train()
open("page.html", "w").write(devguard.report().to_html())
""")
    script.launch(DEVGUARD_REPORT="report.json")
    memory = json.loads(script.path.with_name("report.json").read_text())["memory"]
    assert (memory["lines"][0]["site"]["line"], memory["lines"][0]["bytes"]) == (
        script.line("# table"),
        20 * MB,
    )
    steps = [sample["step"] for sample in memory["samples"]]
    assert steps == sorted(steps) and len(steps) > 10 and 75 <= steps[-1] <= 100
    assert (
        20 * MB
        < max(sample["allocated_bytes"] for sample in memory["samples"])
        <= memory["peak_bytes"]
    )
    assert '<polyline class="allocated_bytes"' in script.path.with_name("page.html").read_text()


@pytest.mark.simulated
def test_the_simulator_counts_memory_as_torch_does(program):
    run = program("""
        x = torch.zeros(1000, device="cuda")
        (x + 1, x[:10])
        print(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), *torch.cuda.mem_get_info())
        newer = getattr(torch.accelerator, "memory_allocated", torch.cuda.memory_allocated)
        print(torch.cuda.get_device_properties(0).total_memory, newer())
        torch.cuda.memory_summary()
        x.resize_(2000)
        del x
        print(torch.cuda.memory_allocated())
        torch.empty(4_000_001, device="cuda")
        """).launch(DEVGUARD_SIMULATE_MEMORY="16MB")
    assert run.stdout.split() == ["4096", "8192", "15995904", "16000000", "16000000", "4096", "0"]
    assert "torch.OutOfMemoryError: CUDA out of memory" in run.stderr
    with pytest.raises(devguard.OptionError, match="such as '16GB'"):
        devguard.configure(simulate_memory=16)
