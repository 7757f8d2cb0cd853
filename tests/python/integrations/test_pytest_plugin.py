"""Each test runs a real pytest on a small project."""

import json
import sys
from xml.etree import ElementTree

import pytest

from support import COMMAND, REAL_GPU, ROOT, launch, read_report

LIBRARY_CODE = """
import torch
def mix():
    return torch.ones(2, device="cuda") + torch.ones(2)
"""
SUITE = """
import threading, pytest, torch
from library import mix
assert torch.cuda.is_available()
def test_clean(devguard_report):
    torch.ones(2).cuda()
    assert [row.kind for row in devguard_report.transfers] == ["h2d", "sync"]
def test_fault(): mix()
def test_same_fault_swallowed():
    try: mix()
    except Exception: pass
def test_fault_in_thread():
    thread = threading.Thread(target=mix)
    thread.start(); thread.join()
def test_expected():
    with pytest.raises(RuntimeError): mix()
def test_race(): torch.ones(2).cuda().to("cpu", non_blocking=True).sum()
@pytest.mark.devguard(allow="async-race")
def test_allowed(): test_race()
@pytest.mark.devguard(mode="migrate")
def test_migrated(devguard_report):
    assert mix().is_cuda and len(devguard_report.findings) == 1
@pytest.mark.devguard(syncs=0)
def test_budget(): torch.ones(2).cuda()
@pytest.mark.devguard(sync=0)
def test_misspelt(): pass
def test_graph(): torch.cuda.CUDAGraph().raw_cuda_graph()
"""
FAILING = {"fault", "same_fault_swallowed", "fault_in_thread", "race", "budget", "misspelt"}


def run_pytest(folder, suite, *flags, library=LIBRARY_CODE):
    (folder / "library.py").write_text(library)
    (folder / "test_it.py").write_text(suite)
    command = [
        sys.executable,
        "-B",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--junitxml=junit.xml",
    ]
    run = launch([*command, *flags], folder, DEVGUARD_SIMULATE=None)
    cases = ElementTree.parse(folder / "junit.xml").iter("testcase") if run.returncode < 2 else []
    run.cases = {case.get("name")[5:]: {part.tag: part.text for part in case} for case in cases}
    run.failed = {name for name, parts in run.cases.items() if parts.keys() & {"failure", "error"}}
    return run


@pytest.mark.parametrize(
    "flags", [["--devguard"], ["-o", "devguard=true", "-n", "2"]], ids=" ".join
)
def test_each_fault_fails_its_own_test_with_the_hint(tmp_path, flags):
    run = run_pytest(tmp_path, SUITE, *flags)
    assert (run.returncode, run.failed) == (1, FAILING), run.stdout
    for name in ("fault", "same_fault_swallowed", "fault_in_thread"):
        assert "Fix, library.py:4" in run.cases[name]["failure"]
        assert "This edit is unsafe" in run.cases[name]["failure"]
    assert ("skipped" in run.cases["graph"]) != REAL_GPU
    summary = run.stdout.partition("= devguard =")[2]
    assert "mixed-devices  raised 3 times" in summary
    assert "async-race" in summary


SHOWN_ONCE = """
import pytest, torch
from library import mix
def test_fault(): mix()
@pytest.mark.devguard(mode="migrate")
def test_migrated(): torch.ones(2).cuda().numpy()
def test_close(): torch.testing.assert_close(torch.ones(2).cuda(), torch.ones(2))
"""


@pytest.mark.parametrize(
    "flags", [[], ["-n", "2"], ["--tb=no", "--disable-warnings"]], ids=" ".join
)
def test_each_finding_is_spelt_out_once(tmp_path, flags):
    # Without -rN, pytest repeats whole messages in its short summary when CI is set.
    run = run_pytest(tmp_path, SHOWN_ONCE, "--devguard", "-rN", *flags)
    for heading in ("mixed-devices at library.py:4", "host-read at test_it.py:6"):
        assert run.stdout.count(heading) == 1, run.stdout
    assert "\ndevguard: 2 findings\n" in run.stdout
    # An assertion about devices is the test's own business.
    assert "attribute 'device' do not match" in run.cases["close"]["failure"]
    assert "devguard" not in run.cases["close"]["failure"]


@pytest.mark.simulated
def test_a_loader_workers_finding_reaches_the_summary(tmp_path):
    run = run_pytest(tmp_path, """
import pytest, torch
from library import mix
@pytest.mark.devguard(mode="migrate")
def test_it():
    list(torch.utils.data.DataLoader([1, 2], num_workers=2, collate_fn=lambda _: mix().cpu()))
""")  # fmt: skip
    assert run.stdout.count("devguard: mixed-devices at library.py:4") == 1, run.stdout
    assert "migrated 2 times" in run.stdout


@pytest.mark.parametrize("seconds", [0.1, 100])
def test_advice_is_volunteered_only_if_it_is_a_notable_share_of_the_tests(tmp_path, seconds):
    # The simulator times nothing, so the test takes on the findings of a run on a real GPU.
    (tmp_path / "conftest.py").write_text(f"""
import pathlib, pytest
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_logreport(report):
    if report.when == "call":
        report.devguard = [pathlib.Path({str(ROOT / "tests/python/data/report.json")!r}).read_text()]
        report.duration = {seconds}
""")
    run = run_pytest(tmp_path, "def test_it(): pass", library="")
    assert "devguard: 3 findings (2 of them advice)" in run.stdout
    assert ("devguard: sync-in-loop at" in run.stdout) == (seconds < 1)


@pytest.mark.simulated
@pytest.mark.parametrize("flags", [[], ["-n", "1"]], ids=" ".join)
def test_skips_and_failures_point_at_the_test(tmp_path, flags):
    run = run_pytest(tmp_path, """import pytest, torch
from library import mix
def test_graph(): torch.cuda.CUDAGraph().raw_cuda_graph()
@pytest.fixture
def graph(): torch.cuda.CUDAGraph().raw_cuda_graph()
def test_fixture(graph): pass
@pytest.mark.devguard(syncs=0)
def test_budget(): torch.ones(2).cuda()
def test_swallowed():
    try: mix()
    except Exception: pass
""", "--devguard", "-rs", "--tb=line", *flags)  # fmt: skip
    for place in ("[1] test_it.py:3: ", "[1] test_it.py:6: ", "test_it.py:7: ", "test_it.py:9: "):
        assert place in run.stdout, run.stdout
    assert "_devguard" not in run.stdout + run.cases["budget"]["failure"]


def test_the_marker_needs_no_flag_and_leaves_other_tests_alone(tmp_path):
    run = run_pytest(tmp_path, """
import sys, pytest
from library import mix
def test_nothing_is_armed():
    assert not sys.modules["_devguard.startup.arming"].has_started()
@pytest.mark.devguard(mode="migrate")
def test_marked(): assert mix().is_cuda
def test_unmarked():
    with pytest.raises(RuntimeError) as raised: mix()
    assert not hasattr(raised.value, "__notes__")
""")  # fmt: skip
    assert run.returncode == 0, run.stdout


def test_installing_arms_nothing(tmp_path):
    suite = (
        "import sys\ndef test_it(): assert not {'torch', '_devguard._native'} & set(sys.modules)"
    )
    assert run_pytest(tmp_path, suite, library="").returncode == 0


def test_a_baseline_survives_edits_and_fails_only_what_is_new(tmp_path):
    suite = """
import pytest
from library import *
def test_old(): assert mix().is_cuda
def test_expected():
    with pytest.raises(RuntimeError): mix()
"""
    known = ["--devguard-baseline", "known.json"]
    run = run_pytest(tmp_path, suite, *known, "--devguard-update-baseline")
    assert run.returncode == 0, run.stdout
    baseline = tmp_path / "known.json"
    assert [row["file"] for row in read_report(baseline)["findings"]] == ["library.py"]
    baseline.write_text(baseline.read_text().replace("\n", "\r\n"), "utf-8-sig")

    edited = "\n\n" + LIBRARY_CODE.replace(
        '"cuda") + torch.ones(2)', "'cuda')+torch.ones(2)  # old"
    )
    suite += "def test_new(): torch.ones(1).cuda().numpy()"
    outputs = ["--devguard-sarif", "out.sarif", "--devguard-report", "out.json"]
    run = run_pytest(tmp_path, suite, *known, *outputs, library=edited)
    assert run.failed == {"new"}, run.stdout
    (new,) = read_report(tmp_path / "out.sarif")["runs"][0]["results"]
    assert new["ruleId"] == "host-read"
    assert read_report(tmp_path / "out.json")["findings"][0]["known"]


def test_sarif_paths_start_at_the_repository_when_the_rootdir_is_below_it(tmp_path):
    (tmp_path / ".git").mkdir()
    (project := tmp_path / "packages/model").mkdir(parents=True)
    (project / "pytest.ini").touch()
    run_pytest(project, "from library import mix\ndef test_it(): mix()", "--devguard-sarif=out")
    (result,) = read_report(project / "out")["runs"][0]["results"]
    location = result["locations"][0]["physicalLocation"]["artifactLocation"]
    assert location == {"uri": "packages/model/library.py"}


def test_a_damaged_baseline_stops_the_run_at_once(tmp_path):
    (tmp_path / "known.json").write_text('{"baseline": 1, "findings": [')
    run = run_pytest(tmp_path, "", "--devguard-baseline=known.json")
    assert (run.returncode, "cannot read the baseline" in run.stderr) == (4, True)


def test_sarif_follows_its_schema(tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    schemas = list((ROOT / "build/sources/sarif").glob("sarif-*.json"))
    if not schemas:
        pytest.skip("`make test` fetches the schema")
    content = read_report(ROOT / "tests/python/data/report.json")
    content["findings"][0] |= {
        "site": {"file": str(tmp_path / "a b#é.py"), "line": 1},
    }
    edit = {"file": "a.py", "line": 1, "end_line": 1, "text": "x", "safe": True, "proved": True}
    content["findings"][0]["edits"] = [edit]
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert launch([*COMMAND, "report", "a.json", "--sarif", "a.sarif"], tmp_path).returncode == 0
    sarif = read_report(tmp_path / "a.sarif")
    jsonschema.validate(sarif, json.loads(schemas[0].read_bytes()))
    assert "a%20b%23%C3%A9.py" in json.dumps(sarif)
    assert "fixes" in sarif["runs"][0]["results"][0]


def test_unittest_classes_can_be_strict(program):
    run = program("""
        import unittest, devguard
        def mix(): torch.ones(2).cuda() + torch.ones(2)
        @devguard.strict()
        class Tests(unittest.TestCase):
            def test_fault(self): mix()
            def test_swallowed(self):
                try: mix()
                except RuntimeError: pass
            def test_expected(self):
                with self.assertRaises(RuntimeError): mix()
        unittest.main()
        """).launch(preload=False)
    assert "Ran 3 tests" in run.stderr
    assert "FAILED (errors=2)" in run.stderr
