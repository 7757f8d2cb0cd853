"""Applies devguard's hint to each slow example, and sets the predicted saving beside the real one.

Each round predicts from a run with the timeline, and then times both versions without it.
"""

import ctypes
import runpy
import statistics
import tempfile
from pathlib import Path

import devguard
from _devguard import _native

EXAMPLES = sorted((Path(__file__).parents[1] / "examples/slow").glob("*.py"))
ROUNDS = 7
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def steady_the_heap():
    """Left to itself, glibc makes large CPU tensors several times as dear in some runs."""
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)


def timed(program):
    return runpy.run_path(str(program))["seconds"]


def top_finding(example, folder):
    devguard.configure(timeline=folder / "trace.json")
    with devguard.record() as report:
        timed(example)
    devguard.configure(timeline=None)
    return report.findings[0]


def compare(example, folder):
    fixed, finding = folder / example.name, top_finding(example, folder)
    if not finding.edits:
        raise SystemExit(f"{example.name}: its top finding, {finding.rule}, has no edit to apply")
    fixed.write_text(_native.apply_edits(example.read_text(), finding.edits))
    timed(fixed)  # Loads its kernels.
    rounds = []
    for _ in range(ROUNDS):
        predicted, slow = top_finding(example, folder).saving_seconds, timed(example)
        rounds.append((slow, predicted, slow - timed(fixed)))
    slow, predicted, measured = map(statistics.median, zip(*rounds, strict=True))
    figures = "".join(f"{value * 1000:9.0f} ms" for value in (slow, predicted, measured))
    savings = sorted(saving * 1000 for *_, saving in rounds)
    print(
        f"{example.stem:20}{finding.rule:18}{figures} ({savings[0]:.0f} to {savings[-1]:.0f})"
        f"  {predicted / measured - 1:+.0%}",
        flush=True,
    )


if __name__ == "__main__":
    steady_the_heap()
    devguard.configure(summary="never")
    print(f"{'example':20}{'rule':18}{'as written':>12}{'predicted':>12}{'measured':>12}")
    with tempfile.TemporaryDirectory() as name:
        for example in EXAMPLES:
            compare(example, Path(name))
