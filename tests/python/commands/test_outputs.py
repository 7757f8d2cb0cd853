"""Outputs lose no file, keep their file's permissions, and stay where the run began."""

import json
import os
import stat
import sys

import pytest

import devguard
from _devguard.commands import main
from _devguard.reports import files
from support import COMMAND, ROOT, launch, read_report

REPORT = (ROOT / "tests/python/data/report.json").read_text()
OUTPUTS = {
    "report": REPORT,
    "timeline": '[\n{"name":"process_name","tid":0,"args":{"name":"main","epoch_us":1}}\n]\n',
    "baseline": '{"baseline": 1, "findings": []}',
    "sarif": '{"$schema": "https://json.schemastore.org/sarif-2.1.0.json"}',
    "page": "<!doctype html><title>devguard report</title>",
}
OTHERS = {
    "train.py": "import torch",
    "__init__.py": "",
    "train": "import torch",
    "run.json": "#!/bin/sh",
    "notes.ipynb": '{"cells": []}',
    "data.csv": "1,2",
}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `devguard` in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["devguard", *words])
        return main.main()

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("kind", OUTPUTS)
def test_an_output_replaces_no_program_and_no_other_kind_of_output(tmp_path, kind):
    kept = OTHERS | {f"{other}.json": text for other, text in OUTPUTS.items() if other != kind}
    for name, text in kept.items():
        (tmp_path / name).write_text(text)
    suffix = ".html" if kind == "page" else ".json"
    (tmp_path / f"link{suffix}").symlink_to("train.py")
    os.link(tmp_path / "train.py", tmp_path / f"twin{suffix}")
    for name in [*kept, f"link{suffix}", f"twin{suffix}"]:
        with pytest.raises(devguard.OptionError, match="a name of its own"):
            files.check({kind: tmp_path / name})
        with pytest.raises(devguard.OptionError, match="a name of its own"):
            files.write(kind, tmp_path / name, "{}")
    assert {name: (tmp_path / name).read_text() for name in kept} == kept

    for name, text in {"earlier": OUTPUTS[kind], "empty": "", f"half{suffix}": "{"}.items():
        (tmp_path / name).write_text(text)
        files.write(kind, tmp_path / name, "{}")
        assert (tmp_path / name).read_text() == "{}\n"


@pytest.mark.parametrize("option", ["report", "timeline"])
def test_configure_refuses_a_program(program, option):
    with pytest.raises(devguard.OptionError, match="it is a Python file"):
        devguard.configure(**{option: program("pass").path})


@pytest.mark.parametrize("flag", ["--html", "--json", "--sarif", "--baseline", "--timeline"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_forgotten_name_does_not_cost_the_first_report(command, tmp_path, flag, encoding):
    for name in "rank0.json", "rank1.json":
        (tmp_path / name).write_text(REPORT, encoding)
    assert command("report", flag, "rank0.json", "rank1.json") == 2
    assert (tmp_path / "rank0.json").read_text(encoding) == REPORT


def test_two_outputs_cannot_share_a_file(command, tmp_path):
    (tmp_path / "a.json").write_text(REPORT)
    assert command("report", "a.json", "--json", "out.json", "--sarif", "./out.json") == 2
    assert not (tmp_path / "out.json").exists()


def test_converting_again_keeps_each_files_owner_mode_and_link(command, tmp_path):
    (tmp_path / "trace.json").write_text(OUTPUTS["timeline"])
    (tmp_path / "a.json").write_text(REPORT)
    names = ["html", "json", "sarif", "baseline", "timeline"]
    owner = (4321, 4322) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for name in names:
        (tmp_path / name).touch(0o600)
        os.chown(tmp_path / name, *owner)
        (tmp_path / f"to-{name}").symlink_to(name)
    for _ in range(2):
        assert command("report", "a.json", *(f"--{name}=to-{name}" for name in names)) == 0
    for name in names:
        status = (tmp_path / name).stat()
        assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o600)
        assert status.st_size > 0 and (tmp_path / f"to-{name}").is_symlink()


WANDERER = """
import os, subprocess, sys
os.chdir(sys.argv[1])
import devguard
devguard.configure(timeline="trace.json")
import torch
torch.ones(2).cuda() + torch.ones(2)
if len(sys.argv) > 2:
    subprocess.run([sys.executable, __file__, "."], cwd=sys.argv[2], check=True)
"""


@pytest.mark.parametrize("source", ["flag", "file", "environment"])
def test_every_process_writes_where_the_run_began_and_as_privately(tmp_path, source):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    for folder in project / "runs", elsewhere:
        folder.mkdir(parents=True)
    (project / "train.py").write_text(WANDERER)
    for name in "report.json", "trace.json":
        (project / name).touch(0o600)
    if source == "file":
        (project / "pyproject.toml").write_text('[tool.devguard]\nreport = "report.json"')
    flags = ["--report", "report.json"] * (source == "flag")
    launcher = [sys.executable] if source == "environment" else [*COMMAND, "run", *flags]
    variable = "report.json" if source == "environment" else None
    run = launch([*launcher, "train.py", "runs", elsewhere], project, DEVGUARD_REPORT=variable)
    assert run.returncode == 0, run.stderr
    assert [*elsewhere.iterdir(), *(project / "runs").iterdir()] == []
    reports, traces = list(project.glob("report*")), list(project.glob("trace*"))
    assert [len(read_report(path)["findings"]) for path in reports] == [1, 1]
    assert [bool(json.loads(path.read_text())) for path in traces] == [True, True]
    assert {stat.S_IMODE(path.stat().st_mode) for path in reports + traces} == {0o600}


def test_a_report_on_standard_output_is_added_to_the_log_once(program, tmp_path):
    program("torch.ones(2).cuda() + torch.ones(2)")
    (tmp_path / "log").write_text("earlier\n")
    words = [*COMMAND, "run", "--report", "/dev/stdout", "train.py"]
    launch(["sh", "-c", '"$@" >> log', "sh", *words], tmp_path)
    earlier, _, report = (tmp_path / "log").read_text().partition("\n")
    assert (earlier, len(json.loads(report)["findings"])) == ("earlier", 1)
