"""What needs no GPU: the simulator's speed on a ResNet-18 step, and the merging of reports."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torchvision.models import resnet18

import devguard

RECORDED = Path(__file__).parents[1] / "tests/python/data/report.json"


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def training_step(device):
    model, images = resnet18().to(device), torch.randn(8, 3, 112, 112, device=device)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        optimizer.zero_grad()
        model(images).square().mean().backward()
        optimizer.step()

    return step


def simulator():
    devguard.configure(simulate=1, summary="never")
    plain, simulated = training_step("cpu"), training_step("cuda")
    ratios = [timed(simulated) / timed(plain) for _ in range(12)][2:]
    low, middle, high = statistics.quantiles(ratios)
    print(
        f"Simulated ResNet-18 step against the CPU: {middle:.2f}x (quartiles {low:.2f} "
        f"and {high:.2f})"
    )


def merging(count):
    report = json.loads(RECORDED.read_text())
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(count):
            report["processes"][0]["rank"] = rank
            for finding in report["findings"]:
                finding["witnesses"][0] |= {"rank": rank, "process": f"rank {rank}"}
            Path(folder, f"{rank}.json").write_text(json.dumps(report))
        command = [
            sys.executable,
            "-m",
            "_devguard",
            "report",
            *(f"{n}.json" for n in range(count)),
        ]
        seconds = timed(
            lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True)
        )
    print(f"Merging {count:,} reports: {seconds:.2f} s")


if __name__ == "__main__":
    simulator()
    merging(1000)
    merging(10_000)
