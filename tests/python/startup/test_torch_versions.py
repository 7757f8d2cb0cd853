"""A torch that is too old, and one that has never been tested."""

import subprocess
import sys

import pytest
import torch

from _devguard import _native, torch_versions
from _devguard.config import self_test
from _devguard.config.compiler import PARTS
from _devguard.startup import torch_parts
from support import launch

UNTESTED = "{}.{}.99".format(*torch.__version__.split("."))
FAULT = "print((torch.ones(2, device='cuda') + torch.ones(2)).tolist())"


def run_as(version, folder, code="print('ran')", **variables):
    source = f"import torch; torch.__version__ = '{version}'; import devguard; {code}"
    return launch([sys.executable, "-c", source], folder, DEVGUARD_CACHE=folder, **variables)


def copying_compiler(folder, **replaced):
    """Copies the installed libraries, which saves the time of a real compile."""
    libraries = torch_parts.find(PARTS, _native.Options().cache) | replaced
    cases = "".join(f'*/{part}-*.tmp) from="{path}";; ' for part, path in libraries.items())
    script = (
        f'for last; do :; done; case "/${{last##*/}}" in {cases} esac; cp "$from" "${{last#-o}}"'
    )
    (folder / "compile").write_text(script)
    return f"sh {folder}/compile"


def signalling_compiler(folder, signal):
    """Its library ends the process that loads it."""
    source = f"#include <csignal>\nstatic int sent = std::raise({signal});"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "deadly.so"]
    subprocess.run(command, input=source, text=True, check=True)
    return copying_compiler(folder, torch=folder / "deadly.so")


def test_an_old_torch_gets_one_line(tmp_path):
    run = run_as("2.5.1+cu124", tmp_path)
    (line,) = run.stderr.splitlines()
    assert run.stdout == "ran\n"
    assert "torch 2.5.1+cu124 is not supported. Run: pip install 'torch>=2.6'" in line


@pytest.mark.parametrize(
    ("version", "too_old", "tested"),
    [
        ("1.13.1", True, False),
        ("2.6.0+cpu", False, True),
        ("2.10.0", False, True),
        ("2.8.0a0+34c6371d24.nv25.08", False, False),
        ("2.16.0.dev20261001+cu130", False, False),
        ("3.0.0", False, False),
    ],
)
def test_versions_are_told_apart(version, too_old, tested):
    assert torch_versions.is_too_old(version) == too_old
    assert torch_versions.is_tested(version) == tested


def test_an_untested_torch_is_tested_once_and_then_guarded(tmp_path):
    first = run_as(UNTESTED, tmp_path, FAULT, CXX=copying_compiler(tmp_path))
    assert first.stdout == "[2.0, 2.0]\n", first.stderr
    assert f"testing itself on torch {UNTESTED}" in first.stderr
    second = run_as(UNTESTED, tmp_path, FAULT, CXX="absent++")
    assert second.stdout == first.stdout
    assert UNTESTED not in second.stderr


def test_the_programs_circumstances_do_not_decide_the_verdict(tmp_path):
    source = f"open('{tmp_path}/runs', 'a').write('run ')\nimport torch\ntorch.__version__ = '{UNTESTED}'\nimport devguard\n"
    (tmp_path / "profile.py").write_text(f"{source}print(devguard.where(torch.ones(1)).origin)")
    variables = {"DEVGUARD_CACHE": tmp_path, "PYTHONWARNINGS": "error::UserWarning"}
    command = [sys.executable, "profile.py"]
    first = launch(command, tmp_path, CXX=copying_compiler(tmp_path), **variables)
    assert first.stdout.endswith("profile.py:5 in <module>\n"), first.stderr
    assert (tmp_path / "runs").read_text() == "run "

    (record,) = tmp_path.glob("torch-*/self-test-*.txt")
    record.write_bytes(b"\xff\xfe")
    second = launch(command, tmp_path, **variables)
    assert (second.stdout, record.read_text()) == (first.stdout, "passed")


def test_a_killed_self_test_leaves_no_verdict(tmp_path):
    run = run_as(UNTESTED, tmp_path, CXX=signalling_compiler(tmp_path, "SIGTERM"))
    assert (run.stdout, list(tmp_path.glob("torch-*/self-test-*.txt"))) == ("ran\n", [])
    assert "was killed" in run.stderr


def test_a_crash_is_no_pass_for_a_program_that_ignores_its_children(tmp_path):
    compiler = signalling_compiler(tmp_path, "SIGSEGV")
    ignore = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)"
    source = (
        f"{ignore}; import torch; torch.__version__ = '{UNTESTED}'; import devguard; print('ran')"
    )
    run = launch([sys.executable, "-c", source], tmp_path, DEVGUARD_CACHE=tmp_path, CXX=compiler)
    assert run.stdout == "ran\n"
    assert "self-test failed" in run.stderr


def test_a_crash_on_an_untested_torch_spares_the_program(tmp_path):
    first = run_as(UNTESTED, tmp_path, CXX=signalling_compiler(tmp_path, "SIGSEGV"))
    assert (first.returncode, first.stdout) == (0, "ran\n")
    assert "self-test crashed on it" in first.stderr.splitlines()[-1]

    strict = run_as(UNTESTED, tmp_path, CXX="absent++", DEVGUARD_MODE="strict")
    assert (strict.returncode, strict.stdout) == (1, "")
    assert "self-test crashed" in strict.stderr
    assert "testing itself" not in strict.stderr

    record = self_test.latest_record(UNTESTED, str(tmp_path))
    assert "self-test crashed" in self_test.failure_in(record, UNTESTED)


def test_a_failed_compile_is_tried_again_only_by_devguard_build(tmp_path):
    assert "could not be compiled" in run_as(UNTESTED, tmp_path, CXX="false").stderr
    working = copying_compiler(tmp_path)
    (line,) = run_as(UNTESTED, tmp_path, CXX=working).stderr.splitlines()
    assert "`devguard build` tries this one again" in line
    build = "import sys; sys.argv[1:] = ['build']; import _devguard.__main__"
    assert "devguard: ready in" in run_as(UNTESTED, tmp_path, build, CXX=working).stderr
    assert run_as(UNTESTED, tmp_path, FAULT, CXX="absent++").stdout == "[2.0, 2.0]\n"


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torch_has_the_names_that_only_a_real_gpu_uses(tmp_path):
    """The simulator supplies these itself, so no other test would miss them."""
    names = [
        *("init", "setDevice", "exchangeDevice", "maybeExchangeDevice", "getDevice", "setStream"),
        *("getCurrentRawStream", "isCurrentStreamCapturing", "hasPrimaryContext", "memoryStats"),
        *("resetPeakMemoryStats", "emptyCache", "clearCublasWorkspaces"),
    ]
    paths = [f"_C._cuda_{name}" for name in names]
    paths += [
        f"_C._CUDAGraph.{name}" for name in ("capture_begin", "capture_end", "replay", "reset")
    ]
    paths += ["_C._CudaDeviceProperties.uuid", "_C._autograd._enable_profiler"]
    paths += ["_C._autograd._prepare_profiler", "_C._autograd._disable_profiler"]
    paths += ["cuda.get_per_process_memory_fraction"]
    source = "import torch; " + "; ".join(f"torch.{path}" for path in paths)
    run = launch([sys.executable, "-c", source], tmp_path)
    assert run.returncode == 0, run.stderr
