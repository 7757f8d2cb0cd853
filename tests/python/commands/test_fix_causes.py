"""`devguard fix` on programs with several causes: the patch is the one that an author would write."""

import re

import pytest

from support import fix

# The program, and the lines that its patch adds.
PORTS = {
    "at the entry, not inside the layer": (
        """
        class Net(nn.Linear):
            def forward(self, x):
                waves = x[:, None] * torch.arange(8)
                return super().forward(torch.cat((waves.sin(), waves.cos()), 1))
        device = "cuda"
        net = Net(16, 1).to(device)
        for x in torch.utils.data.DataLoader([1.0] * 64, batch_size=32):
            # the forward pass
            print(net(x.float()).sum().item())
        """,
        [
            "waves = x[:, None] * torch.arange(8, device=device)",
            "x = x.to(device)",
        ],
    ),
    "a table once, not in each step": (
        """
        def load():
            return torch.from_numpy(np.ones((500, 4), "f")), "name"
        table, _ = load()
        device = "cuda"
        net = nn.Linear(4, 1).to(device)
        def step():
            return net(table).sum().item()
        print([step() for _ in range(3)])
        """,
        ["table = table.to(device)"],
    ),
    "under the program's own condition": (
        """
        use_cuda = torch.cuda.is_available()
        net = nn.Linear(2, 1)
        if use_cuda:
            net.cuda()
        for x in torch.utils.data.DataLoader([torch.ones(2)] * 2):
            # the forward pass
            print(net(x).item())
        """,
        ["if use_cuda:", "x = x.cuda()"],
    ),
    "after the branches": (
        """
        import sys
        device = "cuda"
        if "--wide" in sys.argv:
            net = nn.Linear(2, 9)
        else:
            net = nn.Linear(2, 1)
        print(net(torch.ones(2, device=device)).sum().item())
        """,
        ["net.to(device)"],
    ),
    "not on what may be None": (
        """
        import sys
        device = "cuda"
        def loss(weight):
            return F.cross_entropy(torch.ones(1, 2).to(device), torch.tensor([0]).to(device), weight)
        print(loss(torch.from_numpy(np.ones(2, "f")) if len(sys.argv) == 1 else None).item())
        """,
        [
            'print(loss(torch.from_numpy(np.ones(2, "f")).to(device) if len(sys.argv) == 1 else None).item())'
        ],
    ),
    "the loss too": (
        """
        device = "cuda"
        net = nn.Linear(4, 900).to(device)
        for source in torch.utils.data.DataLoader([torch.ones(4)] * 16, batch_size=8):
            scores = torch.zeros(2, 8, 900)
            for t in range(2):
                scores[t] = net(source)
            F.cross_entropy(scores.flatten(0, 1), torch.arange(16)).backward()
        """,
        [
            "source = source.to(device)",
            "scores = torch.zeros(2, 8, 900, device=device)",
            "F.cross_entropy(scores.flatten(0, 1), torch.arange(16, device=device)).backward()",
        ],
    ),
    "several moves under one condition": (
        """
        use_cuda = torch.cuda.is_available()
        net = nn.Linear(2, 2)
        if use_cuda:
            net.cuda()
        for x, y in torch.utils.data.DataLoader([(torch.ones(2), torch.ones(2))] * 2):
            print((net(x) * y).sum().item())
        """,
        ["if use_cuda:", "x = x.cuda()", "y = y.cuda()"],
    ),
    "among the program's own moves, and not with a bystander's device": (
        """
        def load():
            return torch.ones(2), torch.ones(2)
        def scale():
            return torch.ones(2)
        x, y = load()
        net = nn.Linear(2, 2)
        if torch.cuda.is_available():
            print("found", str(len(x)), "rows")
            net.cuda()
            y = y.cuda()
        print((net(x) * y).sum().item())
        """,
        ["x = x.cuda()"],
    ),
    "not with the device of what is only moved later": (
        """
        class Trainer:
            def __init__(self, first, second):
                self.first, self.second = first.cuda(), second
            def run(self):
                return self.second(self.first(torch.ones(2).cuda())).sum().item()
        first = nn.Linear(2, 2)
        second = nn.Linear(2, 2)
        trainer = Trainer(first, second)
        print(trainer.run())
        """,
        ["second = nn.Linear(2, 2).cuda()"],
    ),
    "with the device of a tensor that it meets, not of the first at hand": (
        """
        def blend(calls, old):
            calls += 1
            weights = torch.arange(3.0)
            column = weights.view(-1, 1)
            new = old * 2
            return column * new
        print(blend(torch.zeros(1).cuda(), torch.ones(3, 2).cuda()).sum().item())
        """,
        ["weights = torch.arange(3.0, device=old.device)"],
    ),
    "both inputs of a call whose table moves": (
        """
        class Schedule:
            def __init__(self):
                self.rates = torch.linspace(0.1, 0.2, 5)
                self.keep, self.drop = self.rates.cumprod(0), self.rates.sqrt()
            def mix(self, x, noise, t):
                return self.keep[t].reshape(1) * x + self.drop[t].reshape(1) * noise
            def restore(self, x, noise, t):
                return self.keep[t].reshape(1) * x - self.drop[t].reshape(1) * noise
        net, schedule = nn.Linear(2, 2).cuda(), Schedule()
        clean = torch.randn(2)
        noise = torch.randn(2)
        x = schedule.mix(clean, noise, 0)
        for t in range(3):
            x = schedule.restore(x, net(x).detach(), t)
        print(x.sum().item())
        """,
        [
            'self.rates = torch.linspace(0.1, 0.2, 5, device="cuda")',
            "clean = torch.randn(2).cuda()",
            "noise = torch.randn(2).cuda()",
        ],
    ),
    "only the item that is needed": (
        """
        device = "cuda"
        net = nn.Linear(2, 1).to(device)
        for batch in torch.utils.data.DataLoader([(torch.ones(2), 0)] * 2):
            x, _ = batch
            print(net(x).item())
        """,
        ["x = x.to(device)"],
    ),
    "the original, and not also its copies": (
        """
        import copy
        def score(model):
            return model(torch.ones(2, device=device)).item()
        device = "cuda"
        net = nn.Linear(2, 1)
        print(score(copy.deepcopy(net)), score(net))
        """,
        ["net = nn.Linear(2, 1).to(device)"],
    ),
    "in the function that knows the device": (
        """
        def build(wanted):
            where = "cuda" if wanted else "cpu"
            net = nn.Linear(2, 1)
            return net
        def score(net, wanted):
            where = "cuda" if wanted else "cpu"
            return net(torch.ones(2).to(where)).item()
        model = build(True)
        print(score(model, True))
        """,
        ["net = nn.Linear(2, 1).to(where)"],
    ),
    "an object's table once": (
        """
        class Schedule:
            def __init__(self):
                self.rates = torch.linspace(0.1, 0.2, 5)
            def up(self, x, t):
                return x * self.rates[t : t + 1].exp()
        def main(device):
            schedule, x = Schedule(), torch.ones(2, device=device)
            for t in range(3):
                x = schedule.up(x, t)
            print(x.sum().item())
        main("cuda")
        """,
        ["schedule.rates = schedule.rates.to(device)"],
    ),
    "an object's table once, and not each view of it": (
        """
        class Schedule:
            def __init__(self):
                self.rates = torch.linspace(0.1, 0.2, 5)
            def up(self, x, t):
                rate = self.rates[t].reshape(1)
                return x * rate
        schedule, x = Schedule(), torch.ones(2).cuda()
        for t in range(3):
            x = schedule.up(x, t)
        print(x.sum().item())
        """,
        ['self.rates = torch.linspace(0.1, 0.2, 5, device="cuda")'],
    ),
    "at each entry, not in the layer that they share": (
        """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x.view(-1, 2))
        device = "cuda"
        net, rows = Net(2, 1).to(device), [torch.ones(2)]
        """
        + """
        for x in torch.utils.data.DataLoader(rows):
            print(net(x).item())
        """
        * 3,
        ["x = x.to(device)"] * 3,
    ),
    "not again for what follows a moved tensor": (
        """
        device = "cuda"
        net = nn.Linear(2, 2).to(device)
        for steps in torch.utils.data.DataLoader([torch.ones(2)] * 3, batch_size=3):
            x = steps[0]
            for t in range(1, 3):
                print((net(x) * steps[t]).sum().item())
                x = steps[t]
        """,
        ["steps = steps.to(device)"],
    ),
    "not again for a gradient": (
        """
        device = "cuda"
        net = nn.Linear(2, 1).to(device)
        for x in torch.utils.data.DataLoader([torch.ones(2)]):
            near = (x + 0.1).requires_grad_()
            slope = torch.autograd.grad(net(near).sum(), [near])[0]
            print((net(x) + net(x + slope.sign())).item())
        """,
        ["x = x.to(device)"],
    ),
    "before it is filled from the GPU": (
        """
        device = "cuda"
        rows = torch.ones(20, 2, device=device)
        grid = torch.Tensor(20, 2)
        for i in range(20):
            grid[i] = rows[i]
        print(torch.cat([rows, grid]).sum().item())
        """,
        ["grid = torch.Tensor(20, 2).to(device)"],
    ),
    "not work on the CPU that no gradient comes through": (
        """
        device = "cuda"
        net = nn.Linear(2, 2).to(device)
        for x in torch.utils.data.DataLoader([torch.ones(2)]):
            out, box = net(x), torch.zeros(1, 2)
            box[:] = out
            (out.sum() * box.max().item()).backward()
        """,
        ["x = x.to(device)"],
    ),
    "the index, if the table and the result belong on the CPU": (
        """
        ids = torch.arange(8)
        keep = torch.arange(8).cuda() > 3
        kept = ids[keep]
        print(kept.numpy())
        """,
        ["kept = ids[keep.cpu()]"],
    ),
    "the table, if the result goes on to the GPU": (
        """
        device = "cuda"
        rates, t = torch.arange(8.0), torch.arange(3, device=device)
        print((rates[t] * t).sum().item())
        """,
        ["rates, t = torch.arange(8.0, device=device), torch.arange(3, device=device)"],
    ),
    "the data that either branch takes a part of": (
        """
        def load():
            return torch.ones(6, 2)
        use_cuda, net, rows = True, nn.Linear(2, 1), load()
        if len(rows) > 9:
            rows = rows[:9]
        if use_cuda:
            net.cuda()
        def epoch():
            for i in range(0, 6, 4):
                if i + 4 > 6:
                    x = rows[i:]
                else:
                    x = rows[i : i + 4]
                print(net(x).sum().item())
        for _ in range(3):
            epoch()
        """,
        ["rows = rows.cuda()"],
    ),
    "an attribute wherever it is set": (
        """
        device = "cuda"
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(2, 2)
                self.gain = torch.ones(2)
            def decay(self):
                self.gain = torch.full((2,), 0.5)
            def forward(self, x):
                return super().forward(x) * self.gain
        net = Net().to(device)
        for _ in range(2):
            print(net(torch.ones(2, device=device)).sum().item())
            net.decay()
        """,
        [
            'self.register_buffer("gain", torch.ones(2), persistent=False)',
            "self.gain = torch.full((2,), 0.5).to(device)",
        ],
    ),
    "many causes": (
        'device = "cuda"\n'
        + "".join(
            f"a{i} = torch.ones(2)\nprint((a{i} * torch.ones(2, device=device)).sum().item())\n"
            for i in range(12)
        ),
        [f"a{i} = torch.ones(2, device=device)" for i in range(12)],
    ),
}


@pytest.mark.parametrize("case", PORTS)
def test_the_patch_is_the_authors_and_takes_five_runs_at_most(program, tmp_path, case):
    source, added = PORTS[case]
    train = program(source)
    run = fix(tmp_path, "--write", "train.py")
    assert run.returncode == 0, run.stderr
    assert [line.strip() for line in re.findall(r"^\+(?!\+)(.*)", run.stdout, re.M)] == added
    assert len(re.findall(r"devguard: run \d", run.stderr)) <= 5
    causes = len(added) - ("if use_cuda:" in added)
    assert f"devguard: {causes} cause" in run.stderr
    assert not re.search(r"# the forward pass\n(?! *print)", train.path.read_text())


def test_two_host_reads_in_one_statement_get_one_copy_each(program, tmp_path):
    program("""
        a = nn.Linear(1, 1).cuda()(torch.ones(1).cuda())
        b = a * 2
        print(a.data.numpy(),
              b.data.numpy())
        """)
    added = re.findall(r"^\+(?!\+) *(.*)", fix(tmp_path, "train.py").stdout, re.M)
    assert added == ["print(a.data.cpu().numpy(),", "b.data.cpu().numpy())"]


def test_an_edit_is_not_blamed_for_a_later_line_that_needs_a_gpu(program, tmp_path):
    program("""
        net, x = nn.Linear(2, 1), torch.ones(2)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        if torch.cuda.is_available():
            net.cuda()
        for _ in range(5):
            net(x).backward()
            optimizer.step()
        print(torch.ones(1).cuda().item())
        """)
    run = fix(tmp_path, "train.py")
    assert run.returncode == 0 and "not kept" not in run.stderr, run.stderr


def test_a_fault_in_generated_code_need_not_run_again(program, tmp_path):
    program("""
        import os, runpy
        with open(name := f"layer_{os.getpid()}.py", "w") as file:
            file.write("def add(a, b):\\n    return a + b\\n")
        add = runpy.run_path(os.path.abspath(name))["add"]
        os.remove(name)
        device = "cuda"
        a = torch.ones(2)
        print(add(a, torch.ones(2, device=device)).sum().item())
        """)
    run = fix(tmp_path, "train.py")
    assert "+a = torch.ones(2, device=device)" in run.stdout, run.stderr


def test_a_printed_duration_is_no_result(program, tmp_path):
    program("""
        a = torch.ones(2)
        print((a + torch.ones(2).cuda()).sum().item(), "took", f"0:00:0{int(a.is_cuda)}")
        """)
    run = fix(tmp_path, "train.py")
    assert run.returncode == 0 and "not kept" not in run.stderr, run.stderr


def test_a_library_that_takes_no_arrays_gets_a_cpu_tensor(program, tmp_path):
    program("def total(x): return float(x.numpy().sum())", "site-packages/sums.py")
    program("""
        import sys
        sys.path.append("site-packages")
        from sums import total
        x = torch.ones(2).cuda()
        print(total(x), (x * 2).sum().item())
        """)
    run = fix(tmp_path, "train.py")
    assert "+print(total(x.cpu()), " in run.stdout, run.stderr


def test_it_says_what_has_not_run_and_what_is_still_on_the_cpu(program, tmp_path):
    train = program("""
        import sys
        device = "cuda"
        net, head = nn.Linear(2, 2).to(device), nn.Linear(2, 1)
        for x in torch.utils.data.DataLoader([torch.ones(2)] * 6):
            head(net(x).cpu()).sum().backward()  # loss
            if "--show" in sys.argv:
                print(x)  # not run
        """)
    said = fix(tmp_path, "train.py").stderr
    assert f"not checked: train.py:{train.line('# not run')}, which did not run" in said
    assert f"the loss at train.py:{train.line('# loss')} is still computed on the CPU" in said
    assert f"part of the model still runs on the CPU, at train.py:{train.line('# loss')}" in said
    assert "patched, it copies 24 B per step" in said


def test_a_dropped_edit_is_shown_and_not_tried_again(program, tmp_path):
    program("""
        device = "cuda"
        a = torch.ones(2)
        b = torch.ones(2)
        print((torch.ones(2, device=device) * a).sum().item())
        print((torch.ones(2, device=device) * b).sum().item())
        print("on the host" if a.is_cpu else "elsewhere")
        """)
    run = fix(tmp_path, "train.py")
    dropped = re.findall(r"not kept: .*\n +train.py:\d+:  (.*)", run.stderr)
    assert dropped and len(dropped) == len(set(dropped))
    assert "+b = torch.ones(2, device=device)" in run.stdout
    assert run.returncode == 0, run.stderr


def test_a_failure_of_the_tracing_is_given_as_the_reason(tmp_path):
    (tmp_path / "main.py").write_text(
        "import sys, torch\nsys.modules['_devguard.causes.network'] = None\n"
        "print(torch.ones(2).cuda() + torch.ones(2))\n"
    )
    run = fix(tmp_path, "main.py")
    assert (run.returncode, run.stdout) == (1, "")
    assert "its cause was not traced: internal error" in run.stderr
    assert "1 cause" not in run.stderr
