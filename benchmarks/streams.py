"""What the watch for races adds to steps that are fed by a prefetcher, beside torch's sanitizer.

The watch can be switched off in a running process, so short turns with and without it alternate in
one. overhead.py has what the rest of devguard adds. TORCH_CUDA_SANITIZER=1 cannot be switched off,
so it gets a process of its own, which is less exact.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import workloads
from spread import show_quartiles, time_turn

import devguard

RULES = "stream-race,async-race"
TURN_SECONDS = 0.02
WORKLOADS = ["prefetched_step", "prefetched_resnet50", "prefetched_resnet50_large"]
STEPS_BEFORE_REST = {"prefetched_step": 5000, "prefetched_resnet50": 350}


def turn(step, calls, suppress=None):
    devguard.configure(summary="never", suppress=suppress)
    return time_turn(step, calls)


def compare(step, seconds, wakes):
    """The time of a step without the watch, and the ratios of the turns with it."""
    calls = max(round(TURN_SECONDS / turn(step, 4)), 1)

    def next_turn(suppress):
        # New code wakes the watch. It also makes other rules look again, so both sides get it.
        if wakes:
            exec("torch.cuda.Stream()")
        return turn(step, calls, suppress)

    plain, ratios = [next_turn(RULES)], []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or len(ratios) < 3:
        own = next_turn(None)
        plain.append(next_turn(RULES))
        ratios.append(own / statistics.mean(plain[-2:]))
    return statistics.median(plain), ratios


def follow_memory(steps):
    """In strict mode, which never rests."""
    devguard.configure(mode="strict", summary="never")
    batches, total = workloads.prefetch(torch.ones(8)), torch.zeros(8, device="cuda")
    for step in range(1, steps + 1):
        total += next(batches)
        if step in (steps // 10, steps):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print(f"{pages * os.sysconf('SC_PAGESIZE') / 1e6:.1f} MB resident after {step} steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--memory", type=int, metavar="STEPS", help="follow the memory instead")
    arguments = parser.parse_args()
    if arguments.memory:
        return follow_memory(arguments.memory)
    if "TORCH_CUDA_SANITIZER" in os.environ:
        return print(turn(getattr(workloads, arguments.workloads[0])(), 40, RULES))
    for name in arguments.workloads:
        step = getattr(workloads, name)()
        plain, ratios = compare(step, arguments.seconds, wakes=True)
        print(f"{name}: {plain * 1e3:.2f} ms without the watch. Median (quartiles) of the turns:")
        show_quartiles("watched", ratios)
        if name in STEPS_BEFORE_REST:
            turn(step, STEPS_BEFORE_REST[name])
            show_quartiles("resting", compare(step, arguments.seconds, wakes=False)[1])
        if name != "prefetched_step":
            continue
        environment = os.environ | {"TORCH_CUDA_SANITIZER": "1", "DEVGUARD_MODE": "off"}
        other = subprocess.check_output([sys.executable, __file__, name], env=environment)
        print(f"  {'sanitizer':16} {float(other) / plain:.1f}x", flush=True)
    assert not [f for f in devguard.report().findings if f.rule in RULES]
    return None


if __name__ == "__main__":
    main()
