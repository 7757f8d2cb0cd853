"""`devguard fix --speed` keeps the advice that changes no result and measurably saves time."""

from _devguard.fix import speed
from support import COMMAND, launch

# A sleep in a hook stands in for the time that a check costs, so that no machine's speed matters.
PROGRAM = """
import time
from torch.distributions import Categorical, constraints

check = constraints.real_vector.check
constraints.real_vector.check = lambda value: time.sleep({delay}) or check(value)
policy = nn.Linear(4, 2).cuda()
optimizer = torch.optim.SGD(policy.parameters(), 0.1)
for state in torch.randn(40, 8, 4).cuda():
    loss = -Categorical(logits=policy(state)).entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {more}
"""


def fix(script, *flags):
    return launch([*COMMAND, "fix", "--speed", *flags, script.path.name], script.path.parent)


def test_it_keeps_a_gain_and_gives_its_spread(program):
    script = program(PROGRAM.format(delay=0.03, more=""))
    run = fix(script, "--write")
    assert run.returncode == 0, run.stderr
    assert "+torch.distributions.Distribution.set_default_validate_args(False)" in run.stdout
    assert "set_default_validate_args" in script.path.read_text()
    assert "alternating pairs of runs, timed from the first optimizer step" in run.stderr
    assert "40 losses equal those of the original run" in run.stderr


def test_it_keeps_gains_that_stand_out_from_the_noise_only_together(program):
    source = PROGRAM.format(delay=0, more="state[torch.arange(8)]")
    # The program sets its own clock. Its time is steady with no edit and with both, but not with one.
    script = program(f"""
import pathlib, time
now = 0
time.perf_counter = lambda: now
{source}
edits = pathlib.Path(__file__).read_text().count("(8, dev" + "ice=") + (not Categorical._validate_args)
now = 4 - edits
if edits == 1:
    pathlib.Path("rounds").open("a").write("x")
    now = [8, 1, 3][len(pathlib.Path("rounds").read_text()) % 3]
""")
    run = fix(script)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("2 such edits together give 2.00x (2.00 to 2.00)") == 2, run.stderr
    assert "speed-up 2.00x" in run.stderr
    assert "set_default_validate_args(False)" in run.stdout
    assert "torch.arange(8, device=" in run.stdout


def test_a_group_that_fails_in_the_end_leaves_the_clear_winner():
    # A wins, B loses, and C and D win as a group. Without B, that gain is gone in the noise.
    seconds = {"": [10] * 3, "A": [8] * 3, "AB": [9] * 3, "ABC": [9.5, 7.5, 8.5], "ABCD": [8] * 3}
    seconds["ACD"] = [7, 11, 9]

    class Recorded(speed.SpeedSearch):
        def __init__(self):
            self.outcome = speed.Outcome("", [speed.Candidate([name]) for name in "ABCD"])

        def _version(self, chosen):
            return "".join(one.findings[0] for one in chosen)

        def _objection(self, chosen):
            return ""

        def _time(self, choices):
            return [seconds[self._version(chosen)] for chosen in choices]

    outcome = Recorded().improve()
    assert (outcome.version, outcome.kept) == ("A", outcome.candidates[:1])
    assert (
        outcome.candidates[0].verdict == speed.describe(outcome.speedup) == "1.25x (1.25 to 1.25)"
    )
    assert outcome.candidates[3].verdict.startswith("no measurable gain in the end")


def test_it_drops_an_edit_that_slows_the_program_down(program):
    more = "time.sleep(0.02 * (not Categorical._validate_args))"
    run = fix(program(PROGRAM.format(delay=0, more=more)))
    assert (run.returncode, run.stdout) == (0, "")
    assert "dropped the edit for sync-in-loop at train.py:10: no measurable gain" in run.stderr


def test_it_drops_an_edit_that_changes_a_result_without_timing_it(program):
    more = "policy.weight.data *= 1 + Categorical._validate_args / 10"
    run = fix(program(PROGRAM.format(delay=0.03, more=more)))
    assert (run.returncode, run.stdout) == (0, "")
    assert "loss number 2 differs from that of the original run" in run.stderr
    assert "timed" not in run.stderr


def test_without_advice_it_times_nothing(program):
    run = fix(program("torch.ones(2).cuda().sum().item()"))
    assert (run.returncode, run.stdout) == (0, "")
    assert "nothing to time" in run.stderr


def test_it_cannot_work_from_a_report(tmp_path):
    run = launch([*COMMAND, "fix", "--speed", "--from", "report.json"], tmp_path)
    assert run.returncode == 2
    assert "--speed has to run the program" in run.stderr
