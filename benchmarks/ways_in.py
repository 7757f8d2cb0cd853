"""Each way to use devguard but the preload, at a usual size and at ten times that. Needs no GPU."""

import argparse
import contextlib
import functools
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from spread import time_turn

RECORDED = Path(__file__).parents[1] / "tests/python/data/report.json"
DEVGUARD = [sys.executable, "-m", "_devguard"]
# Without a GPU, the plain side runs on the CPU and devguard's side on the simulator.
START = "import torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'\n"
OPERATOR = "assert (torch.ones(4).to(device) + {}).sum() > 0"
TRAINING = """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range({steps}):
    x, y = torch.randn(32, 64).cuda(), torch.randint(10, (32,)){move}
    loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(loss.item())
"""


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def seconds_of(*command, **variables):
    """Leaves what it has printed in log.txt."""
    with open("log.txt", "w") as log:
        options = {"env": os.environ | variables, "stdout": log, "stderr": log}
        return timed(lambda: subprocess.run(command, check=True, **options))


def against(guarded, plain):
    return f"{guarded:.1f} s against {plain:.1f} s, {guarded / plain:.2f}x"


def notebook(cells):
    import nbclient
    from nbformat.v4 import new_code_cell, new_notebook

    def run(start):
        sources = [start, *map(OPERATOR.format, range(cells))]
        return timed(lambda: nbclient.execute(new_notebook(cells=[*map(new_code_cell, sources)])))

    return against(
        run("import devguard\ndevguard.configure(simulate='auto')\n" + START), run(START)
    )


def pytest(tests):
    bodies = (f"def test_{n}():\n    {OPERATOR.format(n)}\n" for n in range(tests))
    Path("test_many.py").write_text(START + "".join(bodies))
    command = [sys.executable, "-B", "-m", "pytest", "-q"]
    guarded, plain = seconds_of(*command, "--devguard"), seconds_of(*command)
    return f"{against(guarded, plain)}, {(guarded - plain) / tests * 1e3:.2f} ms for each test"


def fix(steps):
    """Its runs include the start of Python and torch, as the plain one does."""
    Path("broken.py").write_text(TRAINING.format(steps=steps, move=""))
    Path("mended.py").write_text(TRAINING.format(steps=steps, move=".cuda()"))
    whole = seconds_of(*DEVGUARD, "fix", "broken.py", DEVGUARD_SIMULATE="auto")
    runs = Path("log.txt").read_text().count("devguard: run ")
    plain = seconds_of(*DEVGUARD, "run", "--mode", "off", "mended.py", DEVGUARD_SIMULATE="auto")
    return f"on average, each of its {runs} runs takes {against(whole / runs, plain)}"


def page(findings):
    lines = ["import torch", "x = torch.ones(2).cuda()", *["x.numpy()"] * findings]
    Path("faulty.py").write_text("\n".join(lines))
    seconds_of(*DEVGUARD, "run", "--report", "report.json", "faulty.py", DEVGUARD_SIMULATE="auto")
    return f"{seconds_of(*DEVGUARD, 'report', 'report.json', '--html', 'report.html'):.2f} s"


def merging(ranks):
    report = json.loads(RECORDED.read_text())
    for rank in range(ranks):
        report["processes"][0]["rank"] = rank
        for finding in report["findings"]:
            finding["witnesses"][0] |= {"rank": rank, "process": f"rank {rank}"}
        Path(f"{rank}.json").write_text(json.dumps(report))
    return f"{seconds_of(*DEVGUARD, 'report', *(f'{n}.json' for n in range(ranks))):.2f} s"


@functools.cache
def training_step(device, width):
    """Four layers, on a batch as long as they are wide. Only the simulated one has devguard."""
    import torch
    from torch import nn

    if device == "cuda":
        importlib.import_module("devguard").configure(simulate=1, summary="never")
    torch.set_num_threads(1)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    model, batch = nn.Sequential(*layers).to(device), torch.randn(width, width, device=device)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def training_turn(device, width):
    return time_turn(training_step(device, width), max(512 // width, 1))


def simulator(width):
    with ProcessPoolExecutor(1) as simulated, ProcessPoolExecutor(1) as plain:
        low, middle, high = statistics.quantiles(
            simulated.submit(training_turn, "cuda", width).result()
            / plain.submit(training_turn, "cpu", width).result()
            for _ in range(100)
        )
    return f"{middle:.2f}x (quartiles {low:.2f} and {high:.2f})"


WAYS = {
    "notebook": (notebook, 100, "cells"),
    "pytest": (pytest, 1000, "tests"),
    "fix": (fix, 300, "steps"),
    "page": (page, 100, "findings"),
    "merging": (merging, 1000, "ranks"),
    "simulator": (simulator, 64, "columns"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=list(WAYS), help=", ".join(WAYS))
    for name in parser.parse_args().ways:
        measure, usual, unit = WAYS[name]
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                print(f"{name}, {size:,} {unit}: {measure(size)}", flush=True)


if __name__ == "__main__":
    main()
