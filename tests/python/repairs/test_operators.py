"""The sweep over torch's OpInfo table: all of it on a real GPU, a seeded part on the simulator."""

import collections
import sys

import pytest
import torch

from _devguard import torch_versions
from support import REAL_GPU, ROOT, launch, read_report

SHARDS = 8 if REAL_GPU else 1
SWEEP = ROOT / "tests/python/operator_sweep.py"
# Made on a real GPU by: python tests/python/operator_sweep.py --out tests/python/data/verdicts.json
RECORDED = ROOT / "tests/python/data/verdicts.json"
RECORDED_TORCH = "2.11."


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_refusal_is_repaired_faithfully(tmp_path, shard):
    whole = REAL_GPU or torch.__version__.startswith(RECORDED_TORCH)
    part = ["--shard", f"{shard}/{SHARDS}"] if whole else ["--sample", "150"]
    run = launch([sys.executable, SWEEP, *part, "--out", "verdicts.json"], tmp_path)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    verdicts = read_report(tmp_path / "verdicts.json")
    counts = collections.Counter(verdicts.values())
    refusals = counts.total() - counts["legal"]
    if torch_versions.is_before(torch.__version__, "2.7.0"):
        # A repair of these would return the wrong tensor, so devguard lets them raise.
        refusals -= sum(
            "hfft" in name and " out " in name and verdict == "raised"
            for name, verdict in verdicts.items()
        )
    assert counts["wrong"] == counts["false finding"] == 0, run.stdout
    assert counts["repaired"] >= 0.99 * refusals > 100, run.stdout
    if REAL_GPU or not whole:
        return
    real = {name: verdict == "legal" for name, verdict in read_report(RECORDED).items()}
    legal = {name: verdict == "legal" for name, verdict in verdicts.items()}
    differing = sorted(name for name in real if legal.get(name) != real[name])
    print(len(real), "real verdicts, and the simulator differs in or cannot run", differing)
    assert [name for name in differing if name in legal and real[name]] == []
    assert len(differing) <= 0.01 * len(real)
