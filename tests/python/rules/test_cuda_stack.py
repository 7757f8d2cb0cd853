"""`missing-library` and `cpu-fallback`, raised by real packages in a new process."""

import importlib.util
import sys

import pytest
import torch

from cuda_sites import JIT_LINKER, TORCH_SITE, merge, without_driver
from support import REAL_GPU, Program, launch, read_report, stack


@pytest.fixture
def run(tmp_path):
    """Runs a script that has not imported torch, and returns the result and the findings."""

    def run(source, **variables):
        report = tmp_path / "report.json"
        report.unlink(missing_ok=True)
        script = Program(tmp_path / "train.py", source, prelude="")
        result = script.launch(**{"DEVGUARD_REPORT": report, "DEVGUARD_SIMULATE": 0, **variables})
        return result, read_report(report)["findings"] if report.exists() else []

    return run


@pytest.mark.skipif(not importlib.util.find_spec("imp"), reason="TensorFlow 1.4 needs `imp`")
def test_tensorflow_1_4_is_a_wrong_version(run):
    # numpy comes from this environment, and so do the newer CUDA libraries.
    result, (finding,) = run("import os\nimport tensorflow", PYTHONPATH=stack("tensorflow1"))
    assert result.returncode == 1
    assert "ImportError: libcublas.so.8.0: cannot open shared object file" in result.stderr
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 2)
    assert "tensorflow-gpu 1.4.1 (CUDA 8.0) needs libcublas.so.8.0" in finding["message"]
    assert "Wrong version" in finding["message"] and f"{TORCH_SITE}/nvidia/" in finding["message"]
    assert "tensorflow[and-cuda]" in finding["hint"]
    assert finding["hint"] in result.stderr


@pytest.mark.parametrize(
    "name, text, hint",
    [
        ("libcublas.so.8.0", "Wrong version", "conda install cudatoolkit=8.0"),
        ("libcudnn.so.8", "Wrong version", "pip install 'nvidia-cudnn-cu12==8.*'"),
        ("libcufft.so.10", "(CUDA 11)", "pip install nvidia-cufft-cu11"),
        ("libnvshmem_host.so", "bare name", "libnvshmem_host.so.3')"),
    ],
)
def test_ctypes_load_of_an_absent_library(run, name, text, hint):
    result, (finding,) = run(f"import ctypes\nctypes.CDLL('{name}')")
    assert f"OSError: {name}: cannot open shared object file" in result.stderr
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 2)
    assert text in finding["message"]
    assert finding["hint"].endswith(hint)


def test_a_wrong_path_is_cured_by_its_hint(run, tmp_path):
    site = stack("nvjitlink")
    _, (finding,) = run("import ctypes\nctypes.CDLL('libnvJitLink.so.12')", PYTHONPATH=site)
    assert f"Wrong path: {site / JIT_LINKER}/libnvJitLink.so.12 (12.1.105)" in finding["message"]
    cured = ["bash", "-c", f'{finding["hint"]}; exec "$@"', "-", sys.executable, "train.py"]
    assert launch(cured, tmp_path).returncode == 0


def test_a_shadowed_library_names_both_copies(run):
    site, old = stack("cusparse"), stack("nvjitlink") / JIT_LINKER
    source = f"import ctypes\nctypes.CDLL('{site}/nvidia/cusparse/lib/libcusparse.so.12')"
    _, (finding,) = run(source, PYTHONPATH=site, LD_LIBRARY_PATH=f"{old}:/opt/lib")
    assert "(12.1.105), through LD_LIBRARY_PATH" in finding["message"]
    assert "(12.4.127), which fits" in finding["message"]
    assert finding["hint"] == "export LD_LIBRARY_PATH=/opt/lib"


def test_a_copy_that_was_loaded_first_wins(run):
    site, old = stack("cusparse"), stack("nvjitlink") / JIT_LINKER
    source = f"""import ctypes
ctypes.CDLL('{old}/libnvJitLink.so.12')
ctypes.CDLL('{site}/nvidia/cusparse/lib/libcusparse.so.12')
"""
    _, (finding,) = run(source, PYTHONPATH=site)
    assert "through an earlier load" in finding["message"]
    assert run(f"{finding['hint']}\n{source}", PYTHONPATH=site)[0].returncode == 0


def test_handled_and_unrelated_failures_are_left_alone(run):
    result, findings = run(
        """
        import ctypes
        try:
            ctypes.CDLL("libcublas.so.8.0")
        except OSError:
            pass
        ctypes.CDLL("libcurl.so.999")
        """,
        DEVGUARD_MODE="strict",
    )
    assert "libcurl.so.999" in result.stderr
    assert "missing-library" not in result.stderr
    assert findings == []


def test_torch_without_its_libraries(run, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    for path in TORCH_SITE.iterdir():
        if not path.name.startswith(("nvidia", "torch-")) and path.name != "torch":
            (site / path.name).symlink_to(path)
    # Its libraries find the wheels from their own folder, so that one cannot be a link.
    merge(site / "torch/lib", TORCH_SITE / "torch/lib")
    for path in [*(TORCH_SITE / "torch").iterdir(), *TORCH_SITE.glob("torch-*")]:
        if path.name != "lib":
            (site / path.relative_to(TORCH_SITE)).symlink_to(path)
    source = f"import sys\nsys.path[sys.path.index('{TORCH_SITE}')] = '{site}'\nimport torch"
    result, findings = run(source, LD_LIBRARY_PATH="")
    if result.returncode == 0:
        pytest.skip("this machine's toolkit has the libraries")
    (finding,) = findings
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 3)
    assert f"torch {torch.__version__} (CUDA {torch.version.cuda}) needs" in finding["message"]
    assert "--force-reinstall torch==" in finding["hint"]


@without_driver
def test_torch_beside_a_gpu_without_a_driver_does_not_go_on_on_the_cpu(run):
    result, (finding,) = run(
        """
        import sys, torch
        from torch.cuda import memory
        assert memory._lazy_init is torch.cuda._lazy_init and not torch.cuda.is_available()
        assert "_devguard.doctor.failures" not in sys.modules
        from _devguard.doctor import failures, machine
        failures.this_machine = lambda: machine.Machine(cards=1)
        torch.ones(2, device="cuda")
        """
    )
    assert "RuntimeError: Found no NVIDIA driver" in result.stderr
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 7)
    assert "has an NVIDIA GPU, but" in finding["message"]


@without_driver
@pytest.mark.parametrize(
    "line, text",
    [
        ("cupy.arange(3)", "needs the NVIDIA driver"),
        ("cupy.cuda.cufft", "libcufft.so.11"),
    ],
)
def test_cupy_fails_late(run, line, text):
    source = f"import cupy\nassert not cupy.is_available()\n{line}"
    _, (finding,) = run(source, PYTHONPATH=stack("cupy", importable=True))
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 3)
    assert text in finding["message"]


@without_driver
def test_jax_asked_for_cuda(run):
    site = stack("jax", importable=True)
    _, (finding,) = run("import jax\njax.devices()", PYTHONPATH=site, JAX_PLATFORMS="cuda")
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 2)
    assert "jax needs the NVIDIA driver" in finding["message"]


@without_driver
def test_no_gpu_is_no_fallback_and_the_hook_removes_itself(run):
    result, findings = run(
        """
        import sys, jax
        start = jax._src.xla_bridge.backends
        assert "cuda_stack" in start.__code__.co_filename
        jax.numpy.ones(2)
        assert "cuda_stack" not in start.__code__.co_filename
        assert "_devguard.doctor.failures" not in sys.modules
        """,
        PYTHONPATH=stack("jax", importable=True),
        DEVGUARD_MODE="strict",
    )
    assert (result.returncode, findings) == (0, []), result.stderr


@without_driver
def test_tensorflow_runs_undisturbed_until_cudnn_fails(run):
    _, (finding,) = run(
        """
        import tensorflow as tf
        from tensorflow.python.eager.context import Context
        assert "cuda_stack" in Context.ensure_initialized.__code__.co_filename
        tf.config.set_visible_devices([], "GPU")
        assert tf.reduce_sum(tf.ones(2)) == 2
        assert "cuda_stack" not in Context.ensure_initialized.__code__.co_filename
        # What a convolution raises on a GPU.
        raise tf.errors.FailedPreconditionError(None, None, "DNN library initialization failed.")
        """,
        PYTHONPATH=stack("tensorflow", importable=True),
        DEVGUARD_MODE="strict",
    )
    assert (finding["rule"], finding["site"]["line"]) == ("missing-library", 8)
    assert "tensorflow[and-cuda]==" in finding["hint"]


WITHOUT_PLUGIN = """
import sys
sys.modules["jax_plugins.xla_cuda12"] = sys.modules["jax_plugins.xla_cuda13"] = None
import jax
{machine}
print(jax.default_backend())
"""
# JAX is the real one. Only what the driver would say of the machine is given.
DESCRIBED_GPU = (
    "import os; from _devguard.doctor import failures, machine; "
    "failures.this_machine = lambda: machine.Machine('580.65.06', (13, 0), (machine.Gpu('H100', (9, 0)),)); "
    "os.path.exists = lambda path, exists=os.path.exists: path == '/dev/dxg' or exists(path)"
)


@pytest.fixture
def run_jax_beside_a_gpu(run):
    site = {} if importlib.util.find_spec("jax") else {"PYTHONPATH": stack("jax", importable=True)}
    source = WITHOUT_PLUGIN.format(machine="" if REAL_GPU else DESCRIBED_GPU)
    return lambda **variables: run(source, **site, **variables)


def test_jax_on_the_cpu_beside_a_gpu(run_jax_beside_a_gpu):
    result, (finding,) = run_jax_beside_a_gpu()
    assert (result.returncode, result.stdout) == (0, "cpu\n")
    assert (finding["rule"], finding["site"]["line"]) == ("cpu-fallback", 5)
    assert (torch.cuda.get_device_name() if REAL_GPU else "H100") in finding["message"]
    assert "devguard.DeviceError" in run_jax_beside_a_gpu(DEVGUARD_MODE="strict")[0].stderr


@pytest.mark.parametrize("choice", [{"JAX_PLATFORMS": "cpu"}, {"CUDA_VISIBLE_DEVICES": ""}])
def test_the_cpu_by_choice_is_no_fallback(run_jax_beside_a_gpu, choice):
    result, findings = run_jax_beside_a_gpu(DEVGUARD_MODE="strict", **choice)
    assert (result.returncode, result.stdout, findings) == (0, "cpu\n", [])


@pytest.mark.gpu
def test_torch_on_the_cpu_because_of_an_absent_ordinal(run):
    result, (finding,) = run(
        "import torch\nprint(torch.cuda.is_available())", CUDA_VISIBLE_DEVICES=99
    )
    assert result.stdout == "False\n"
    assert (finding["rule"], finding["hint"]) == ("cpu-fallback", "unset CUDA_VISIBLE_DEVICES")
