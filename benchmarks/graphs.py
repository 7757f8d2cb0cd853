"""What the checks of CUDA graphs add to a replay and to a capture.

A graph that is captured while the rules are suppressed is not checked, so short turns with a
checked and an unchecked one alternate in one process. Only the host's time for a replay counts,
since the GPU's would hide it. Before devguard is imported, the same is timed under stock torch.
"""

import argparse
import inspect
import statistics
import time

import torch
import workloads
from spread import show_quartiles
from torch import nn

RULES = "stale-graph,graph-capture"
REPLAYS_PER_TURN = 50


class Joiner(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.parts = nn.ParameterList(torch.ones(1, device="cuda") for _ in range(inputs))

    @torch.no_grad()
    def forward(self):
        return torch.cat(list(self.parts))


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        graph.result = work()
    return graph


def replay_turn(graph):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPLAYS_PER_TURN):
        graph.replay()
    return (time.perf_counter() - start) / REPLAYS_PER_TURN * 1e6


def replay_times(graphs, seconds):
    """The mean for each, in µs, so that the rare full checks count."""
    deadline, turns = time.monotonic() + seconds, []
    while time.monotonic() < deadline:
        turns.append([replay_turn(graph) for graph in graphs])
    return [statistics.mean(column) for column in zip(*turns[1:], strict=True)]


def training_step(model, batch):
    optimizer = torch.optim.Adam(model.cuda().parameters(), capturable=True)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize(), step(), torch.cuda.synchronize()
    return step


def capture_turn(step):
    start = time.perf_counter()
    graph = capture(step)
    seconds = time.perf_counter() - start
    del graph
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    seconds = parser.parse_args().seconds
    joiners = [Joiner(inputs) for inputs in (1, 30, 1000)]
    stock = [replay_times([capture(joiner)], seconds / 3)[0] for joiner in joiners]
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True)
    steps = {
        "four layers": training_step(workloads._small_model(), torch.ones(32, 64).cuda()),
        "transformer": training_step(
            nn.TransformerEncoder(layer, 6), torch.ones(4, 64, 256).cuda()
        ),
    }

    import devguard

    def checked(is_checked, work):
        devguard.configure(summary="never", suppress=None if is_checked else RULES)
        return work()

    has_peer = "check_input_liveness" in inspect.signature(torch.cuda.graph.__init__).parameters
    for joiner, plain in zip(joiners, stock, strict=True):
        graphs = [checked(False, lambda j=joiner: capture(j))]
        graphs += [capture(joiner, check_input_liveness=True)] if has_peer else []
        graphs += [checked(True, lambda j=joiner: capture(j))]
        unchecked, *peer, own = replay_times(graphs, seconds)
        print(
            f"replay, {len(joiner.parts)} inputs: stock {plain:.2f} us, unchecked {unchecked:.2f}"
        )
        print(f"  {'checked':16} {own - unchecked:+.2f} us", flush=True)
        for other in peer:
            print(f"  {'input liveness':16} {other - unchecked:+.2f} us", flush=True)
    for name, step in steps.items():
        deadline, turns = time.monotonic() + seconds, []
        while time.monotonic() < deadline or len(turns) < 4:
            turns.append([checked(on, lambda s=step: capture_turn(s)) for on in (False, True)])
        print(f"capture of {name}: {statistics.median(t[0] for t in turns) * 1e3:.2f} ms unchecked")
        show_quartiles("checked", [own / plain for plain, own in turns[1:]])
    assert not [f for f in devguard.report().findings if f.rule in RULES]


if __name__ == "__main__":
    main()
