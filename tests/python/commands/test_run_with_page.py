"""`devguard run --html`. Most programs here write their report themselves, to start fast."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata

import pytest

from support import COMMAND, launch, read_report

FINDING = {"rule": "host-read", "site": {"file": "a.py", "line": 1}, "message": "Seen."}
REPORT = json.dumps({"schema": 1, "transfers": [], "findings": [FINDING]})
SAVE = f"open(os.environ['DEVGUARD_REPORT'].replace('%p', '1'), 'w').write({REPORT!r})"
PRELUDE = "import os, signal, sys, time\n"


def run(folder, *words, **variables):
    return launch([*COMMAND, "run", *words], folder, **variables)


def start(folder, code):
    """In a process group of its own, as a shell starts it. Returns once the program prints."""
    process = subprocess.Popen(
        [*COMMAND, "run", "--html", "page.html", "-c", PRELUDE + code],
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    return process, process.stdout.readline()


@pytest.mark.parametrize("report", [None, "r.json", "r-%r.json"])
def test_children_and_ranks_are_merged_but_older_reports_are_not(program, tmp_path, report):
    program("""
        import os
        for rank in "01":
            if os.fork() == 0:
                os.environ["RANK"] = rank
                torch.ones(2).cuda().numpy()
                raise SystemExit
            os.wait()
        torch.ones(2).cuda() + torch.ones(2)
        """)
    for name in "r.1.json", "r-7.json":
        (tmp_path / name).write_text(REPORT)
    flags = ["--report", report] if report else []
    result = run(tmp_path, "--html", "page.html", *flags, "train.py")
    assert result.returncode == 0, result.stderr
    assert result.stderr.endswith("devguard: the page is in page.html\n")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("2 findings", "3 processes", "On all 2", "os.wait()"))
    assert len(list(tmp_path.glob("*.json"))) == (5 if report else 2)
    if report:
        (own,) = read_report(tmp_path / report.replace("%r", "main"))["findings"]
        assert own["rule"] == "mixed-devices"


def test_a_report_from_the_settings_is_kept(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.devguard]\nreport = 'kept.json'")
    assert run(tmp_path, "--html=page.html", "-c", PRELUDE + SAVE).returncode == 0
    assert (tmp_path / "kept.json").read_text() == REPORT
    assert "Seen." in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("ending", "status", "remark"),
    [
        ("sys.exit(3)", 3, "status 3"),
        ("raise KeyboardInterrupt", -2, "signal 2"),
        ("os.kill(os.getpid(), 9)", -9, "signal 9"),
        ("os.kill(os.getpid(), 15)", -15, "signal 15"),
    ],
)
def test_a_failed_program_keeps_its_status_and_gets_a_page(tmp_path, ending, status, remark):
    result = run(tmp_path, "--html", "page.html", "-c", f"{PRELUDE}{SAVE}\n{ending}")
    page = (tmp_path / "page.html").read_text()
    assert (result.returncode, "Seen." in page, remark in page) == (status, True, True)


def test_a_run_without_a_report_replaces_the_older_page(tmp_path):
    (tmp_path / "page.html").write_text("older")
    result = run(tmp_path, "--html", "page.html", "--", "echo", "--html")
    assert (result.returncode, result.stdout) == (0, "--html\n")
    assert "no process wrote one" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_program_gets_each_signal_once(tmp_path, send, number):
    process, _ = start(
        tmp_path,
        f"signal.pthread_sigmask(signal.SIG_BLOCK, [{number}]); print(flush=True)\n"
        f"print([bool(signal.sigtimedwait([{number}], seconds)) for seconds in (60, 1)])",
    )
    send(process.pid, number)
    assert (process.communicate(timeout=90)[0], process.returncode) == ("[True, False]\n", 0)


def test_ctrl_c_still_gives_a_page(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVGUARD_SIMULATE", "1")
    code = "import torch; torch.ones(2).cuda(); print(flush=True); time.sleep(200)"
    process, _ = start(tmp_path, code)
    os.killpg(process.pid, signal.SIGINT)
    process.communicate(timeout=90)
    assert process.returncode == -signal.SIGINT
    assert "1 h2d" in (tmp_path / "page.html").read_text()


def test_the_program_does_not_outlive_a_killed_devguard(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process, _ = start(tmp_path, "print(flush=True); time.sleep(30)")
    began = time.monotonic()
    process.kill()
    process.communicate()  # Returns when nothing holds the pipe any more.
    assert time.monotonic() - began < 20


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--html", "absent/page.html"], "No such file"),
        (["--html", "."], "Is a directory"),
        (["--html", ""], "needs the name"),
        (["--html", "train.py"], "is a Python file"),
        (["--html", "r-0", "--report", "r-%r"], "the same file"),
        (["--html", "t", "--timeline", "t"], "the same file"),
        (["--html", "page.html", "--report", "/dev/null"], "is not a file"),
    ],
)
def test_a_bad_name_is_refused_before_the_run(tmp_path, flags, reason):
    result = run(tmp_path, *flags, "--", "echo", "ran")
    assert (result.returncode, result.stdout, os.listdir(tmp_path)) == (2, "", [])
    assert reason in result.stderr


def test_a_program_that_cannot_start_leaves_the_older_page(tmp_path):
    (tmp_path / "page.html").write_text("older")
    assert run(tmp_path, "--html", "page.html", "--", "./absent").returncode == 127
    assert (tmp_path / "page.html").read_text() == "older"


@pytest.mark.parametrize(("own", "status"), [(0, 1), (3, 3)])
def test_a_page_that_cannot_be_written_afterwards_fails_the_run(tmp_path, own, status):
    result = run(tmp_path, "--html", "/dev/full", "--", sys.executable, "-c", f"exit({own})")
    assert (result.returncode, "No space left" in result.stderr) == (status, True)


def test_the_version(tmp_path):
    result = launch([*COMMAND, "--version"], tmp_path)
    assert result.stdout == f"devguard {metadata.version('torch-devguard')}\n"
