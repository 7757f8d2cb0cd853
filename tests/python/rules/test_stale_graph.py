"""Replays of graphs whose memory or values have changed, and correct programs that look like them."""

import pytest

import devguard
from support import fix

GRAPH = "graph = torch.cuda.CUDAGraph()\n"
TRAINING = """
model, x = nn.Linear(4, 1).cuda(), torch.randn(8, 4).cuda()
optimizer = {optimizer}
def backward():
    model(x).square().mean().backward()
side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    backward(), optimizer.step()
torch.cuda.synchronize()
optimizer.zero_grad()
"""
SGD = TRAINING.format(optimizer="torch.optim.SGD(model.parameters(), 0.1)")
ADAM = TRAINING.format(optimizer="torch.optim.Adam(model.parameters(), lr=0.1, capturable=True)")
DOUBLER = """
x = torch.zeros(4, device="cuda")
with torch.cuda.graph(graph):
    y = x * 2
def run(value):
    x.fill_(value)
    graph.replay()
    return y
"""
LAYER = """
model, x = nn.Sequential(nn.Linear(2, 1, bias=False)).cuda(), torch.ones(1, 2).cuda()
model(x)
with torch.no_grad(), torch.cuda.graph(graph):
    y = model(x)
"""

# Each has words of its finding, and the `result` that it has with its edit.
CURED = {
    "an input that is rebound": (
        """
x, result = torch.zeros(4, device="cuda"), []
with torch.cuda.graph(graph):
    y = x * 2
for value in 1, 2:
    x = torch.full((4,), float(value), device="cuda")  # changed
    graph.replay()  # site
    result.append(y.sum().item())
""",
        "uses x at train.py:6, but its memory was freed",
        [8, 16],
    ),
    "an input that is a view of the data": (
        """
data, result = torch.arange(3.0).cuda().view(3, 1), []
x = data[0]
with torch.cuda.graph(graph):
    y = x * 2
for x in data[1:]:
    graph.replay()  # site
    result.append(y.item())
result.append(data.sum().item())
""",
        "has been replaced at train.py:8",
        [2, 4, 3],
    ),
    "an attribute of a plain object": (
        """
class Runner:
    def __init__(self):
        self.x = torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph):
            self.y = self.x + 1
    def feed(self, value):
        self.x = torch.full((1,), value, device="cuda")  # changed
runner = Runner()
runner.feed(4.0)
graph.replay()  # site
result = runner.y.item()
""",
        "uses self.x",
        5,
    ),
    "state that the capture rebinds": (
        """
state = torch.ones(1, device="cuda")
with torch.cuda.graph(graph):
    state = state * 2  # changed
for _ in range(3):
    graph.replay()  # site
result = state.item()
""",
        "its memory was freed",
        8,
    ),
    "an entry that a closure replaces": (
        """
def build(inputs):
    with torch.cuda.graph(graph):
        y = inputs["x"] + 1
    def feed(key):
        inputs[key] = torch.ones(1, device="cuda")  # changed
    return y, feed
y, feed = build({"x": torch.zeros(1, device="cuda")})
feed("x")
graph.replay()  # site
result = y.item()
""",
        "Copy the new values",
        2,
    ),
    "a local of the capturing function": (
        """
def capture(x):
    scale = torch.full((4,), 3.0, device="cuda")
    with torch.cuda.graph(graph):
        return x * scale
x = torch.ones(4, device="cuda")
y = capture(x)  # changed
graph.replay()  # site
result = y.sum().item()
""",
        "uses scale",
        12,
    ),
    "pinned memory": (
        """
x, host = torch.zeros(4, device="cuda"), torch.ones(4).pin_memory()
with torch.cuda.graph(graph):
    x.copy_(host, non_blocking=True)
host = None  # changed
graph.replay()  # site
result = x.sum().item()
""",
        "uses host",
        4,
    ),
    "weights that are reloaded": (
        LAYER
        + """
model.load_state_dict({"0.weight": torch.ones(1, 2).cuda()}, assign=True)  # changed
graph.replay()  # site
result = y.item()
""",
        "uses model.0.weight",
        2,
    ),
    "a parameter that an optimizer keeps alive": (
        LAYER
        + """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model[0].weight = nn.Parameter(torch.ones(1, 2).cuda())
graph.replay()  # site
result = y.item()
""",
        "has been replaced at train.py:10",
        2,
    ),
    "a weight's data": (
        LAYER
        + """
model[0].weight.data = torch.ones(1, 2).cuda()  # changed
graph.replay()  # site
result = y.item()
""",
        "uses model.0.weight",
        2,
    ),
    "autocast's cache": (
        """
model, x = nn.Linear(2, 1, bias=False).cuda(), torch.ones(1, 2).cuda()
with torch.autocast("cuda"):  # changed
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
model.weight.data.fill_(2)
graph.replay()  # site
result = y.item()
""",
        "autocast frees",
        4,
    ),
    "a CPU scalar": (
        """
x, scale = torch.ones(1, device="cuda"), torch.tensor(1.0)
with torch.cuda.graph(graph):
    y = x * scale
scale.fill_(3)  # changed
graph.replay()  # site
result = y.item()
""",
        "has the value that scale had",
        3,
    ),
    "a scheduler's rate": (
        ADAM
        + """
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 40, 0.0)
with torch.cuda.graph(graph):
    backward(), optimizer.step()
for step in range(42):
    before = model.weight.tolist()
    graph.replay()  # site
    schedule.step()
result = model.weight.tolist() == before
""",
        "has optimizer's lr = 0.1, but the optimizer's has changed to 0 at train.py:21",
        True,
    ),
    "a rate that is assigned": (
        ADAM
        + """
with torch.cuda.graph(graph):
    backward(), optimizer.step()
before = model.weight.tolist()
for group in optimizer.param_groups:
    group["lr"] = 0.0
graph.replay()  # site
result = model.weight.tolist() == before
""",
        "changed to 0 at train.py:19",
        True,
    ),
    "gradients that are dropped": (
        SGD
        + """
with torch.cuda.graph(graph):
    backward()
for _ in range(2):
    optimizer.zero_grad()  # changed
    graph.replay()  # site
result = model.weight.grad is not None
""",
        "gradients that were dropped",
        True,
    ),
    "results in a list": (
        DOUBLER
        + """
kept = []
for value in 1, 2:
    kept.append(run(value).detach())  # site
result = [each[0].item() for each in kept]
""",
        "overwrites it",
        [2, 4],
    ),
    "results in tuples in a dict": (
        DOUBLER
        + """
kept = {}
for value in 1, 2:
    kept[value] = (value, run(value))  # site
result = [each[0].item() for _, each in kept.values()]
""",
        "overwrites it",
        [2, 4],
    ),
    "results in a comprehension": (
        DOUBLER + "result = torch.stack([run(value) for value in (1, 2)])[:, 0].tolist()  # site",
        "overwrites it",
        [2, 4],
    ),
    "two results by name": (
        DOUBLER
        + """
first = run(1)  # site
second = run(2)
result = [first[0].item(), second[0].item()]
""",
        "overwrites it",
        [2, 4],
    ),
    "the previous result": (
        DOUBLER
        + """
run(1)
previous = y  # site
run(2)
result = (y - previous)[0].item()
""",
        "overwrites it",
        2,
    ),
}

TWO_IN_A_POOL = """
x, other = torch.ones(256, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = (x * 2 + 1).sum()
with torch.cuda.graph(other, pool=graph.pool()):
    z = x * 7
"""

WITHOUT_EDIT = {
    "a table that grows": (
        """
class Table(nn.Module):
    rows = None
    def forward(self, count):
        if self.rows is None or count > len(self.rows):
            self.rows = torch.ones(count, device="cuda")  # changed
        return self.rows[:count] * 2
table = Table()
table(4)
with torch.cuda.graph(graph):
    y = table(4)
table(999)
graph.replay()  # site
""",
        "It is now float32[999]",
    ),
    "a tensor that is resized": (
        DOUBLER + "x.resize_(999)  # changed\ngraph.replay()  # site",
        "has been given other memory",
    ),
    "a storage that is emptied": (
        DOUBLER + "x.untyped_storage().resize_(0)  # changed\ngraph.replay()  # site",
        "has been given other memory",
    ),
    "a tensor that out= resizes": (
        DOUBLER + "x.resize_(0), torch.ones(999, out=x)\ngraph.replay()  # site",
        "has been given other memory",
    ),
    "a list that is made anew": (
        """
def build(cache):
    with torch.cuda.graph(graph):
        cache["keys"][0].add_(1)
    return cache
cache = build({"keys": [torch.zeros(1, device="cuda")]})
cache["keys"] = [torch.zeros_like(each) for each in cache["keys"]]  # changed
graph.replay()  # site
""",
        "copy any new values into it",
    ),
    "an attribute that is switched": (
        """
class Adapted(nn.Module):
    def forward(self):
        return self.active * 2
model, adapters = Adapted(), torch.ones(2, 1, device="cuda").unbind()
model.active = kept = adapters[0].clone()
with torch.cuda.graph(graph):
    y = model()
model.active = adapters[1]
graph.replay()  # site
""",
        "uses model.active",
    ),
    "a batch that a helper has captured": (
        """
def capture(work):
    with torch.cuda.graph(graph):
        return work()
batches, y = [torch.ones(1, device="cuda") for _ in range(2)], None
for batch in batches:
    if y is None:
        y = capture(lambda: batch * 2)
    graph.replay()  # site
""",
        "uses batch",
    ),
    "a layer that is replaced": (
        LAYER
        + """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model[0] = nn.Linear(2, 1).cuda()
graph.replay()  # site
""",
        "has been replaced",
    ),
    "a number from a CPU tensor": (
        """
x, scale = torch.ones(1, device="cuda"), torch.ones(2)
with torch.cuda.graph(graph):
    y = x * scale[0].item()
scale.numpy()[0] = 3
graph.replay()  # site
""",
        "has the value that scale had",
    ),
    "a setting that cannot be a tensor": (
        SGD
        + """
with torch.cuda.graph(graph):
    backward(), optimizer.step()
optimizer.param_groups[0]["weight_decay"] = 0.5
graph.replay()  # site
""",
        "weight_decay = 0, but the optimizer's has changed to 0.5",
    ),
    "a result under another graph's temporary": (
        TWO_IN_A_POOL + "other.replay()\ngraph.replay()  # changed\nz.sum().item()  # site",
        "Another graph in the same pool",
    ),
    "an input under another graph's temporary": (
        TWO_IN_A_POOL
        + """
last = torch.cuda.CUDAGraph()
with torch.cuda.graph(last, pool=graph.pool()):
    w = z + 1
other.replay()
graph.replay()  # changed
last.replay()  # site
""",
        "in the order of their capture",
    ),
}

CORRECT = {
    "a result that is read after each replay": DOUBLER
    + "for value in range(5):\n    out = run(value)\n    both = torch.cat([out, out]) * out[0]",
    "a handle on the output": DOUBLER + "out = run(1)\nrun(2)\nassert out[0].item() == 4",
    "a table of outputs": DOUBLER + "outputs = {}\nrun(1)\noutputs[4] = y\nrun(2), run(3)",
    "copies of the results": DOUBLER + "torch.stack([run(value).clone() for value in range(3)])",
    "a change after the last replay": DOUBLER + "run(1)\nx = x + 1",
    "an attribute that only notes the input": """
class Noting(nn.Module):
    def forward(self, x):
        self.latest = x
        return x * 2
model, x = Noting(), torch.ones(1, device="cuda")
with torch.cuda.graph(graph):
    y = model(x)
model(x + 1), graph.replay()
""",
    "draws on the GPU, beside a stream": """
side, x = torch.cuda.Stream(), torch.ones(4, device="cuda")
with torch.cuda.graph(graph):
    y = F.dropout(x)
graph.replay(), torch.cuda.synchronize()
""",
    "a name that is used again": """
x = fed = torch.zeros(1, device="cuda")
with torch.cuda.graph(graph):
    y = x * 2
for x in torch.ones(3, 1, device="cuda"):
    fed.copy_(x)
    graph.replay()
""",
    "a graph for each row": """
rows, graphs = torch.zeros(3, 4, device="cuda"), [torch.cuda.CUDAGraph() for _ in range(3)]
for each, x in zip(graphs, rows):
    with torch.cuda.graph(each):
        x.add_(1)
for each in graphs:
    each.replay()
""",
    "a whole step with zero_grad": SGD
    + """
with torch.cuda.graph(graph):
    backward(), optimizer.step()
for _ in range(4):
    optimizer.zero_grad()
    graph.replay()
""",
    "a rate that is a tensor": ADAM.replace("lr=0.1", "lr=torch.tensor(0.1).cuda()")
    + """
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
with torch.cuda.graph(graph):
    backward(), optimizer.step()
for _ in range(4):
    graph.replay(), schedule.step()
""",
    "weights that are copied in, and a layer that is wrapped": LAYER
    + """
model.load_state_dict({"0.weight": torch.ones(1, 2)})
model[0] = nn.Sequential(model[0])
graph.replay()
assert y.item() == 2
""",
    "a CPU tensor that only chooses a size": """
x, lengths = torch.ones(4, device="cuda"), torch.tensor([2, 3])
with torch.cuda.graph(graph):
    longest = int(lengths.max())
    y = x[:longest] * 2
lengths.fill_(1)
graph.replay()
""",
    "a pool in the order of capture": TWO_IN_A_POOL
    + "for _ in range(5):\n    graph.replay(), other.replay()\n    assert (y + z[0]).item() == 775",
    "a pool in any order, with results used at once": TWO_IN_A_POOL
    + """
for _ in range(5):
    other.replay()
    kept, view = z.clone(), z[:2]
    graph.replay()
    view = z[:2]
    assert (y + kept[0]).item() == 775
""",
    "callables that torch has graphed": """
layers = torch.cuda.make_graphed_callables(
    (nn.Linear(4, 4).cuda(), nn.Linear(4, 1).cuda()),
    ((torch.ones(2, 4).cuda(),), (torch.ones(2, 4).cuda().requires_grad_(),)),
)
optimizer = torch.optim.SGD(nn.ModuleList(layers).parameters(), 0.1)
for batch in torch.randn(5, 2, 4).cuda():
    optimizer.zero_grad()
    layers[1](layers[0](batch)).sum().backward()
    optimizer.step()
""",
}


@pytest.fixture(autouse=True)
def _short_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def faults(script):
    return [finding for finding in script.findings if finding.severity != "advice"]


def check(script, words):
    script.run()
    (finding,) = faults(script)
    assert (finding.rule, finding.site.line) == ("stale-graph", script.line("# site"))
    assert words in finding.message
    assert len(script.warnings) == 1
    if "# changed" in script.source:
        assert finding.other_site.line == script.line("# changed")
    with pytest.raises(devguard.DeviceError, match="stale-graph"), devguard.strict():
        script.run()
    return finding


@pytest.mark.parametrize("name", CURED)
def test_the_edit_gives_the_right_result(program, name):
    source, words, result = CURED[name]
    script = program(GRAPH + source)
    fixed = script.with_edits([check(script, words)])
    with devguard.strict():
        assert fixed.run()["result"] == result


@pytest.mark.parametrize("name", WITHOUT_EDIT)
def test_a_change_with_no_clear_cure_is_named_and_gets_no_edit(program, name):
    source, words = WITHOUT_EDIT[name]
    assert not check(program(GRAPH + source), words).edits


@pytest.mark.parametrize("name", CORRECT)
def test_correct_programs_pass(program, name):
    script = program(GRAPH + CORRECT[name])
    script.run()
    with devguard.strict():
        script.run()
    assert not faults(script)


BYSTANDERS = """
x, scratch = torch.ones(300, device="cuda"), torch.zeros(300, device="cuda")
with torch.cuda.graph(graph):
    y = torch.mul(x, 5, out=scratch).sum()
{loss}
others = [torch.zeros(300, device="cuda") for _ in range(64)]
graph.replay()
result = y.item(), torch.cat(others).sum().item()
"""


@pytest.mark.parametrize("loss", ["del scratch", "scratch.resize_(5000)", "scratch.data = x + 1"])
def test_only_migrate_mode_keeps_other_tensors_from_being_overwritten(program, loss):
    script = program(GRAPH + BYSTANDERS.format(loss=loss))
    assert script.run()["result"] == (1500, 0)
    assert (script.finding.action == "migrated") == (loss == "del scratch")
    devguard.configure(mode="observe")
    assert script.run()["result"][1] > 0


LUCKY = {
    "deleted": """
def build(inputs):
    with torch.cuda.graph(graph):
        y = inputs["x"][:1] * 2
    def feed(value):
        del inputs["x"]
        inputs["x"] = torch.full((700_000,), value, device="cuda")
    return y, feed
y, feed = build({"x": torch.zeros(700_000, device="cuda")})
result = [(feed(value), graph.replay(), y.item())[2] for value in (1.0, 2.0, 3.0)]
""",
    "a local": """
def step(value):
    global y
    x = torch.full((700_000,), value, device="cuda")
    if value == 1:
        with torch.cuda.graph(graph):
            y = x[:1] * 2
    graph.replay()
    return y.item()
result = [step(value) for value in (1.0, 2.0, 3.0)]
""",
}


@pytest.mark.parametrize("name", LUCKY)
def test_a_program_that_gets_its_old_block_again_keeps_its_result(program, name):
    script = program(GRAPH + LUCKY[name] + "assert result == [2, 4, 6], result")
    stock, guarded = (script.launch(DEVGUARD_MODE=mode) for mode in ("off", "migrate"))
    assert stock.returncode == guarded.returncode == 0, guarded.stderr
    assert "stale-graph" in guarded.stderr


@pytest.mark.parametrize(
    "then", ["del graph", "graph.reset()", "torch.cuda.empty_cache()", "fill()"]
)
def test_kept_memory_is_given_back(program, then):
    source = f"""
torch.cuda.set_per_process_memory_fraction(300e6 / torch.cuda.mem_get_info()[1])
def fill(): return torch.empty(200_000_000, dtype=torch.uint8, device="cuda")
x = fill()
with torch.cuda.graph(graph):
    x[:1].add_(1)
del x
assert torch.cuda.memory_allocated() >= 200e6
{then}
assert torch.cuda.memory_allocated() < 100e6
"""
    run = program(GRAPH + source).launch()
    assert run.returncode == 0, run.stderr


def test_one_input_among_many_is_found_at_the_next_replay(program):
    source = """
inputs = [torch.ones(1, device="cuda") for _ in range(300)]
with torch.cuda.graph(graph):
    y = torch.cat(inputs)
for step in range(11):
    if step == 10:
        del inputs[150]
    graph.replay()
"""
    script = program(GRAPH + source)
    script.run()
    assert script.finding.count == 1


def test_each_line_that_changes_a_graph_has_its_finding(program):
    source = """
x, scale = torch.ones(1, device="cuda"), torch.ones(1, device="cuda")
with torch.cuda.graph(graph):
    y = x * scale
del scale  # dropped
x = x + 1
graph.replay()  # site
"""
    script = program(GRAPH + source)
    script.run()
    found = {finding.site.line: finding.action for finding in faults(script)}
    assert found == {script.line("# site"): "observed", script.line("# dropped"): "migrated"}


def test_fix_patches_a_stale_graph_and_does_not_call_that_verified(program):
    script = program(GRAPH + CURED["an input that is rebound"][0] + "print(result)")
    run = fix(script.path.parent, "--write", script.path.name)
    assert run.returncode == 0, run.stderr
    assert "verified" not in run.stderr and "strict mode passes" in run.stderr
    assert script.launch(DEVGUARD_MODE="strict").stdout == "[8.0, 16.0]\n"


@pytest.mark.gpu
def test_a_workspace_from_before_the_capture_is_kept(program):
    source = """
side, x = torch.cuda.Stream(), torch.ones(512, 512, device="cuda")
torch.cuda.synchronize()
with torch.cuda.stream(side):
    x @ x
with torch.cuda.graph(graph, stream=side):
    y = x @ x
before = torch.cuda.memory_allocated()
torch._C._cuda_clearCublasWorkspaces()
graph.replay()
assert torch.cuda.memory_allocated() == before and y[0, 0].item() == 512
"""
    run = program(GRAPH + source).launch()
    assert run.returncode == 0 and "gives cuBLAS a workspace" in run.stderr, run.stderr


@pytest.mark.gpu
def test_the_input_of_a_triton_kernel_is_followed(program):
    pytest.importorskip("triton")
    source = """
import triton, triton.language as tl
@triton.jit
def double(x, y):
    tl.store(y, tl.load(x) * 2)
x, y = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")
double[(1,)](x, y)
with torch.cuda.graph(graph):
    double[(1,)](x, y)
x = x + 1
graph.replay()
"""
    run = program(GRAPH + source).launch()
    assert run.returncode == 0 and "Fix, train.py:12:  x.copy_(x + 1)" in run.stderr, run.stderr


def test_fix_keeps_a_local_that_the_graph_uses(program):
    script = program("""
        def capture(x):
            scale, graph = torch.full((256,), 3.0, device="cuda"), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                y = x * scale
            return graph, y
        x = torch.ones(256, device="cuda")
        graph, y = capture(x)
        others = [torch.full((256,), -1.0, device="cuda") for _ in range(4)]
        graph.replay()
        print(y.sum().item())
        """)
    run = fix(script.path.parent, "--write", script.path.name)
    assert "graph.scale = scale" in run.stdout, run.stderr
    assert script.launch(DEVGUARD_MODE="strict").stdout == "768.0\n"
