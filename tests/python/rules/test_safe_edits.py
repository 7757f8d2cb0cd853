"""Only a proved edit is marked safe, and every output says so of the others."""

import json

import pytest

import devguard
from hint_cases import NET
from sample_report import loaded, sample
from support import notes

WARNING = "This edit is unsafe"
UNSAFE = "torch.ones(2).cuda() + torch.ones(2)"
SAFE = 'é = torch.FloatTensor([1, 2], device="cuda")'


def sarif_results(report, folder):
    return json.loads(report.native.sarif(bytes(folder)))["runs"][0]["results"]


def edits_of(finding):
    return [edit for patch in [finding.edits, *finding.alternatives] for edit in patch]


def test_an_unsafe_edit_says_so_in_every_output(program, tmp_path):
    broken = program(UNSAFE)
    with devguard.record() as repaired:
        broken.run()
    assert WARNING in broken.warnings[0]
    assert WARNING in str(repaired)
    assert "Unsafe edit" in repaired.to_html()
    assert "Unsafe edit" in repaired._repr_html_()
    (result,) = sarif_results(repaired, tmp_path)
    assert "Fix (unsafe): " in result["message"]["text"]
    assert "fixes" not in result

    devguard.configure(mode="observe")
    with devguard.record() as observed, pytest.raises(RuntimeError) as raised:
        broken.run()
    assert WARNING in notes(raised.value)
    assert "observed 1 time  Fix (unsafe): " in str(observed)


def test_a_safe_edit_has_no_warning_and_sarif_carries_it_in_characters(program, tmp_path):
    broken = program(SAFE)
    with devguard.record() as report:
        broken.run()
    assert "unsafe" not in (broken.warnings[0] + str(report)).replace(str(tmp_path), "")
    assert "Safe edit" in report.to_html()
    (result,) = sarif_results(report, tmp_path)
    removal, addition = result["fixes"][0]["artifactChanges"][0]["replacements"]
    assert removal["deletedRegion"] == {
        "startLine": 2,
        "startColumn": SAFE.index(", device") + 1,
        "endLine": 2,
        "endColumn": len(SAFE),
    }
    assert addition["insertedContent"]["text"] == '.to("cuda")'


def test_the_marks_of_an_older_report_are_kept_but_not_trusted(tmp_path):
    content = sample(tmp_path)
    assert "fixes" in sarif_results(loaded(content), tmp_path)[0]
    for finding in content["findings"]:
        for edit in finding["edits"]:
            edit.pop("proved", None)
    older = loaded(content)
    saved_again = json.loads(older.to_json())
    assert saved_again["findings"][0]["edits"][0]["safe"]
    for report in older, loaded(saved_again):
        assert not any(edit.safe for finding in report.findings for edit in finding.edits)
        assert not any("fixes" in result for result in sarif_results(report, tmp_path))
        assert "Safe edit" not in report.to_html()


def test_the_safe_edit_of_a_constructor_suits_every_device(program):
    broken = program("""
        def make(device):
            return torch.FloatTensor([1, 2], device=device)
        made = [make(device) for device in (None, "cpu", "cuda")]
        """)
    broken.run()
    assert {edit.safe for edit in broken.finding.edits} == {True}
    with devguard.strict():
        made = broken.with_edits([broken.finding]).run()["made"]
    assert [(t.is_cuda, t.tolist()) for t in made] == [(False, [1, 2])] * 2 + [(True, [1, 2])]


def test_a_constructor_that_a_caller_chooses_gets_no_safe_edit(program):
    # With the edit, make(torch.randn) would draw other numbers.
    broken = program('make = lambda factory: factory(2, device="cuda")\nmake(torch.Tensor)')
    broken.run()
    assert {edit.safe for edit in broken.finding.edits} == {False}


@pytest.mark.parametrize(
    ("read", "is_safe"),
    [(".tolist()", True), ("\nhost.tolist()", False)],
    ids=["a blocking copy", "synchronize() needs a gpu"],
)
def test_the_cures_of_a_race(program, read, is_safe):
    racing = program(f'host = torch.ones(2).cuda().to("cpu", non_blocking=True){read}')
    racing.run()
    assert [edit.safe for edit in racing.finding.edits] == [is_safe]


def test_a_move_that_also_casts_is_not_dropped_from_a_forked_worker(program):
    run = program("""
        import devguard, os
        torch.ones(1).cuda()
        if os.fork() == 0:
            for move in [
                lambda x: x.to("cuda", non_blocking=True),
                lambda x: x.to("cuda", torch.half),
                lambda x: x.to("cuda", dtype=torch.half),
            ]:
                try:
                    move(torch.ones(1))
                except RuntimeError as error:
                    print("Fix, " in error.__notes__[0], flush=True)
            os._exit(0)
        os.wait()
        """).launch()
    assert run.stdout.split() == ["True", "False", "False"], run.stderr


def test_a_hidden_teacher_is_moved_and_stays_hidden(program):
    broken = program("""
        class Distiller(nn.Module):
            def __init__(self, teacher):
                super().__init__()
                self.student, self.dropout = nn.Linear(2, 2), nn.Dropout()
                self.teacher = [teacher]
            def forward(self, x):
                with torch.no_grad():
                    target = self.teacher[0](x)
                return self.student(x) - target
        teacher = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
        model = Distiller(teacher).cuda().train()
        model(torch.ones(4, 2).cuda())
        """)
    broken.run()
    assert not any("ModuleList" in edit.text for edit in edits_of(broken.finding))
    with devguard.strict():
        names = broken.with_edits([broken.finding]).run()
    assert not names["teacher"].training
    assert list(names["model"].state_dict()) == ["student.weight", "student.bias"]


def test_a_list_that_also_holds_a_function_gets_no_edit(program):
    broken = program(
        NET.format(member="self.steps = [nn.Linear(3, 1), F.relu]", result="self.steps[0](x)")
    )
    broken.run()
    assert "plain list" in broken.finding.message
    assert edits_of(broken.finding) == []


@pytest.mark.parametrize(
    ("body", "is_safe"),
    [
        ("y = torch.relu(x)\n    return y + torch.ones(2)", True),
        ("return x + torch.ones(2)", False),  # Another caller may pass a number.
        ("y = torch.relu(x)\n    return y + torch.linspace(0, 1, 2)", False),  # A GPU rounds it.
        ("y = torch.relu(x)\n    one = torch.ones(2)\n    return y + one", False),
        ("return torch.relu(x).numpy()", True),
        ("return x.numpy()", False),
    ],
)
def test_the_history_proves_an_edit_for_a_tensor_that_nothing_else_can_see(program, body, is_safe):
    broken = program(f"def f(x):\n    {body}\nf(torch.ones(2))\nf(torch.ones(2).cuda())")
    broken.run()
    assert {edit.safe for edit in broken.finding.edits} == {is_safe}
    with devguard.strict():
        broken.with_edits(broken.findings).run()
