"""The part that is compiled on first use."""

import os
import signal
import subprocess
import sys
import time

import pytest

from support import launch

ARM = [sys.executable, "-c", "import devguard, torch; print(devguard.where(torch.ones(1)).origin)"]


def test_eight_processes_compile_once_after_a_killed_build(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho >> {tmp_path}/starts\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    environment = {**os.environ, "CXX": str(compiler), "DEVGUARD_CACHE": str(tmp_path / "cache")}
    options = {
        "env": environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }

    with subprocess.Popen(ARM, start_new_session=True, **options) as killed:
        while not (tmp_path / "starts").exists():
            assert killed.poll() is None
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)
        assert "devguard: compiling for torch" in killed.stderr.read()

    processes = [subprocess.Popen(ARM, **options) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["<string>:1 in <module>\n"] * 8
    assert (tmp_path / "starts").read_text() == "\n" * 2
    assert list(tmp_path.glob("cache/*/*.tmp")) == []


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "", "PATH": "/nowhere"}, "Install g++"),
        ({"CXX": "false"}, "false could not compile for this torch; see "),
        ({"DEVGUARD_CACHE": "/dev/null/cache"}, "Set DEVGUARD_CACHE"),
    ],
    ids=["no compiler", "failing compiler", "unwritable cache"],
)
def test_the_program_runs_unguarded_after_one_message(program, tmp_path, variables, message):
    run = program("print('ran')").launch(**{"DEVGUARD_CACHE": tmp_path, **variables})
    (line,) = [line for line in run.stderr.splitlines() if "compiling for" not in line]
    assert (run.returncode, run.stdout) == (0, "ran\n")
    assert message in line


def test_strict_mode_fails_without_a_compiler(program, tmp_path):
    run = program("print('ran')").launch(
        DEVGUARD_CACHE=tmp_path, CXX="absent", DEVGUARD_MODE="strict"
    )
    assert (run.returncode, run.stdout) == (1, "")
    assert "strict mode cannot run unguarded: a C++ compiler is needed" in run.stderr


def test_an_old_torch_is_named(tmp_path):
    code = "import torch; torch.__version__ = '2.4.0'; import devguard; print('ran')"
    run = launch([sys.executable, "-c", code], tmp_path)
    assert run.stdout == "ran\n"
    assert "torch 2.4.0 is not supported. Run: pip install 'torch>=2.11'" in run.stderr
