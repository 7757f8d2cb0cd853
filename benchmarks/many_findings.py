"""The time for a file of 10,000 faulty lines, with a report file. It needs no GPU."""

import argparse
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

START = """
import warnings, torch
warnings.simplefilter("ignore")
gpu, cpu, device = torch.ones(2).cuda(), torch.ones(2), "cuda"
"""
LINES = {
    "mixed operands": "y{n} = gpu + cpu",
    "host reads": "y = gpu.numpy()",
    "layers left behind": "layer = torch.nn.Linear(2, 2); y = layer(gpu)",
    "races": "y = gpu.to('cpu', non_blocking=True).sum()",
    "absent GPUs": "y = cpu.to('cuda:63')",
}
INSIDE_A_FUNCTION = "def main():\n    try:\n{}\n    except KeyError:\n        pass\nmain()"


def seconds(body):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "faulty.py").write_text(START + body)
        command = [sys.executable, "-m", "_devguard", "run", "--report", "report.json", "faulty.py"]
        variables = os.environ | {"DEVGUARD_SIMULATE": "auto", "DEVGUARD_SUMMARY": "never"}
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=variables, check=True)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000)
    count = parser.parse_args().lines
    for name, line in LINES.items():
        body = "\n".join(line.format(n=n) for n in range(count))
        nested = INSIDE_A_FUNCTION.format(textwrap.indent(body, " " * 8))
        print(f"{name}: {seconds(body):.1f} s, and {seconds(nested):.1f} s inside a function's try")


if __name__ == "__main__":
    main()
