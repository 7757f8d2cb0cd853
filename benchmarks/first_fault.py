"""From `pip install` of a wheel to the first repaired fault, with no compiler and no cache.

Usage: first_fault.py WHEEL, in an environment that has torch and may lose its devguard.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

PIP = [sys.executable, "-m", "pip", "--quiet"]
FAULT = "import devguard, torch; assert (torch.ones(2, device='cuda') + torch.ones(2)).is_cuda"


def timed(command, **variables):
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
    return time.perf_counter() - start


def once(wheel):
    # torch needs jinja2 itself.
    timed([*PIP, "uninstall", "--yes", "torch-devguard", "nvidia-ml-py", "pyelftools"])
    stock = timed([sys.executable, "-c", "import torch"])
    install = timed([*PIP, "install", wheel])
    with tempfile.TemporaryDirectory() as empty:
        variables = {"PATH": empty, "CXX": "", "DEVGUARD_CACHE": empty, "DEVGUARD_SIMULATE": "auto"}
        run = timed([sys.executable, "-c", FAULT], **variables)
    return install, run - stock, install + run - stock


if __name__ == "__main__":
    rounds = [once(sys.argv[1]) for _ in range(5)]
    names = "pip install", "The first run, beyond torch's import", "Together"
    for name, seconds in zip(names, zip(*rounds, strict=True), strict=True):
        low, middle, high = min(seconds), statistics.median(seconds), max(seconds)
        print(f"{name}: {middle:.2f} s ({low:.2f} to {high:.2f})")
