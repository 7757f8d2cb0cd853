"""A failure inside devguard costs as little as it can, and never lets a check pass."""

import signal
import sys

import pytest
import torch

import devguard
from support import launch

MIX = "y = torch.ones(2).cuda() + torch.ones(2)"
HOSTILE = {
    "mock": "from unittest.mock import MagicMock\nthing = MagicMock(spec=nn.Linear)",
    "scripted module": "thing = torch.jit.script(nn.Linear(2, 2))",
    "half-built module": "thing = nn.Linear.__new__(nn.Linear)",
    "half-built optimizer": "thing = torch.optim.SGD.__new__(torch.optim.SGD)",
    "dead proxy": "import weakref\nthing = weakref.proxy(nn.Linear(2, 2))",
    "raises on everything": "class Thing:\n    def __getattribute__(self, name): raise KeyError\nthing = Thing()",
    "contains itself": "thing = []\nthing.append({'again': thing})",
}


@pytest.mark.parametrize("case", HOSTILE)
def test_odd_objects_nearby_cost_neither_the_repair_nor_the_hint(program, case):
    if "jit.script" in HOSTILE[case] and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    broken = program(HOSTILE[case] + "\nmodel = nn.Linear(2, 2)\ny = model(torch.ones(2).cuda())")
    assert broken.run()["y"].is_cuda
    assert "model" in broken.finding.hint


def test_a_failed_explanation_costs_only_itself(program, monkeypatch):
    first, second = program(MIX, "first.py"), program(MIX, "second.py")
    with monkeypatch.context() as patch:
        patch.setattr("ast.parse", lambda *args, **kwargs: 1 / 0)
        assert first.run()["y"].tolist() == [2, 2]
    second.run()
    assert "torch.ones(2" not in first.finding.hint
    assert "torch.ones(2" in second.finding.hint


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@pytest.mark.parametrize("error", [Preempted, KeyboardInterrupt])
def test_a_signal_that_arrives_while_explaining_reaches_the_program(program, monkeypatch, error):
    before = signal.signal(
        signal.SIGUSR1, preempt if error is Preempted else signal.default_int_handler
    )
    try:
        with pytest.raises(error), monkeypatch.context() as patch:
            patch.setattr("ast.parse", lambda *args, **kwargs: signal.raise_signal(signal.SIGUSR1))
            program(MIX).run()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert program(MIX, "later.py").run()["y"].tolist() == [2, 2]


def test_nothing_is_written_to_a_file_that_took_the_place_of_stderr(program, tmp_path):
    (tmp_path / "job.py").write_text(
        f"data = open('data', 'w')\nassert data.fileno() == 2\nimport torch\n{MIX}"
    )
    run = program("""
        import os, subprocess, sys
        sys.exit(subprocess.run([sys.executable, "job.py"], preexec_fn=lambda: os.close(2)).returncode)
        """).launch()
    assert (run.returncode, run.stdout, (tmp_path / "data").read_text()) == (0, "", "")


def test_every_priority_of_deserializers_is_still_free(program):
    run = program("""
        for priority in range(11, 20):
            torch.serialization.register_package(priority, lambda s: None, lambda s, place: None)
        """).launch()
    assert run.returncode == 0, run.stderr


BLIND = "import devguard\nfrom _devguard import _native\n_native.fail_guard('it broke')\n"


def test_a_strict_scope_fails_if_the_guard_is_off(program):
    last_line = program(BLIND + "with devguard.strict(): pass").launch().stderr.splitlines()[-1]
    assert last_line.startswith("devguard.DeviceError") and "it broke" in last_line


def test_pytest_fails_a_test_if_the_guard_is_off(program, tmp_path):
    program(BLIND + "def test_nothing(): pass", "test_blind.py")
    run = launch([sys.executable, "-m", "pytest", "--devguard"], tmp_path)
    assert "1 failed" in run.stdout and "it broke" in run.stdout


def test_a_strict_run_fails_if_the_guard_is_off(program):
    run = program(BLIND).launch(DEVGUARD_MODE="strict")
    assert run.returncode == 1
    assert "it broke" in run.stderr.splitlines()[-1]


def test_a_move_of_an_inference_tensor_switches_nothing_off():
    with torch.inference_mode():
        layer = torch.nn.Linear(2, 2)
    with devguard.strict():
        assert layer.weight.to("cuda").is_cuda
