"""The sweep over torch's OpInfo table: all of it on a real GPU, a seeded part on the simulator."""

import collections
import sys

import pytest

from support import REAL_GPU, ROOT, launch, read_report

SHARDS = 4 if REAL_GPU else 1


@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_refusal_is_repaired_faithfully(tmp_path, shard):
    part = ["--shard", f"{shard}/{SHARDS}"] if REAL_GPU else ["--sample", "250"]
    sweep = ROOT / "tests/python/operator_sweep.py"
    run = launch([sys.executable, sweep, *part, "--out", "verdicts.json"], tmp_path)
    assert run.returncode == 0, run.stderr
    print(run.stdout)
    counts = collections.Counter(read_report(tmp_path / "verdicts.json").values())
    refusals = counts.total() - counts["legal"]
    assert counts["wrong"] == counts["false finding"] == 0, run.stdout
    assert counts["repaired"] >= 0.99 * refusals > 200, run.stdout
