"""A seeded sample of the differential test. `python -m differential --long N` runs more."""

import json
import sys
from pathlib import Path

from support import launch


def test_repairs_match_the_hand_fixed_programs_and_few_are_refused():
    run = launch([sys.executable, "-m", "differential"], Path(__file__).parents[1])
    assert run.returncode == 0, run.stdout + run.stderr
    verdicts = json.loads(run.stdout.splitlines()[-1])
    assert verdicts["repaired"] >= 0.9 * (verdicts["repaired"] + verdicts.get("refused", 0))
    assert verdicts["repaired"] >= 0.5 * sum(verdicts.values())
    assert verdicts["unharmed"] > 0
