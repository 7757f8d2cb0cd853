"""Parameters, buffers and optimizer state move once, and only when nothing is left behind."""

import pytest
import torch

import devguard

TRAIN = """
model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
model[3].weight = model[0].weight
before = list(model.parameters())
optimizer = torch.optim.SGD(before, lr=0.1, momentum=0.9)
def step(x):
    model(x).square().mean().backward()
    optimizer.step()
step(torch.randn(4, 3).to(start))
for _ in range(3):
    step(torch.randn(4, 3).cuda())
"""


def test_a_model_moves_once_with_its_gradients_and_optimizer(program):
    moved = TRAIN.replace("before =", "model.cuda(); before =")
    expected = program(moved, "fixed.py").run(start="cuda")["model"].state_dict()
    broken = program(TRAIN)
    names = broken.run(start="cpu")
    model = names["model"]
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-3, atol=1e-4)
    assert all(a is b for a, b in zip(model.parameters(), names["before"], strict=True))
    assert model[3].weight is model[0].weight
    assert all(state["momentum_buffer"].is_cuda for state in names["optimizer"].state.values())
    assert broken.finding.count == 1


def test_a_parameter_with_an_alias_stays_and_still_trains(program):
    names = program("""
        weight = nn.Parameter(torch.ones(2))
        alias = weight.detach()
        optimizer = torch.optim.SGD([weight], lr=1)
        for _ in range(2):
            optimizer.zero_grad()
            (torch.ones(2).cuda() * weight).sum().backward()
            optimizer.step()
        """).run()
    assert names["weight"].is_cpu
    assert names["alias"].tolist() == [-1, -1]


def test_a_parameter_in_a_live_graph_stays(program):
    names = program("""
        weight = nn.Parameter(torch.ones(2))
        penalty = weight.square().sum()
        ((torch.ones(2).cuda() * weight).sum() + penalty).backward()
        """).run()
    assert names["weight"].grad.tolist() == [3, 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pending_checkpoint_holds_back_only_its_own_model(program, reentrant):
    names = program(f"""
        from torch.utils.checkpoint import checkpoint
        used, other = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)
        x = torch.ones(2).cuda().requires_grad_()
        pending = checkpoint(used, x, use_reentrant={reentrant})
        (pending + used(x) + other(x)).sum().backward()
        """).run()
    assert (names["used"].weight.is_cpu, names["other"].weight.is_cuda) == (True, True)


def test_a_checkpointed_model_that_is_gone_holds_back_no_later_one(program):
    names = program("""
        from torch.utils.checkpoint import checkpoint
        x = torch.ones(2).cuda().requires_grad_()
        pending = checkpoint(torch.sin, x, use_reentrant=False)
        moved = []
        for _ in range(20):  # Python gives the new objects the addresses of the old.
            checkpoint(nn.Linear(2, 2), x, use_reentrant=False).sum().backward()
            layer = nn.Linear(2, 2)
            layer(x)
            moved.append(layer.weight.is_cuda)
            del layer
        """).run()
    assert all(names["moved"])


def test_a_part_that_is_kept_on_the_cpu_stays(program):
    names = program("""
        class Split(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.body = nn.Embedding(4, 2), nn.Linear(2, 2).cuda()
                self.head = nn.Linear(2, 1)
            def forward(self, ids):
                return self.head(self.body(self.table(ids).cuda()))
        model = Split()
        with torch.inference_mode():
            model(torch.tensor([0]))
        """).run()
    model = names["model"]
    assert (model.table.weight.is_cpu, model.head.weight.is_cuda) == (True, True)
    assert not model.head.weight.is_inference()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["foreach=False", "foreach=True", "fused=True"])
def test_optimizer_state_from_a_checkpoint_moves_once(program, kind, dtype):
    source = f"""
        import io
        model, file = nn.Linear(2, 2, dtype={dtype}), io.BytesIO()
        def train(optimizer, device):
            model(torch.ones(2, device=device, dtype={dtype})).square().sum().backward()
            optimizer.step()
        train(earlier := torch.optim.Adam(model.parameters(), {kind}), "cpu")
        torch.save(earlier.state_dict(), file)
        file.seek(0)
        optimizer = torch.optim.Adam(model.to(loaded_on).parameters(), {kind})
        optimizer.load_state_dict(torch.load(file))
        model.cuda()
        for _ in range(3):
            train(optimizer, "cuda")
        """
    expected = program(source, "fixed.py").run(loaded_on="cuda")
    broken = program(source)
    result = broken.run(loaded_on="cpu")
    torch.testing.assert_close(*(n["optimizer"].state_dict()["state"] for n in (result, expected)))
    torch.testing.assert_close(result["model"].weight, expected["model"].weight)
    assert broken.finding.count == 1


@pytest.mark.parametrize("update", ["mean.lerp_(p, 0.5)", "mean.data.mul_(0.5).add_(p, alpha=0.5)"])
def test_an_ema_copy_moves_once(program, update):
    broken = program(f"""
        import copy
        model = nn.Linear(2, 2)
        ema, start = copy.deepcopy(model), model.weight.detach().clone()
        model.cuda().requires_grad_(False).weight.zero_()
        with torch.no_grad():
            for _ in range(2):
                for mean, p in zip(ema.parameters(), model.parameters()):
                    {update}
        """)
    names = broken.run()
    assert torch.equal(names["ema"].weight, names["start"].cuda() / 4)
    assert broken.finding.count == 1


def test_a_buffer_that_the_caller_holds_stays_on_the_cpu(program):
    names = program("""
        model, mine = nn.Linear(2, 2), torch.ones(2)
        model.register_buffer("mean", mine)
        y = model(torch.ones(2).cuda()) - model.mean
        """).run()
    assert (names["model"].weight.is_cuda, names["mine"].is_cpu) == (True, True)


def test_a_move_is_undone_if_the_call_fails_anyway(program):
    model = torch.nn.Linear(2, 2)
    broken = program("F.linear(torch.ones(4, 2).double().cuda(), model.weight)")
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        broken.run(model=model)
    assert model.weight.is_cpu


@pytest.mark.parametrize("wrap", ["weight_norm", "spectral_norm"])
def test_a_weight_that_a_hook_derives_is_not_uploaded_stale(program, wrap):
    broken = program(f"""
        layer = nn.utils.{wrap}(nn.Linear(2, 2))
        layer(torch.ones(2))
        F.linear(torch.ones(2).cuda(), layer.cuda().weight)
        """)
    with pytest.raises(RuntimeError, match="device"):
        broken.run()
    assert "out of date" in broken.finding.outcome


LISTED = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.head = [nn.Linear(2, 2)], nn.Linear(2, 1)
    def forward(self, x):
        return self.head(self.stages[0](x))
model, x = Net().cuda(), torch.ones(2).cuda()
"""
OPTIMIZER = "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"


@pytest.mark.parametrize(
    "stages", ["[nn.Linear(2, 2)]", "[[nn.Linear(2, 2)]]", "[{0: nn.Linear(2, 2)}]"]
)
def test_layers_left_out_of_the_optimizer_are_refused(program, stages):
    source = LISTED.replace("[nn.Linear(2, 2)]", stages)
    source = source.replace("stages[0]", "stages[0][0]") if stages[1] != "n" else source
    broken = program(source + OPTIMIZER + "model(x)")
    with pytest.raises(RuntimeError, match="device"):
        broken.run()
    assert "would never train" in broken.finding.outcome


def test_layers_left_out_of_a_later_optimizer_are_refused_at_its_step(program):
    broken = program(LISTED + "model(x).backward()\n" + OPTIMIZER + "optimizer.step()")
    with pytest.raises(devguard.DeviceError, match=r"Net.stages\[0\].*nn.ModuleList"):
        broken.run()
