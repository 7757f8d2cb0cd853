import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from _devguard.commands.main import LIBRARY
from support import REAL_GPU, ROOT, read_report

NVIDIA = Path(torch.__file__).parents[1] / "nvidia"
# The packages of CUDA 12 lack a few headers, which the build's own fill in.
INCLUDES = [
    *NVIDIA.glob("*/include"),
    ROOT / "build/cuda/nvidia/cu13/include",
    Path("/usr/local/cuda/include"),
]


@pytest.fixture(scope="session")
def build_library(tmp_path_factory):
    """Compiles a shared library against the CUDA runtime that torch uses."""
    runtime = next(NVIDIA.glob("*/lib/libcudart.so.*"), None)
    if runtime is None or shutil.which("c++") is None:
        pytest.skip("needs a compiler, and a CUDA build of torch from the package index")

    def build(name, source, *flags, links=runtime):
        path = tmp_path_factory.mktemp("library") / name
        command = ["c++", "-std=c++20", "-shared", "-fPIC", "-o", path, "-xc++", "-", "-xnone"]
        command += [f"-I{folder}" for folder in INCLUDES]
        command += [*flags, *([runtime.parent / links] if links else [])]
        subprocess.run(command, input=source, text=True, check=True)
        return path

    return build


@pytest.fixture(scope="session")
def cuda_preload(build_library):
    if REAL_GPU:
        return ""
    source = Path(__file__).with_name("absent_gpu.cc").read_text()
    # devguard finds CUPTI by its file name, and the driver by its soname.
    return build_library("libcupti_absent.so", source, "-Wl,-soname,libcuda.so.1", links=None)


@pytest.fixture
def on_cuda(cuda_preload):
    """Launches a program on torch's real CUDA backend, and returns the run with its report."""

    def launch(written, source, **variables):
        defaults = {
            "LD_PRELOAD": f"{cuda_preload} {LIBRARY}",
            "DEVGUARD_SIMULATE": 0,
            "DEVGUARD_LEDGER_SOURCE": source,
            "DEVGUARD_REPORT": "report.json",
        }
        run = written.launch(**defaults | variables)
        assert run.returncode == 0, run.stderr
        run.report = read_report(written.path.with_name("report.json"))
        run.gaps = " ".join(gap["reason"] for gap in run.report["unavailable"])
        run.races = [f["site"]["line"] for f in run.report["findings"] if f["rule"] == "async-race"]
        run.transfers = lambda mark: {
            row["kind"]: (row["count"], row["bytes"])
            for row in run.report["transfers"]
            if row["site"]["line"] == written.line(mark)
        }
        return run

    return launch
