"""The processes of a run of `devguard fix`: their input, their environment and their end."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from _devguard.fix import sandbox as sandbox_module
from _devguard.fix import trackers
from _devguard.fix.sandbox import Sandbox

# Stands in for `devguard fix`: it runs a shell script twice, and prints the output.
TWO_RUNS = """
import os, pathlib, sys
from _devguard.fix import sandbox
sandbox.GRACE_SECONDS_IF_WRITABLE = 1
with sandbox.Sandbox(["bash", "-c", sys.argv[1]], 200, [pathlib.Path("real")]) as box:
    for _ in range(2):
        print(box.run({}, dict(os.environ)).stdout.read_text(), end="")
"""
# One worker ends when it is asked to. The other has no parent, and has to be killed.
WORKERS = """
setsid bash -c 'trap "echo asked > real/polite; exit" TERM; echo $$ > real/1; sleep 999 & wait' &
(setsid bash -c 'trap "" TERM; echo $$ > real/2; exec sleep 999' &)
until [ -s real/1 -a -s real/2 ]; do sleep 0.01; done
echo lost > best.pt; touch real/started
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("real").mkdir()
    Path("best.pt").write_text("good")


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def check_workers_have_ended():
    assert Path("real/polite").read_text() == "asked\n"
    assert not any(Path("/proc", Path("real", name).read_text().strip()).exists() for name in "12")
    assert Path("best.pt").read_text() == "good"


def test_workers_end_with_their_run(monkeypatch):
    monkeypatch.setattr(sandbox_module, "GRACE_SECONDS_IF_WRITABLE", 1)
    with Sandbox(["bash", "-c", WORKERS + "exit 3"], 200, [Path("real")]) as sandbox:
        assert sandbox.run({}, dict(os.environ)).status == 3
        check_workers_have_ended()


def test_a_kill_leaves_no_process_and_no_file(tmp_path):
    Path("scratch").mkdir()
    fixing = subprocess.Popen(
        [sys.executable, "-c", TWO_RUNS, WORKERS + "sleep 999"],
        env=os.environ | {"TMPDIR": str(tmp_path / "scratch")},
    )
    wait_until(Path("real/started").exists)
    assert os.listdir("scratch")
    fixing.kill()
    fixing.wait()
    wait_until(lambda: not os.listdir("scratch"))
    check_workers_have_ended()


def test_the_time_limit_and_a_missing_command():
    with Sandbox(["sleep", "999"], 0.1, []) as sandbox:
        assert sandbox.run({}, dict(os.environ)).status is None
    with Sandbox(["no-such-command"], 200, []) as sandbox, pytest.raises(FileNotFoundError):
        sandbox.run({}, dict(os.environ))


@pytest.mark.parametrize(
    ("start", "script", "printed"),
    [
        ('seq 100000 | "$@"', "wc -l", "100000\n"),
        ('seq 999999999 | "$@"', "head -1", "1\n"),
        ('"$@" < best.pt', "cat", "good"),
        ('"$@" <&-', "wc -c", "0\n"),
    ],
)
def test_each_run_gets_the_input(start, script, printed):
    command = ["bash", "-c", start, "", sys.executable, "-c", TWO_RUNS, script]
    assert subprocess.check_output(command, text=True, timeout=200) == printed * 2


@pytest.mark.parametrize(("kind", "script"), [(os.pipe, "echo 0"), (os.openpty, "wc -c")])
def test_an_idle_pipe_or_a_terminal_is_not_waited_for(kind, script):
    ends = kind()
    command = [sys.executable, "-c", TWO_RUNS, script]
    assert (
        subprocess.check_output(command, stdin=ends[kind is os.openpty], timeout=200) == b"0\n0\n"
    )
    for end in ends:
        os.close(end)


def test_trackers_are_switched_off():
    mine = {"WANDB_MODE": "online", "MLFLOW_TRACKING_URI": "https://mlflow.invalid"}
    with Sandbox(["sh", "-c", "echo $WANDB_MODE $MLFLOW_TRACKING_URI"], 200, []) as sandbox:
        assert sandbox.run({}, os.environ | mine).stdout.read_text() == "disabled\n"
    for local in "mlruns", "file:///data/mlruns", "sqlite:///mlflow.db":
        assert trackers.switched_off({"MLFLOW_TRACKING_URI": local})["MLFLOW_TRACKING_URI"] == local
