"""The C++ example under the installed preload. `make test` builds and installs both."""

import pytest

from support import ROOT, launch, read_report

EXAMPLE = ROOT / "build/native/mixed_devices"
PRELOAD = ROOT / "build/native/install/lib/libdevguard.so"
SOURCE = (ROOT / "examples/mixed_devices.cc").read_text().splitlines()

pytestmark = pytest.mark.skipif(not PRELOAD.exists(), reason="run `make cpp` first")


def test_it_is_repaired_at_a_symbolised_site(tmp_path):
    run = launch([EXAMPLE], tmp_path, LD_PRELOAD=PRELOAD, DEVGUARD_REPORT="report.json")
    assert (run.returncode, run.stdout) == (0, "sum 22, can add 0\n"), run.stderr
    (finding,) = read_report(tmp_path / "report.json")["findings"]
    site = finding["site"]
    assert (site["file"].rpartition("/")[2], site["function"]) == ("mixed_devices.cc", "main")
    assert SOURCE[site["line"] - 1].strip() == "signal.add_(ramp);"
    assert (finding["action"], finding["count"]) == ("migrated", 3)
    assert run.stderr.count("devguard: mixed-devices at") == 1


def test_strict_mode_prints_the_finding_and_lets_the_error_fly(tmp_path):
    run = launch([EXAMPLE], tmp_path, LD_PRELOAD=PRELOAD, DEVGUARD_MODE="strict")
    assert run.returncode != 0
    assert "devguard: mixed-devices at" in run.stderr
    assert "c10::Error" in run.stderr
