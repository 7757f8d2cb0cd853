"""`devguard fix --speed` keeps the advice that changes no result and measurably saves time."""

import itertools

import pytest

from _devguard.fix import speed
from support import fix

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


def speed_up(script, *flags):
    return fix(script.path.parent, "--speed", *flags, script.path.name)


def test_it_keeps_a_gain_and_gives_its_spread(program):
    script = program(PROGRAM.format(delay=0.03, more=""))
    run = speed_up(script, "--write")
    assert run.returncode == 0, run.stderr
    assert "+torch.distributions.Distribution.set_default_validate_args(False)" in run.stdout
    assert "set_default_validate_args" in script.path.read_text()
    assert "alternating pairs of runs, timed from the first optimizer step" in run.stderr
    assert "40 losses equal those of the original run" in run.stderr


def outcome_of(edits, first_times, later_times):
    class Recorded(speed.SpeedSearch):
        def __init__(self):
            self.outcome = speed.Outcome("", [speed.Candidate([name]) for name in edits])
            self.rounds = itertools.chain([first_times], itertools.repeat(later_times))

        def _version(self, chosen):
            return "".join(one.findings[0] for one in chosen)

        def _objection(self, chosen):
            return ""

        def _time(self, choices):
            seconds = next(self.rounds)
            return [seconds[self._version(chosen)] for chosen in choices]

    return Recorded().improve()


@pytest.mark.parametrize(("again", "kept"), [([2] * 3, "AB"), ([4.1, 3.9, 4], "")])
def test_gains_that_stand_out_only_together_have_to_do_so_again(again, kept):
    first = {"": [4] * 3, "A": [8, 1, 3], "AB": [2] * 3}
    outcome = outcome_of("AB", first, {"": [4] * 3, "AB": again})
    assert outcome.version == kept
    said = "2 such edits together give 2.00x" if kept else "also not in a group"
    assert all(said in candidate.verdict for candidate in outcome.candidates)


def test_a_group_that_fails_in_the_end_leaves_the_clear_winner():
    # A wins, B loses, and C and D win as a group. Without B, that gain is gone in the noise.
    seconds = {"": [10] * 3, "A": [8] * 3, "AB": [9] * 3, "ABC": [9.5, 7.5, 8.5], "ABCD": [8] * 3}
    outcome = outcome_of("ABCD", seconds, seconds | {"ACD": [7, 11, 9]})
    assert (outcome.version, outcome.kept) == ("A", outcome.candidates[:1])
    assert (
        outcome.candidates[0].verdict == speed.describe(outcome.speedup) == "1.25x (1.25 to 1.25)"
    )
    assert outcome.candidates[3].verdict.startswith("no measurable gain")


def test_a_total_that_stays_on_the_gpu_is_proved_by_what_is_printed(program):
    script = program("""
        total = 0.0
        for row in torch.arange(80.0).view(40, 2).cuda():
            total += row.sum().item()
        print(total / 40)
        """)
    run = speed_up(script)
    assert "to see whether the results depend on it" in run.stderr
    assert "timed, with 1 edit" in run.stderr


def test_it_drops_an_edit_that_slows_the_program_down(program):
    more = "time.sleep(0.02 * (not Categorical._validate_args))"
    run = speed_up(program(PROGRAM.format(delay=0, more=more)))
    assert (run.returncode, run.stdout) == (0, "")
    assert "dropped the edit for sync-in-loop at train.py:10: no measurable gain" in run.stderr


def test_it_drops_an_edit_that_changes_a_result_without_timing_it(program):
    more = "policy.weight.data *= 1 + Categorical._validate_args / 10"
    run = speed_up(program(PROGRAM.format(delay=0.03, more=more)))
    assert (run.returncode, run.stdout) == (0, "")
    assert "loss number 2 at train.py:12 is -0." in run.stderr
    assert "timed" not in run.stderr


def test_without_advice_it_times_nothing(program):
    run = speed_up(program("torch.ones(2).cuda().sum().item()"))
    assert (run.returncode, run.stdout) == (0, "")
    assert "nothing to time" in run.stderr


def test_it_cannot_work_from_a_report(tmp_path):
    run = fix(tmp_path, "--speed", "--from", "report.json")
    assert run.returncode == 2
    assert "--speed has to run the program" in run.stderr
