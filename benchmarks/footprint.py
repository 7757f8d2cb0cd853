"""Measures what the preload adds to start-up time and to memory. Needs no GPU."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from _devguard.commands.main import LIBRARY

PRELOAD = {"LD_PRELOAD": str(LIBRARY)}

# torch's own import varies by more than devguard adds, so devguard's share is timed directly.
ARMING = """
import time, torch
start = time.perf_counter()
from _devguard.startup import arming
arming.start()
print(time.perf_counter() - start)
"""

STEPS = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
x, recent = torch.ones(8, device=device), [None] * 1000
for step in range(1, 1_000_001):
    recent[step % 1000] = (x + x).relu()
    if step % 100 == 0:
        recent[step % 1000][0].item()
    if step in (100_000, 1_000_000):
        print(int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6)
"""


def run(command, extra=None):
    environment = {**os.environ, **(extra or {}), "DEVGUARD_SUMMARY": "never"}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, cwd=Path(__file__).parent
    )


def numbers(process):
    return [float(word) for word in process.communicate()[0].split()]


def added(command, runs):
    differences = []
    for _ in range(runs):
        seconds = []
        for extra in (None, PRELOAD):
            start = time.perf_counter()
            run(command, extra).communicate()
            seconds.append(time.perf_counter() - start)
        differences.append(seconds[1] - seconds[0])
    return differences


def show(name, seconds):
    low, middle, high = (value * 1000 for value in statistics.quantiles(seconds))
    print(f"  {name:22} {middle:6.2f} ms (quartiles {low:.2f} and {high:.2f})", flush=True)


def main():
    run([sys.executable, "-c", "import torch"], PRELOAD).communicate()  # May compile.
    print("Start-up time added")
    show("shell command", added(["/bin/true"], 200))
    show("Python without torch", added([sys.executable, "-c", "pass"], 40))
    show("import torch", [numbers(run([sys.executable, "-c", ARMING]))[0] for _ in range(5)])

    # One after the other: two processes that take turns on a GPU wait for each other.
    stock, guarded = (numbers(run([sys.executable, "-c", STEPS], e)) for e in (None, PRELOAD))
    print("Resident memory added")
    for steps, without, with_guard in zip(("100,000", "1,000,000"), stock, guarded, strict=True):
        print(f"  {steps + ' steps':22} {with_guard - without:6.1f} MB ({with_guard:.1f} in all)")


if __name__ == "__main__":
    main()
