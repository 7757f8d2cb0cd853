"""What the differential test's small programs do not reach: copies, aliases and other threads."""

import pytest
import torch


@pytest.mark.parametrize("move", ["x.to('cuda:63')", "x.cuda(63)", "x.pin_memory()"])
def test_a_call_that_would_have_copied_still_does(program, move):
    x = torch.ones(2).cuda()
    program(f"for _ in range(2): {move}.zero_()").run(x=x)
    assert x.tolist() == [1, 1]


def test_a_gradient_that_is_a_view_stays_tied_to_it(program):
    names = program("""
        flat, p = torch.zeros(4), nn.Parameter(torch.ones(2).cuda())
        p.grad = flat[2:]
        (p * 3).sum().backward()
        after_backward = flat.tolist()
        flat.mul_(2)
        torch.optim.SGD([p], lr=1).step()
        """).run()
    assert (names["after_backward"], names["p"].tolist()) == ([0, 0, 3, 3], [-5, -5])


def test_a_gradient_in_numpys_memory_cannot_be_tied(program):
    broken = program("nn.Parameter(torch.ones(2).cuda()).grad = torch.from_numpy(np.zeros(2, 'f'))")
    with pytest.raises(RuntimeError):
        broken.run()
    assert "cannot see every write" in broken.finding.outcome


def test_a_repair_keeps_another_threads_writes(program):
    names = program("""
        import threading
        table, row, one = torch.zeros(2, 5000), torch.tensor([0]).cuda(), torch.ones(1, 5000).cuda()
        def on_host():
            for _ in range(300): table[1] += 1
        (other := threading.Thread(target=on_host)).start()
        for _ in range(300): table.index_add_(0, row, one)
        other.join()
        """).run()
    assert names["table"].unique().tolist() == [300]


def test_statistics_that_are_only_read_are_not_written(program):
    mean, variance = torch.zeros(2), torch.ones(2)
    program("F.batch_norm(torch.ones(3, 2).cuda(), mean, variance)").run(
        mean=mean, variance=variance
    )
    assert (mean._version, variance._version) == (0, 0)


def test_a_reader_that_races_runs_once(program):
    names = program("""
        norm = nn.BatchNorm1d(2, momentum=0.5)
        norm(torch.ones(3, 2).cuda().to("cpu", non_blocking=True))
        """).run()
    assert names["norm"].running_mean.tolist() == [0.5, 0.5]


TRAINING = """
from torch.utils.checkpoint import checkpoint
model = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 1, bias=False))
nn.init.zeros_(model[1].weight)
def step(value, run=model):
    model.zero_grad()
    run(torch.full((2, 1), value).cuda()).sum().backward()
    with torch.no_grad(): model[1].weight -= 1
"""


@pytest.mark.parametrize("copy", ["cpu()", "to('cpu')"])
def test_a_snapshot_of_state_that_stays_on_the_cpu_is_a_copy(program, copy):
    source = f"""
run = lambda x: checkpoint(model, x, use_reentrant=False)
step(1.0, run)
best = {{name: value.{copy} for name, value in model.state_dict().items()}}
step(2.0, run)
"""
    best = program(TRAINING + source).run()["best"]
    assert (best["1.weight"].item(), best["0.running_mean"].item()) == (-1, 1)


def test_an_earlier_snapshot_that_training_would_change_stops_the_repair(program):
    source = "start = {name: value.cpu() for name, value in model.state_dict().items()}\nstep(1.0)"
    broken = program(TRAINING + source)
    with pytest.raises(RuntimeError):
        broken.run()
    assert "keeps the result of .cpu()" in broken.finding.outcome


def test_a_snapshot_of_a_running_total_is_a_copy(program):
    names = program("""
        history = []
        for epoch in range(2):
            total = torch.zeros(1)
            for _ in range(2):
                total += torch.ones(1).cuda()
                history.append(total.cpu().numpy())
        other = torch.zeros(1)
        """).run()
    assert [value.item() for value in names["history"]] == [1, 2, 1, 2]
    assert names["other"].cpu() is names["other"]


def test_one_gradient_for_two_parameters_is_refused(program):
    first = program("""
        p, q, shared = *(nn.Parameter(torch.ones(1).cuda()) for _ in range(2)), torch.zeros(1)
        for _ in range(2): p.grad = shared
        """)
    names = first.run()
    assert (first.finding.action, first.finding.count) == ("migrated", 2)
    second = program("q.grad = shared", "second.py")
    with pytest.raises(RuntimeError):
        second.run(**names)
    assert "share memory" in second.finding.outcome


def test_a_hook_reads_a_tied_gradient_as_it_is_now(program):
    names = program("""
        p, gradient, seen = nn.Parameter(torch.ones(1).cuda()), torch.zeros(1), []
        p.grad = gradient
        p.register_post_accumulate_grad_hook(lambda p: seen.append(gradient.item()))
        (p * 2).sum().backward()
        """).run()
    assert names["seen"] == [2]


@pytest.mark.simulated
def test_checkpointing_replays_the_random_numbers_of_any_gpu(program):
    run = program("""
        from torch.utils.checkpoint import checkpoint
        def gradient(device, reentrant):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 16), nn.Dropout()).to("cuda:1")
            x = torch.ones(5, 4, device=device, requires_grad=True)
            checkpoint(model, x, use_reentrant=reentrant).sum().backward()
            return model[0].weight.grad.tolist()
        for reentrant in False, True:
            assert gradient("cuda:1", reentrant) == gradient("cpu", reentrant) == gradient("cuda:0", reentrant)
        """).launch(DEVGUARD_SIMULATE=2)
    assert run.returncode == 0, run.stderr


def test_a_fault_under_a_running_decorator_is_explained(program):
    broken = program("""
        def run(function): return function()
        @run
        def main():
            layer = nn.Linear(4, 1)
            layer(torch.ones(4).cuda())
        """)
    broken.run()
    assert broken.finding.edit is not None
