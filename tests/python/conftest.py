"""Tests run on the real GPU if there is one, and otherwise on the simulated one."""

import fcntl
import os

import pytest
import torch

import devguard
import fork_server
from support import REAL_GPU, Program

devguard.configure(simulate=int(not REAL_GPU), summary="never")


def pytest_report_header():
    return f"torch {torch.__version__} on {'the real' if REAL_GPU else 'the simulated'} GPU"


def pytest_itemcollected(item):
    if item.path.parent.name in ("sandbox", "startup"):
        item.add_marker("cold")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not REAL_GPU:
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("simulated") and REAL_GPU:
        pytest.skip("needs the simulated GPU")


@pytest.fixture(autouse=True)
def _fresh_options(monkeypatch):
    torch.manual_seed(0)
    for name in [name for name in os.environ if name.startswith("DEVGUARD_")]:
        if name != "DEVGUARD_CACHE":
            monkeypatch.delenv(name)
    yield
    devguard.configure(mode=None, suppress=None, user_code=None, timeline=None)


@pytest.fixture(scope="session")
def _fork_server():
    with fork_server.serving() as variables:
        yield variables


@pytest.fixture(autouse=not REAL_GPU)
def _fork_programs(request, monkeypatch):
    if not request.node.get_closest_marker("cold"):
        for name, value in request.getfixturevalue("_fork_server").items():
            monkeypatch.setenv(name, value)


@pytest.fixture(autouse=REAL_GPU)
def _turn_on_the_gpu(request, tmp_path_factory):
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        alone = request.node.get_closest_marker("alone")
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.fixture
def program(tmp_path):
    """Writes a user's script to a file of its own, so that its findings are the test's alone."""
    return lambda source, name="train.py", **more: Program(tmp_path / name, source, **more)
