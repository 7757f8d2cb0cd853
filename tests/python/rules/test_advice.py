"""Each wasteful loop gets its rule and a hint that cures it. Deliberate patterns get nothing."""

import pytest

import devguard
from advice_cases import CURED, NAMED, QUIET, START
from renaming import renamed
from support import Program

pytestmark = pytest.mark.alone


@pytest.mark.parametrize("name", CURED)
def test_the_hint_cures_it_and_keeps_the_result(program, name):
    rule, hint, source = CURED[name]
    slow = program(START + source)
    with devguard.strict():
        before = slow.run()["result"]
    finding = slow.finding
    assert (finding.rule, finding.severity) == (rule, "advice")
    assert finding.count == (80 if name == "index used twice" else 40)
    assert finding.site.line == slow.line("# slow")
    assert finding.hint == hint or finding.hint.startswith(hint + "  #")
    assert {edit.safe for edit in finding.edits} == {False}
    assert slow.warnings == []
    fixed = slow.with_edits([finding])
    after = fixed.run()["result"]
    assert after == pytest.approx(before, rel=1e-5)
    assert type(after) is type(before)
    assert fixed.findings == []


@pytest.mark.parametrize("name", NAMED)
def test_without_a_known_cure_there_is_no_fix(program, name):
    rule, source = NAMED[name]
    slow = program(START + source)
    slow.run()
    assert (slow.finding.rule, slow.finding.site.line) == (rule, slow.line("# slow"))
    assert (slow.finding.hint, slow.finding.edit, slow.finding.edits) == ("", None, [])


@pytest.mark.parametrize("name", [*CURED, *NAMED, *QUIET])
def test_names_decide_nothing(program, name):
    source = QUIET.get(name) or (CURED | NAMED)[name][-1]
    named = program(START + source)
    # Without the dotted import, `torch` gets another name too.
    text = named.source.replace(
        "import torch.nn.functional as F", "from torch.nn import functional as F"
    )
    nameless = Program(named.path.with_stem("nameless"), renamed(text), "")
    assert "data" not in nameless.source.split() and "torch.randn" not in nameless.source
    named.run(), nameless.run()
    first, second = (
        [(f.rule, f.site.line, len(f.edits)) for f in each.findings] for each in (named, nameless)
    )
    assert first == second


def test_each_use_of_one_name_gets_its_own_conversions(program):
    slow = program(f"""{START}
total = len(data)
result = [f"{{total:d}}"]
for epoch in range(2):
    total = 0.0
    for x in data:
        total += x.sum().item()
    result.append(total)
    total = 0
    for x in data:
        total += (x > 0).sum().item()
    result.append(f"{{total:d}}")
""")
    before = slow.run()["result"]
    fixed = slow.with_edits(slow.findings)
    assert fixed.run()["result"] == before
    assert (len(slow.findings), fixed.findings) == (2, [])


def test_a_round_trip_that_is_written_to_stays_a_copy(program):
    slow = program(
        f"{START}for x in data:\n    y = x.cpu().to(device)\n    y += 1\nresult = data.sum().item()"
    )
    assert slow.run()["result"] == slow.with_edits([slow.finding]).run()["result"]


def test_a_printed_tensor_counts_as_logging(program):
    slow = program(START + "for x in data: print(x.sum())")
    slow.run()
    assert "only to log a value" in slow.finding.message


@pytest.mark.parametrize("name", QUIET)
def test_deliberate_patterns_stay_quiet(program, name):
    correct = program(START + QUIET[name])
    correct.run()
    assert correct.findings == []


def test_the_option_suppresses_it(program):
    slow = program(START + "for x in data[:32]: x.sum().item()")
    slow.run()
    assert slow.finding.count == 32
    devguard.configure(suppress="sync-in-loop:train.py")
    assert slow.findings == []


@pytest.mark.simulated
def test_the_simulators_summary_shows_untimed_advice(program):
    run = program(START + "for x in data: x.sum().item()").launch()
    assert "devguard: 1 finding (advice)" in run.stderr
    assert "sync-in-loop at train.py" in run.stderr


@pytest.mark.gpu
def test_a_loop_whose_pace_the_gpu_sets_hears_nothing(program):
    busy = program(START + """
total = 0.0
for x in data:
    x * 2, torch.cuda._sleep(40_000_000)
    total += x.sum().item()
""")  # fmt: skip
    assert busy.launch().stderr == ""
    busy.run()
    assert busy.findings == []


@pytest.mark.gpu
def test_it_is_ranked_by_the_time_lost_and_not_by_the_time_blocked(program):
    slow = program(START + """
import time
for x in data:
    x * 2, torch.cuda._sleep(60_000_000)
    x.sum().item()  # blocks longer
    time.sleep(0.004)
for x in data:
    x * 2, torch.cuda._sleep(30_000_000)
    x.sum().item()  # loses more
    time.sleep(0.012)
""")  # fmt: skip
    slow.run()
    first, second = slow.findings
    assert (first.site.line, second.site.line) == (slow.line("# loses"), slow.line("# blocks"))
    assert first.cost_seconds < second.cost_seconds
    assert f"sync-in-loop at train.py:{slow.line('# loses')}" in slow.launch().stderr
