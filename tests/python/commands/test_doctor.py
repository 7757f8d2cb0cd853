"""`devguard doctor`, on this environment and on the real packages of .ci/fetch_stacks."""

import ctypes
import json
import os
import sys
from pathlib import Path

import pytest
import torch

from _devguard.doctor.diagnosis import Diagnosis
from _devguard.doctor.machine import Gpu, Machine
from _devguard.doctor.machine import read as read_machine
from _devguard.doctor.packages import Environment
from cuda_sites import JIT_LINKER, TORCH_SITE, merge, without_driver
from support import COMMAND, IS_PREBUILT, REAL_GPU, launch, stack

HOPPER = Machine("580.65.06", (13, 0), (Gpu("H100", (9, 0)),))


@pytest.fixture
def doctor(tmp_path):
    def run(*arguments, **variables):
        result = launch([*COMMAND, "doctor", "--json", *arguments], tmp_path, **variables)
        verdict = json.loads(result.stdout)
        assert (result.returncode, result.stderr) == (int(not verdict["healthy"]), "")
        return verdict

    return run


def checks(verdict, subject=None, status=None):
    return [
        c
        for c in verdict["checks"]
        if subject in (None, c["subject"]) and status in (None, c["status"])
    ]


def problems(site, name, described):
    """What the doctor would say of a real package on the machine described."""
    return Diagnosis(Environment.at(site), described).framework(name)[1:]


def test_this_environment_is_healthy_and_no_framework_is_imported(tmp_path):
    result = launch([sys.executable, "-X", "importtime", *COMMAND[1:], "doctor"], tmp_path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.startswith("Verdict: no faults")
    assert f"torch {torch.__version__} is built for CUDA {torch.version.cuda}" in result.stdout
    assert "libdevguard.so arms a new Python process" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "elftools" in imported
    assert not imported & {"torch", "jax", "cupy", "tensorflow", "numpy"}


def test_other_commands_do_not_load_the_doctor(tmp_path):
    result = launch([sys.executable, "-X", "importtime", *COMMAND[1:], "lib"], tmp_path)
    assert result.returncode == 0
    assert "elftools" not in result.stderr


@without_driver
def test_a_machine_without_a_gpu_is_told_so(doctor):
    (driver,) = checks(doctor(), "driver")
    assert driver["status"] == "note"
    assert "no NVIDIA GPU" in driver["message"]


def test_the_predicted_copies_are_those_that_torch_loaded(doctor):
    mapped = Path("/proc/self/maps").read_text()
    picks = [
        row
        for row in doctor()["libraries"]
        if "torch" in row["for"] and "libcuda." not in row["name"]
    ]
    assert len(picks) > 5
    assert [row for row in picks if os.path.realpath(row["path"]) not in mapped] == []


def test_tensorflow_1_4_beside_newer_libraries_is_a_wrong_version(doctor):
    libraries = next(TORCH_SITE.glob("nvidia/*/lib/libcublas.so.*")).parent
    verdict = doctor("--site", stack("tensorflow1"), LD_LIBRARY_PATH=libraries)
    assert "CUDA 8.0 and cuDNN 6" in checks(verdict, "tensorflow")[0]["message"]
    (fault,) = checks(verdict, status="fault")
    assert "libcublas.so.8.0" in fault["message"] and "libcudnn.so.6" in fault["message"]
    assert "Wrong version" in fault["message"] and f"{libraries}/libcublas.so." in fault["message"]
    assert (
        fault["hint"]
        == "pip uninstall -y tensorflow-gpu && pip install --upgrade 'tensorflow[and-cuda]'"
    )


@pytest.mark.parametrize(
    "name, library, hint",
    [
        ("tensorflow", "libcudart.so.12", "pip install 'tensorflow[and-cuda]==2."),
        ("jax", "libcublas.so.12", "pip install 'jax[cuda12]==0."),
        ("cupy", "libnvrtc.so.12", "pip install --upgrade 'cupy-cuda12x[ctk]'"),
    ],
)
def test_libraries_opened_late_are_a_fault_only_beside_a_gpu(name, library, hint):
    (beside_gpu,) = problems(stack(name), name, HOPPER)
    (alone,) = problems(stack(name), name, Machine())
    assert (beside_gpu.status, alone.status) == ("fault", "warning")
    assert library in beside_gpu.message
    assert beside_gpu.hint.startswith(hint)


@pytest.mark.parametrize("variable", ["LD_LIBRARY_PATH", "LD_PRELOAD"])
def test_an_older_wheel_that_shadows_a_newer_one(doctor, tmp_path, variable):
    site, old = stack("cusparse"), stack("nvjitlink") / JIT_LINKER
    value = old if variable == "LD_LIBRARY_PATH" else old / "libnvJitLink.so.12"
    load = [
        sys.executable,
        "-c",
        f"import ctypes; ctypes.CDLL('{site}/nvidia/cusparse/lib/libcusparse.so.12')",
    ]
    assert "undefined symbol: __nvJitLink" in launch(load, tmp_path, **{variable: value}).stderr

    (fault,) = checks(doctor("--site", site, **{variable: value}), status="fault")
    assert f"picks {old}/libnvJitLink.so.12 (12.1.105), through {variable}" in fault["message"]
    assert f"shadows {site / JIT_LINKER}/libnvJitLink.so.12 (12.4.127)" in fault["message"]
    cured = ["bash", "-c", f'{fault["hint"]}; exec "$@"', "-", *load]
    assert launch(cured, tmp_path, **{variable: value}).returncode == 0
    assert doctor("--site", site)["healthy"]


def test_an_older_wheel_with_no_newer_one_is_a_wrong_version(doctor, tmp_path):
    site = merge(tmp_path / "site", stack("nvjitlink"))
    merge(site / "nvidia/cusparse", stack("cusparse") / "nvidia/cusparse")
    (fault,) = checks(doctor("--site", site), status="fault")
    assert "Wrong version" in fault["message"]
    assert fault["hint"] == "pip install --upgrade nvidia-nvjitlink-cu12"


@pytest.mark.parametrize(
    "described, text, hint",
    [
        (Machine("550.54.14", (12, 4), HOPPER.gpus), "driver 550.54.14 stops at 12.4", "/cu126"),
        (Machine("470.57.02", (11, 4), HOPPER.gpus), "580 or later", "driver"),
        (Machine("580.65.06", (13, 0), (Gpu("V100", (7, 0)),)), "no code for V100", "/cu126"),
        (Machine("580.65.06", (13, 0), (Gpu("Next", (20, 0)),)), "no code for Next", "/cu130"),
    ],
)
def test_torch_against_drivers_and_architectures(described, text, hint):
    if not torch.version.cuda.startswith("13."):
        pytest.skip("the cases are for a CUDA 13 build")
    if text.endswith("Next") and "compute_" in torch._C._cuda_getArchFlags():
        pytest.skip("this build has PTX")
    (fault,) = problems(TORCH_SITE, "torch", described)
    assert fault.status == "fault"
    assert text in fault.message
    assert hint in fault.hint
    assert problems(TORCH_SITE, "torch", HOPPER) == []


def test_jax_without_its_plugin_leaves_a_gpu_idle(tmp_path):
    for path in stack("jax").glob("jaxlib*"):
        (tmp_path / path.name).symlink_to(path)
    (warning,) = problems(tmp_path, "jax", HOPPER)
    assert (warning.status, warning.hint) == ("warning", "pip install --upgrade 'jax[cuda13]'")
    assert problems(tmp_path, "jax", Machine()) == []


@pytest.mark.parametrize(
    "damaged, content",
    [
        ("tensorflow/libtensorflow_framework.so", lambda real: real[:100_000]),
        ("tensorflow/libtensorflow_framework.so", lambda real: b"<html>"),
        ("tensorflow/python/platform/build_info.py", lambda real: b"is_cuda_build = (\xff"),
        ("tensorflow_gpu-1.4.1.dist-info/METADATA", None),
    ],
)
def test_a_corrupt_package_is_reported_and_the_rest_is_checked(doctor, tmp_path, damaged, content):
    site = merge(tmp_path / "site", stack("tensorflow1"))
    for path in stack("cupy").glob("cupy*"):
        (site / path.name).symlink_to(path)
    real = (site / damaged).read_bytes()
    (site / damaged).unlink()
    if content:
        (site / damaged).write_bytes(content(real))
    verdict = doctor("--site", site)
    (fault,) = checks(verdict, "tensorflow")
    assert "tensorflow-gpu 1.4.1 is corrupt or unreadable" in fault["message"]
    assert fault["hint"] == "pip install --force-reinstall --no-deps tensorflow-gpu==1.4.1"
    assert "built for CUDA 12" in checks(verdict, "cupy")[0]["message"]


def test_site_takes_the_root_of_an_environment(doctor, tmp_path):
    (tmp_path / "env/lib/python3.11").mkdir(parents=True)
    (tmp_path / "env/lib/python3.11/site-packages").symlink_to(TORCH_SITE)
    assert checks(doctor("--site", tmp_path / "env"), "torch", "ok")


@pytest.mark.parametrize(
    "name, reason", [("absent", "No such file or directory"), ("file", "Not a directory")]
)
def test_a_bad_site_is_refused(tmp_path, name, reason):
    (tmp_path / "file").touch()
    result = launch([*COMMAND, "doctor", "--site", name], tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr == f"devguard: cannot read --site {name}: {reason}.\n"


def test_the_verdict_comes_first_and_then_what_is_wrong(tmp_path):
    result = launch([*COMMAND, "doctor", "--site", tmp_path], tmp_path, CUDA_HOME=tmp_path / "none")
    verdict, rows = result.stdout.split("\n\n")[:2]
    assert verdict.startswith("Verdict: no faults and 1 warning.")
    assert rows.split()[:2] == ["warning", "CUDA_HOME"]


def test_the_simulator_is_offered_only_without_a_gpu(program, tmp_path):
    text = launch([*COMMAND, "doctor", "--site", tmp_path], tmp_path).stdout
    _, offered, command = text.splitlines()[1].partition("devguard run")
    assert bool(offered) != bool(read_machine().gpus)
    if offered:
        program("torch.ones(1).cuda().numpy()")
        run = launch([*COMMAND, "run", *command.split()], tmp_path, DEVGUARD_SIMULATE=None)
        assert (run.returncode, "devguard: host-read at" in run.stderr) == (0, True)


def test_cuda_home(doctor, tmp_path):
    # NVIDIA's wheels for CUDA 13 are laid out as a toolkit.
    toolkit = TORCH_SITE / "nvidia/cu13"
    if not (toolkit / "include/cuda.h").exists():
        pytest.skip("needs the CUDA 13 wheels")
    verdict = doctor("--site", tmp_path, CUDA_HOME=tmp_path, CUDA_PATH=toolkit)
    assert any(c["message"].startswith("CUDA 13.") for c in checks(verdict, "toolkit"))
    (warning,) = checks(verdict, "CUDA_HOME", "warning")
    assert warning["hint"] == f"export CUDA_HOME={toolkit.resolve()}"


@pytest.mark.skipif(IS_PREBUILT, reason="the prebuilt hooks need no compiler")
def test_no_compiler_is_a_fault_unless_the_hooks_are_compiled(doctor, tmp_path):
    (fault,) = checks(doctor(CXX="absent++", DEVGUARD_CACHE=tmp_path), status="fault")
    assert "CXX names absent++" in fault["message"]
    assert doctor(CXX="absent++")["healthy"]


def test_probe_reports_an_import_that_fails(doctor):
    (fault,) = checks(
        doctor("--probe", "--site", stack("tensorflow1")), "tensorflow probe", "fault"
    )
    assert fault["message"].startswith("The import failed.\n")


def test_probe_runs_each_framework_and_the_guard(doctor):
    verdict = doctor("--probe")
    assert checks(verdict, status="fault") == []
    (probe,) = checks(verdict, "torch probe", "ok")
    assert probe["message"].endswith("ran on cuda:0." if REAL_GPU else ".")
    assert checks(verdict, "devguard probe", "ok")


@pytest.mark.gpu
def test_a_healthy_gpu_machine_gets_a_clean_verdict(doctor):
    verdict = doctor()
    assert checks(verdict, status="fault") == []
    # The CPU build of DGL, which other tests need, earns its warning.
    assert {check["subject"] for check in checks(verdict, status="warning")} <= {"dgl"}
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    assert f"up to {version.value // 1000}." in checks(verdict, "driver")[0]["message"]
    capability = "compute capability {}.{}.".format(*torch.cuda.get_device_capability())
    assert checks(verdict, "gpu")[0]["message"].endswith(capability)
    assert " ".join(torch.cuda.get_arch_list()) in checks(verdict, "torch")[0]["message"]


# The driver's side of NVML, under the real pynvml. Bit n of DENIED is GPU n, and bit 8 the driver.
NVML = """
#include <stdlib.h>
#include <string.h>
static int Answer(int bit) { return atoi(getenv("DENIED")) >> bit & 1 ? 4 /* NO_PERMISSION */ : 0; }
int nvmlInitWithFlags(unsigned flags) { return Answer(8); }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int* version) { *version = 13000; return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { strcpy(text, "580.65.06"); return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** gpu) { *gpu = gpu; return Answer(index); }
int nvmlDeviceGetName(void* gpu, char* text, unsigned size) { strcpy(text, "H100"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void* gpu, int* a, int* b) { *a = 9, *b = 0; return 0; }
"""


@pytest.mark.parametrize(
    "denied, status, usable", [(0b101, "ok", 1), (0b111, "fault", 0), (1 << 8, "fault", 0)]
)
def test_a_denied_gpu_is_no_broken_driver(doctor, tmp_path, denied, status, usable):
    (tmp_path / "nvml.c").write_text(NVML)
    build = launch(["cc", "-shared", "-fPIC", "nvml.c", "-o", "libnvidia-ml.so.1"], tmp_path)
    assert build.returncode == 0, build.stderr
    verdict = doctor("--site", tmp_path, LD_LIBRARY_PATH=tmp_path, DENIED=denied)
    driver = checks(verdict, "driver")[0]
    assert (driver["status"], len(checks(verdict, "gpu", "ok"))) == (status, usable)
    assert "reboot" not in driver["message"] + driver["hint"]
    if usable:
        assert "2 of the machine's 3 GPUs" in checks(verdict, "gpu", "note")[0]["message"]
    else:
        assert "no permission" in driver["message"]
