"""What shares memory on the CPU and would not on a GPU: snapshots, tables and data sets.

In each program, `stray(value)` leaves a tensor or module on the CPU, and moves it in the fixed one.
"""

import inspect
import textwrap

import pytest
import torch

from runners import as_test_runner
from support import notes

START = """
one, CPU, other = torch.ones(2).cuda(), torch.device("cpu"), torch.zeros(1)
def train(model, x):
    model(x).sum().backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1).step()
class Counter(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("count", count)
    def forward(self, x):
        self.count += x
        return x
"""
SNAPSHOT = "keeps the result of .cpu()"
STATE = "shares its memory with another tensor"
VIEW = "view of a larger tensor"


@as_test_runner
def error_of(function, *arguments, **keywords):
    """pytest.raises would stop the repairs that come before the error."""
    try:
        function(*arguments, **keywords)
    except Exception as error:
        return error
    pytest.fail("nothing was raised")


def run(program, source, fixed):
    whole = program(START + textwrap.dedent(source), f"{fixed}.py")
    names = whole.run(stray=lambda value: value.cuda() if fixed else value)
    assert any(finding.action == "migrated" for finding in whole.findings) is not fixed
    return [value.tolist() for value in names["result"]]


def assert_repaired(program, source):
    expected = run(program, source, fixed=True)
    torch.testing.assert_close(run(program, source, fixed=False), expected, rtol=1e-3, atol=1e-4)


def assert_refused(program, source, reason):
    error = error_of(run, program, source, fixed=False)
    assert reason in notes(error).partition("Not migrated")[2], error


DOWNLOADS = [
    "{}.cpu()",
    "{}.to('cpu')",
    "{}.to(CPU)",
    "{}.to(device=torch.device('cpu'), dtype=torch.float32)",
    "{}.to(other)",
    "{}.to(other.device)",
    "{}.type_as(other)",
    "{}.type(torch.FloatTensor)",
    "{}.type('torch.FloatTensor')",
    "torch.as_tensor({}, device='cpu')",
    "torch.asarray({}, device=CPU)",
    "{}.numpy(force=True)",
    "{}.detach().cpu().numpy()",
    "{}[:1].cpu()",
    "torch.ops.aten.to({}, CPU, torch.float32)",
    "torch.ops.aten.to.dtype_layout({}, device=CPU)",
    "torch.ops.aten.type_as({}, other)",
]


@pytest.mark.parametrize("download", DOWNLOADS)
@pytest.mark.parametrize("first_use", ["total += one", "one * total"])
def test_a_snapshot_after_a_repair_is_a_copy(program, download, first_use):
    source = f"""
        total = stray(torch.zeros(2))
        {first_use}
        result = [{download.format("total")}, total]
        total += one
        total *= 3
        """
    assert_repaired(program, source)


@pytest.mark.parametrize("download", DOWNLOADS)
@pytest.mark.parametrize("write", ["total += one", "total[:] += one", "one * total; total += 1"])
def test_a_write_that_an_earlier_snapshot_would_show_is_refused(program, download, write):
    source = f"total = stray(torch.zeros(2)); kept = {download.format('total')}\n{write}"
    assert_refused(program, source, SNAPSHOT)


@pytest.mark.skipif(
    "dl_device" not in inspect.signature(torch.Tensor.__dlpack__).parameters,
    reason="this torch cannot export to another device",
)
@pytest.mark.parametrize("library", ["np", "torch"])
def test_a_snapshot_through_dlpack_is_copied_or_guarded(program, library):
    start = "total = torch.zeros(2)\n"
    take = f"kept = {library}.from_dlpack(total, device='cpu')\n"
    add = "total += one\n"
    copied = run(program, start + add + take + add + "result = [kept, total]", fixed=False)
    assert copied == [[1, 1], [2, 2]]
    assert_refused(program, start + take + add, SNAPSHOT)
    names = program(start + take + "total += 1", "no_fault.py").run()
    assert names["kept"].tolist() == [1, 1]


def test_a_snapshot_that_a_library_takes_through_torch_ops_is_a_copy(program):
    library = "def save(x): return torch.ops.aten.to(x, torch.device('cpu'), x.dtype)"
    save = program(library, "site-packages/library.py").run()["save"]
    broken = program("total = torch.zeros(2); total += one; kept = save(total); total += one")
    assert broken.run(one=torch.ones(2).cuda(), save=save)["kept"].tolist() == [1, 1]


@pytest.mark.parametrize("download", ["{}.cpu()", "{}.to(CPU)", "{}.numpy(force=True)"])
@pytest.mark.parametrize("state", ["weight", "running_mean", "num_batches_tracked"])
def test_an_earlier_snapshot_of_state_does_not_change(program, download, state):
    source = f"""
        model = stray(nn.BatchNorm1d(2))
        kept = {download.format(f"model.{state}")}
        for _ in range(2): train(model, torch.rand(3, 2).cuda())
        """
    assert_refused(program, source, SNAPSHOT)


REPAIRED = {
    "snapshots that are gone": """
        model, total = stray(nn.GRU(2, 2)), stray(torch.zeros(2))
        optimizer = torch.optim.Adam(model.parameters())
        str([value.cpu() for value in [total, *model.parameters(), *model.state_dict().values()]])
        def add(target): target += model(one[None])[0][0].detach()
        add(total); total[:1] += one[:1]; total /= 2
        result = [total]
        """,
    "a snapshot that nothing writes to": """
        model = stray(nn.BatchNorm1d(2).eval())
        kept = model.running_var.cpu()
        result = [model(one[None]), kept, kept.is_cpu * one]
        """,
    "a move to the device of a fellow stand-in": """
        a, b = stray(torch.zeros(2)), stray(torch.zeros(2))
        a += one; b += one
        a.to(b.device).add_(1); a.type_as(b).add_(1); a.to((b * 2).device).add_(1)
        torch.ops.aten.to(a, b.device, a.dtype).add_(1); torch.ops.aten.to(a, a.dtype).add_(1)
        result = [a]
        """,
    "a snapshot of what is computed from a stand-in": """
        total = stray(torch.zeros(2)); total += one
        mean = total / 2
        result = [mean.cpu()]
        mean += 1
        """,
    "a snapshot of a gradient": """
        w = stray(torch.ones(2)).requires_grad_()
        (w * one).sum().backward()
        result = [w.grad.cpu()]
        w.grad.zero_()
        """,
    "two embeddings from one table": """
        vectors = torch.randn(3, 2)
        tables = [nn.Embedding.from_pretrained(vectors, freeze) for freeze in (True, False)]
        model = stray(nn.ModuleList(tables))
        train(model[1], torch.arange(3).cuda())
        result = [vectors, *model.parameters()]
        """,
    "a parameter from an array": """
        array, model = np.ones((2, 2), "f"), nn.Linear(2, 2)
        model.weight = nn.Parameter(torch.from_numpy(array))
        train(stray(model), one)
        result = [array, model.weight]
        """,
    "data that was assigned": """
        start, model = torch.ones(2, 2), nn.Linear(2, 2)
        model.weight.data = start
        train(stray(model), one)
        result = [start, model.weight]
        """,
    "a checkpoint that was assigned": """
        model = nn.Linear(2, 2)
        saved = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(saved, assign=True)
        train(stray(model), one)
        result = [*saved.values(), model.weight]
        """,
    "a buffer from an array": """
        array = np.zeros(2, "f")
        model = stray(Counter(torch.from_numpy(array)))
        model(one)
        result = [array, model.count]
        """,
    "a state_dict that follows its model": """
        model = stray(nn.Sequential(Counter(torch.zeros(2)), nn.BatchNorm1d(2)))
        result = [*model.state_dict().values()]
        model[0](one); train(model[1], torch.rand(3, 2).cuda())
        """,
    "an average of a model's state": """
        import copy
        model = nn.BatchNorm1d(2)
        ema = stray(copy.deepcopy(model))
        model.cuda()(torch.rand(3, 2).cuda())
        for _ in range(2):
            for mean, now in zip(ema.state_dict().values(), model.state_dict().values()):
                mean += now
                mean *= 2
            for mean, now in zip(ema.buffers(), model.buffers()):
                mean += now
        result = [*ema.state_dict().values()]
        """,
    "a row of a buffer": """
        class Rows(Counter):
            def forward(self, x): self.count[0] += x
        model = stray(Rows(torch.zeros(3, 2)))
        model(one); model(one)
        result = [model.count]
        """,
    "a plain attribute": """
        model = Counter(None)
        del model.count
        model.count = stray(torch.zeros(2))
        model(one); model(one)
        result = [model.count]
        """,
    "a new array for each batch": """
        result = []
        for _ in range(3):
            array = np.ones(2, "f")
            batch = stray(torch.from_numpy(array))
            batch -= one; batch -= one
            result.append(batch.clone())
            del array, batch
        """,
    "a snapshot of a gradient that is gone": """
        model = nn.Linear(2, 2)
        train(model, torch.ones(2))
        str(model.weight.grad.cpu())
        train(stray(model), one)
        result = [model.weight]
        """,
    "an array that shared memory has replaced": """
        total = stray(torch.from_numpy(np.ones(4, "f")[:2]).share_memory_())
        total += one
        result = [total]
        """,
    "rows that name their table": """
        table = stray(torch.zeros(3, 2))
        first = table[0]
        for i in range(3):
            table[i] += one
            table[i].mul_(one * 2)
        torch.mul(one, 5, out=first)
        result = [table]
        """,
    "a view whose base is out of reach": """
        part = stray(torch.zeros(4)[:2])
        part += one
        part[:1] += one[:1]
        result = [part]
        """,
    "a lazy layer behind one that moves": """
        result = [stray(nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)))(one), torch.rand(2)]
        """,
    "a lazy layer that draws nothing": "result = [stray(nn.LazyBatchNorm1d())(torch.rand(3, 2).cuda())]",
    "a view from inside vmap": """
        row = stray(torch.zeros(2))
        grid = torch.vmap(lambda x: torch.meshgrid(row, x, indexing="ij")[0])(one.repeat(3, 1))
        row += 1
        result = [grid.clone()]
        """,
}


@pytest.mark.parametrize("name", REPAIRED)
def test_the_results_are_those_of_the_fixed_program(program, name):
    assert_repaired(program, REPAIRED[name])


def test_a_stand_in_gives_numpy_what_a_gpu_tensor_would(program):
    names = program("""
        total, history = torch.zeros(1), []
        for _ in range(2):
            total += torch.ones(1).cuda()
            history += [total.numpy(), np.asarray(total), np.from_dlpack(total)]
        """).run()
    assert [array.item() for array in names["history"]] == [1, 1, 1, 2, 2, 2]
    assert not names["history"][0].flags.writeable


REFUSED = {
    "mine = torch.zeros(2); Counter(mine)(one)": STATE,
    "mine = torch.zeros(2); Counter(torch.zeros(2))(one); Counter(mine)(one)": STATE,
    "mine = torch.zeros(2); model = Counter(mine); model.count * one; mine += 1": STATE,
    "model = Counter(torch.zeros(2)); model.register_buffer('seen', model.count); model(one)": STATE,
    "start = torch.ones(2); p = nn.Parameter(start); p * one; p.data -= 1": STATE,
    "m = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)); m[1].weight.data = m[0].weight.data\n"
    "train(m, one)": STATE,
    "data = torch.ones(4, 2); batch = data[:2]; batch -= one": VIEW,
    "data = torch.ones(4, 2); batch = data[:2]; batch[0] -= one": VIEW,
    "data = torch.ones(4, 2); batch = data[:2]; batch[one > 0] = one": VIEW,
    "data = torch.ones(4, 2); batch = data[:2].detach(); torch.sub(batch, one, out=batch)": VIEW,
    "data = torch.ones(4, 2)\nfor x in torch.ones(2), data[0]: x.sub_(one)": VIEW,
    "for batch in torch.ones(4, 2).split(2): batch.masked_fill_(one > 0, 0)": VIEW,
    "data = np.ones((4, 2), 'f'); batch = torch.from_numpy(data[:2]); batch -= one": VIEW,
    "data = np.ones((4, 2), 'f'); batch = torch.as_tensor(data)[:2]; batch -= one": VIEW,
    "with torch.inference_mode(): data = torch.ones(4, 2); batch = data[:2]; batch -= one": VIEW,
    "a = nn.Linear(2, 2); b = nn.Embedding.from_pretrained(a.weight); train(a, one)": STATE,
    "model = Counter(None); del model.count; model.count = mine = torch.zeros(2); model(one)": STATE,
    "model = nn.Linear(2, 2); start = model.weight.detach().numpy(); train(model, one)": SNAPSHOT,
    "model = nn.Linear(2, 2); start = model.cpu().state_dict(); train(model, one)": SNAPSHOT,
    "data = np.ones(2, 'f')\nfor _ in range(2): batch = torch.from_numpy(data); batch -= one": VIEW,
    "m = nn.Linear(2, 2); train(m, torch.ones(2)); kept = m.bias.grad.cpu(); train(m, one)": SNAPSHOT,
    "w = torch.ones(2).requires_grad_(); w.sum().backward(); kept = w.grad.cpu(); w * one": SNAPSHOT,
    "nn.LazyLinear(2)(one)": "has drawn its first weights",
    "pixels = torch.ones(2, dtype=torch.uint8).cuda(); pixels *= np.array([300, 1])": "wider type",
    "one * np.array([1, None])": "different types",
    "torch.func.grad(lambda t: torch.meshgrid(t, one, indexing='ij')[0].sum())(other)": "also failed",
    "from torch.fx.experimental.proxy_tensor import make_fx\n"
    "make_fx(lambda x: F.batch_norm(x, other, other + 1, training=True))(one[:, None])": "traced",
}


@pytest.mark.parametrize("source", REFUSED)
def test_what_has_two_cures_or_none_is_refused(program, source):
    assert_refused(program, source, REFUSED[source])


@pytest.mark.parametrize("use", ["x * scale", "F.linear(x, scale[None])", "x * scale[:]"])
@pytest.mark.parametrize(
    "write", ["scale.data.fill_(5)", "scale.data[0] = 5", "scale.data = scale * 5"]
)
def test_a_write_through_data_reaches_the_gradient_as_it_would_have(program, use, write):
    source = f"""
        x, scale = one.clone().requires_grad_(), stray(torch.ones(2))
        y = ({use}).sum()
        {write}
        y.backward()
        result = [x.grad]
        """
    assert_repaired(program, source)


def test_a_refused_write_has_the_cure_of_the_repair(program):
    broken = program("""
        scale = torch.ones(2)
        kept = scale.cpu()
        y = torch.ones(2).cuda() * scale
        scale += 1
        """)
    assert "refused a write" in str(error_of(broken.run))
    repair, refusal = broken.findings
    assert (refusal.site.line, refusal.action) == (broken.line("+="), "raised")
    assert refusal.hint == repair.hint != ""


@pytest.mark.parametrize(
    "back", ["{}.to('cuda:0')", "{}.cuda(0)", "{}.to(here)", "{}.to(here.device)"]
)
@pytest.mark.parametrize("replica", ["there", "computed", "weight.grad"])
def test_a_move_back_from_an_absent_gpu_is_a_copy(program, back, replica):
    names = program(f"""
        here, there = torch.ones(2).cuda(), torch.ones(2).to("cuda:63")
        computed, weight = there * 1, there.clone().requires_grad_()
        weight.sum().backward()
        {back.format(replica)}.zero_()
        replica = {replica}
        aliases = [replica.to("cuda:63"), replica.to(there.device), replica.float()]
        """).run()
    assert names["replica"].tolist() == [1, 1]
    assert all(alias is names["replica"] for alias in names["aliases"])


def test_what_is_made_while_an_absent_gpu_is_current_moves_back_as_a_copy(program):
    names = program("""
        with torch.cuda.device(63):
            there, here = torch.ones(1, device="cuda"), torch.ones(1, device="cuda:0")
        later = torch.ones(1).cuda()
        same = [tensor.to("cuda:0") is tensor for tensor in (there, here, later)]
        """).run()
    assert names["same"] == [False, True, True]


def test_a_checkpoint_from_an_absent_gpu_moves_back_as_a_copy(program):
    names = program("""
        import io
        from unittest import mock
        with mock.patch("torch.serialization.location_tag", return_value="cuda:63"):
            torch.save(torch.ones(2), file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()))
        loaded.to("cuda:0").zero_()
        """).run()
    assert names["loaded"].tolist() == [1, 1]


@pytest.mark.parametrize("keep", ["kept = model.state_dict(); run = model", "run = checkpointed"])
def test_layers_that_stay_are_surveyed_together(program, monkeypatch, keep):
    from _devguard.objects import module_state

    surveys, survey = [], module_state.Survey
    monkeypatch.setattr(module_state, "Survey", lambda *given: surveys.append(1) or survey(*given))
    names = program(f"""
        from torch.utils.checkpoint import checkpoint
        model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(30)])
        checkpointed = lambda x: checkpoint(model, x, use_reentrant=False)
        {keep}
        for _ in range(3): run(torch.ones(2).cuda()).sum().backward()
        """).run()
    assert names["model"][-1].weight.is_cpu
    assert 1 <= len(surveys) <= 3
