"""What device-assert and memory-growth add to a correct step, beside torch's own switches.

Both rules can be switched off in a running process, so short turns with and without them alternate
in one. CUDA_LAUNCH_BLOCKING cannot, so it gets a process of its own, which is less exact.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import torch
import workloads
from spread import show_quartiles, time_turn

import devguard

TURN_SECONDS = 0.02
RULES = "device-assert,memory-growth"


def switch_to(variant):
    devguard.configure(summary="never", suppress=None if variant == "these rules" else RULES)
    recording = "all" if variant == "memory history" else None
    torch.cuda.memory._record_memory_history(recording, stacks="python", max_entries=10_000)


def turn(variant, step, calls):
    switch_to(variant)
    return time_turn(step, calls)


def compare(name, variants, seconds):
    """The time of a step without the rules, and each variant's ratios to the turns around it."""
    step = getattr(workloads, name)()
    calls = max(round(TURN_SECONDS / turn("these rules", step, 8)), 1)
    plain, ratios = [turn("", step, calls)], {variant: [] for variant in variants}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for variant in variants or [""]:
            own = turn(variant, step, calls)
            plain.append(turn("", step, calls))
            ratios.get(variant, []).append(own / statistics.mean(plain[-2:]))
    return statistics.median(plain), ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tokens", "tokens_from_gpu", "gpt2"])
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    if "CUDA_LAUNCH_BLOCKING" in os.environ:
        print(*(compare(name, [], 1)[0] for name in arguments.workloads))
        return
    blocking = subprocess.check_output(
        [sys.executable, *sys.argv], env=os.environ | {"CUDA_LAUNCH_BLOCKING": "1"}
    )
    for name, blocked in zip(arguments.workloads, map(float, blocking.split()), strict=True):
        plain, ratios = compare(name, ["these rules", "memory history"], arguments.seconds)
        print(f"{name}: {plain * 1e3:.2f} ms without the rules. Median (quartiles) of the turns:")
        for variant, values in ratios.items():
            show_quartiles(variant, values)
        print(f"  {'launch blocking':16} {blocked / plain:.2f}x", flush=True)


if __name__ == "__main__":
    main()
