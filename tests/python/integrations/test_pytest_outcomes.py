"""Errors that pytest records without raising them, its native TOML, and the plugin's files."""

import pytest
from test_pytest_plugin import run_pytest

from support import read_report

RECORDED_ERRORS = """
import unittest, pytest, torch
from library import mix
def swallow():
    try: mix()
    except RuntimeError: pass
def test_two_gpus(): assert torch.cuda.device_count() == 2
def test_subtest_fault(subtests):
    with subtests.test(): torch.ones(3).cuda() + torch.ones(3)
    with subtests.test(): pass
def test_subtest_graph(subtests):
    with subtests.test(): torch.cuda.CUDAGraph().raw_cuda_graph()
def test_skip_hides_fault():
    swallow(); pytest.skip("no GPU")
class Old(unittest.TestCase):
    def test_case_fault(self):
        with self.subTest(): torch.ones(4).cuda() + torch.ones(4)
    def test_case_graph(self): torch.cuda.CUDAGraph().raw_cuda_graph()
    def test_case_subtest_graph(self):
        with self.subTest(): torch.cuda.CUDAGraph().raw_cuda_graph()
    def test_case_swallowed(self): swallow()
    def test_case_expected(self):
        with self.subTest(), self.assertRaises(RuntimeError): mix()
    def test_case_skipped(self): self.skipTest("not today")
class Prepared(unittest.TestCase):
    def setUp(self): torch.cuda.CUDAGraph().raw_cuda_graph()
    def test_set_up_graph(self): pass
"""


@pytest.mark.simulated
@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs subtests and [tool.pytest]")
def test_subtests_test_cases_and_native_toml(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest]\ndevguard_simulate = 2")
    (tmp_path / "out.sarif").touch(0o600)
    run = run_pytest(tmp_path, RECORDED_ERRORS, "--devguard-sarif=out.sarif")
    assert run.failed == {"subtest_fault", "case_fault", "case_swallowed", "skip_hides_fault"}
    assert all("skipped" in parts for name, parts in run.cases.items() if "graph" in name)
    assert len(read_report(tmp_path / "out.sarif")["runs"][0]["results"]) == 3
    assert (tmp_path / "out.sarif").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("flag", ["report", "sarif", "baseline"])
def test_a_forgotten_name_does_not_cost_the_test_file(tmp_path, flag):
    flags = [
        f"--devguard-{flag}",
        "test_it.py",
        *["--devguard-update-baseline"] * (flag == "baseline"),
    ]
    run = run_pytest(tmp_path, RECORDED_ERRORS, *flags)
    assert (run.returncode, "it is a Python file" in run.stderr) == (4, True)
    assert (tmp_path / "test_it.py").read_text() == RECORDED_ERRORS
