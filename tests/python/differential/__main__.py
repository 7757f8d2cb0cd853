"""Compares programs under the guard with the same ones on stock torch.

A program that works on stock torch must give the same results. One that does not must give those of
its hand-fixed version and of the version with the printed Fix applied, or be refused with the reason.
"""

import argparse
import collections
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import devguard
from _devguard import _native
from differential.faults import FAULTS
from differential.harness import CROSSED, Case, run

MAX_FIXES = 4  # A Fix may bring the program's next fault to light.
BATCH = 500  # Programs for one reference process.
# "repaired" agrees with the hand-fixed program, and "confirmed" with the printed Fix as well.
GOOD = ("confirmed", "repaired", "refused", "unharmed", "invalid")


def difference(case, result, expected, parts=("seen", "values", "random", "aliases")):
    if "error" in result:
        return result["error"]
    if "seen" in parts and result["seen"] != expected["seen"]:
        return f"watchers saw {result['seen']}, not {expected['seen']}"
    tolerance = 0.06 if "autocast" in case.contexts else 1e-3
    for part in sorted(result.keys() & (set(parts) - {"seen"})):
        try:
            torch.testing.assert_close(
                result[part], expected[part], rtol=tolerance, atol=tolerance, equal_nan=True
            )
        except AssertionError as error:
            return f"{part}: {' '.join(str(error).split())}"
    return ""


def run_guarded(source, fixed, path):
    with devguard.record() as report:
        result = run(source, fixed, path)
    assert not report.unavailable, (source, report.unavailable)
    gc.collect(1)
    return result, [finding for finding in report.findings if finding.severity != "advice"]


def with_printed_fix(source, findings, path):
    """The result once the edits have cured the program. None if they do not."""
    for number in range(MAX_FIXES):
        patches = (finding.edits for finding in findings)
        edits = next((p for p in patches if {edit.file for edit in p} == {str(path)}), None)
        if edits is None:
            break
        source = _native.apply_edits(source, edits)
        path = path.with_suffix(f".{number}.py")
        result, findings = run_guarded(source, False, path)
        if not findings and "error" not in result:
            return result
    return None


def judge(case, stock_fixed, stock_broken, path):
    fails_in_fallback = "error" in stock_broken and "fallback" in stock_broken["seen"]
    if "error" in stock_fixed or fails_in_fallback:
        return "invalid", ""
    if case.fault == "race" and "fallback" in stock_fixed["seen"]:
        return "invalid", ""  # The reader fails for another reason, before it has read anything.
    result, findings = run_guarded(case.source(True), True, path.with_suffix(".fixed.py"))
    if detail := difference(case, result, stock_fixed) or "".join(f.message for f in findings):
        return "harmed", detail
    result, findings = run_guarded(case.source(False), False, path)
    # On stock torch a race gives either result.
    if "error" not in stock_broken and case.fault != "race":
        detail = difference(case, result, stock_broken)
        return "harmed" if detail else "unharmed", detail
    error = result.get("error", "")
    if "Not migrated" in error and "also failed" not in error:
        is_checkpointed = all("checkpoint" in context for context in case.contexts)
        must_repair = is_checkpointed and not FAULTS[case.fault].may_refuse
        return "not repaired" if must_repair else "refused", error.rpartition("Not migrated")[2]
    detail = difference(case, result, stock_fixed)
    # A race that goes unnoticed is usually won, and always on the simulator.
    if case.fault == "race" and not findings:
        detail = detail or "the race was not found"
    if detail:
        return "failed" if error else "wrong", detail
    if FAULTS[case.fault].fix_may_differ:
        return "repaired", ""
    cured = with_printed_fix(case.source(False), findings, path)
    if cured is None:
        return "repaired", ""
    # The edit's own calls are visible to watchers.
    detail = difference(case, result, cured, ("values", "random"))
    return "unlike its Fix" if detail else "confirmed", detail and f"{findings[0].hint}: {detail}"


def compare(seeds, folder, verbose):
    """The reference runs in a process with the mode off, which hooks nothing."""
    stock = folder / "stock.pt"
    command = [sys.executable, "-m", "differential", "--reference", stock, "--seeds", *seeds]
    subprocess.run(list(map(str, command)), env=os.environ | {"DEVGUARD_MODE": "off"}, check=True)
    for seed, references in zip(seeds, torch.load(stock), strict=True):
        case = Case.from_seed(seed)
        path = folder / f"{seed}.py"
        verdict, detail = judge(case, *references, path) if references else ("invalid", "")
        if verdict not in GOOD or (verbose and verdict == "refused"):
            print(f"{verdict}: seed {seed}, {case}: {detail[:600]}", flush=True)
        yield verdict


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", type=int, metavar="N", help="all pairs, and N nested programs")
    parser.add_argument("--sample", type=int, default=400, help="otherwise a seeded choice")
    parser.add_argument("--seeds", type=int, nargs="+", help="or only these")
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--verbose", action="store_true", help="also list the refusals")
    parser.add_argument("--reference", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    devguard.configure(summary="never")
    torch.set_num_threads(1)
    # Stock torch's fused scripts hide their operators from modes.
    torch._C._jit_set_texpr_fuser_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    seeds = arguments.seeds or random.Random(0).sample(range(2 * CROSSED), arguments.sample)
    if arguments.long is not None:
        seeds = range(CROSSED + arguments.long)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.reference:
            cases = map(Case.from_seed, seeds)
            results = [
                [run(c.source(fixed), fixed, folder / "p.py") for fixed in (True, False)]
                if c.is_comparable
                else None
                for c in cases
            ]
            return torch.save(results, arguments.reference)
        index, count = map(int, arguments.shard.split("/"))
        seeds = list(seeds)[index::count]
        verdicts = collections.Counter()
        for start in range(0, len(seeds), BATCH):
            verdicts.update(compare(seeds[start : start + BATCH], folder, arguments.verbose))
    print(json.dumps(verdicts))
    return int(not set(verdicts) <= set(GOOD))


sys.exit(main())
