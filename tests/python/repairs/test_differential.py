"""A seeded sample of the differential test. `python -m differential --long N` runs more."""

import json
import sys
from pathlib import Path

from support import launch


def test_repairs_match_the_fixed_programs_and_few_are_refused():
    run = launch([sys.executable, "-m", "differential"], Path(__file__).parents[1])
    assert run.returncode == 0, run.stdout + run.stderr
    verdicts = json.loads(run.stdout.splitlines()[-1])
    repaired = verdicts["confirmed"] + verdicts.get("repaired", 0)
    assert verdicts["confirmed"] >= 0.7 * repaired
    assert repaired >= 0.7 * (repaired + verdicts["refused"])
    assert repaired >= 0.4 * sum(verdicts.values())
    assert verdicts["unharmed"] > 0
