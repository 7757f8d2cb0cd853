"""CUDA graphs behave alike on the simulated GPU and on a real one, where these run too."""

import pytest
import torch
from torch import nn


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        assert torch.cuda.is_current_stream_capturing()
        result = work()
    assert not torch.cuda.is_current_stream_capturing()
    return graph, result


def test_a_capture_changes_nothing_and_each_replay_does():
    count = torch.zeros(2, device="cuda")
    graph, total = capture(lambda: count.add_(1).sum())
    assert count.tolist() == [0, 0]
    graph.replay(), graph.replay()
    assert (count.tolist(), total.item()) == ([2, 2], 4)


def test_captured_training_equals_eager_training():
    def train(graphed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)
        batches, labels = torch.randn(4, 6, 4).cuda(), torch.randint(3, (6,)).cuda()
        x = batches[0].clone()

        def step():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.synchronize()
        run = capture(step)[0].replay if graphed else step
        for batch in batches:
            x.copy_(batch)
            run()
        return model[3].state_dict()

    torch.testing.assert_close(train(graphed=True), train(graphed=False))


def test_each_replay_draws_other_numbers():
    graph, noise = capture(lambda: torch.rand(4, device="cuda"))
    draws = [(graph.replay(), noise.tolist())[1] for _ in range(2)]
    assert draws[0] != draws[1]


def test_an_input_may_hold_garbage_in_the_capture():
    table, ids = torch.arange(6.0).view(3, 2).cuda(), torch.full((2,), 99).cuda()
    graph, rows = capture(lambda: nn.functional.embedding(ids, table))
    assert (ids.tolist(), table.sum().item()) == ([99, 99], 15)
    ids.fill_(2)
    graph.replay()
    assert rows.tolist() == [[4, 5], [4, 5]]


def test_pinned_memory_is_read_and_written_at_each_replay():
    source, target = torch.zeros(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = capture(lambda: target.copy_(source.cuda(non_blocking=True) + 1, non_blocking=True))
    assert target.tolist() == [0, 0]
    source.fill_(4)
    graph.replay(), torch.cuda.synchronize()
    assert target.tolist() == [5, 5]


@pytest.mark.filterwarnings("ignore:devguard")
def test_graphs_overwrite_each_other_only_in_a_shared_pool():
    x = torch.ones(256, device="cuda")
    first, _total = capture(lambda: (x * 2).sum())
    for pool, value in (None, 7), (first.pool(), 2):
        second, result = capture(lambda: x * 7, pool=pool)
        second.replay(), first.replay()
        assert result[0].item() == value


def test_a_graph_is_captured_once_and_before_its_replay():
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="preceding successful capture"):
        torch.cuda.CUDAGraph().replay()
    graph, _ = capture(lambda: x + 1)
    with pytest.raises(RuntimeError, match="already owns"), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
