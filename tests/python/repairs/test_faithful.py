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
