"""The part that is compiled on first use."""

import os
import signal
import subprocess
import sys
import time

import pytest

from _devguard import _native
from _devguard.config.compiler import build
from support import COMMAND, IS_PREBUILT, launch

pytestmark = pytest.mark.skipif(IS_PREBUILT, reason="this wheel needs no compiler for this torch")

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


DAMAGE = {
    "cut short": lambda good, other: good[:30_000],
    "empty": lambda good, other: b"",
    "overwritten in part": lambda good, other: good[:8192] + bytes(40_000) + good[48_192:],
    "another library": lambda good, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_rebuilt_and_never_loaded(tmp_path, damage):
    good, other = build(["torch", "simulator"], _native.Options().cache).values()
    cached = tmp_path / "cache" / good.parent.name / good.name
    cached.parent.mkdir(parents=True)
    cached.write_bytes(DAMAGE[damage](good.read_bytes(), other.read_bytes()))
    variables = {"DEVGUARD_CACHE": tmp_path / "cache", "DEVGUARD_SIMULATE": 0}
    doctor = launch([*COMMAND, "doctor"], tmp_path, CXX="absent++", **variables)
    assert "CXX names absent++" in doctor.stdout

    # A copy saves the time of a real compile. The last argument is -oFILE.
    (tmp_path / "compile").write_text(f'for last; do :; done; cp "{good}" "${{last#-o}}"')
    first = launch(ARM, tmp_path, CXX=f"sh {tmp_path}/compile", **variables)
    assert (first.stdout, len(first.stderr.splitlines())) == ("<string>:1 in <module>\n", 1)
    assert "The cached library is damaged" in first.stderr
    second = launch(ARM, tmp_path, CXX="absent++", **variables)
    assert (second.stdout, second.stderr) == (first.stdout, "")
