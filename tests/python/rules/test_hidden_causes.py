"""Errors that hide their cause. Without a GPU, the tests raise CUDA's words themselves."""

import shutil
import subprocess

import pytest
import torch

from _devguard.doctor import failures, fat_binaries, machine
from support import read_report

KERNEL = """
__global__ void twice(float* x) { x[threadIdx.x] *= 2; }
extern "C" void launch(float* x) { twice<<<1, 4>>>(x); }
"""
NO_IMAGE = "CUDA error: no kernel image is available for execution on the device"
NO_HANDLE = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
LOAD = """
import ctypes, os
x = torch.ones(4, device="cuda")
extension = ctypes.CDLL("./twice.so")
"""


def build(folder, *targets):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (folder / "twice.cu").write_text(KERNEL)
    flags = [f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in targets]
    command = ["nvcc", "-shared", "-Xcompiler", "-fPIC", "-cudart", "shared", *flags]
    subprocess.run([*command, "twice.cu", "-o", "twice.so"], cwd=folder, check=True)
    return folder / "twice.so"


@pytest.fixture(scope="module")
def old_extension(tmp_path_factory):
    return build(tmp_path_factory.mktemp("extension"), "sm_75")


def findings_of(script, **variables):
    run = script.launch(DEVGUARD_REPORT="report.json", **variables)
    findings = read_report(script.path.with_name("report.json"))["findings"]
    return [(f["rule"], f["site"]["line"]) for f in findings], run.stderr


@pytest.mark.parametrize(
    ("architecture", "gpus"),
    [
        ((False, (8, 0)), [(8, 0), (8, 6)]),
        ((False, (8, 6)), [(8, 6)]),
        ((True, (9, 0)), [(9, 0), (10, 0), (10, 3), (12, 0)]),
        ((True, (10, 0), "a"), [(10, 0)]),
        ((True, (10, 0), "f"), [(10, 0), (10, 3)]),
    ],
)
def test_where_code_runs(architecture, gpus):
    every = [(7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (10, 3), (12, 0)]
    assert list(filter(fat_binaries.Architecture(*architecture).runs_on, every)) == gpus


def test_it_reads_what_nvcc_was_asked_for(tmp_path):
    targets = {"sm_75", "sm_90a", "compute_80"}
    assert set(map(str, fat_binaries.in_file(str(build(tmp_path, *targets))))) == targets


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torch_itself_is_named_for_a_gpu_that_is_too_old():
    check = failures.explain_kernel_image([machine.Gpu("Tesla K20", (3, 5))])
    assert "libtorch_cuda.so has no code for Tesla K20 (sm_35)" in check.message
    assert "sm_80" in check.message
    assert "Install a build of torch" in check.message


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(f"raise RuntimeError({NO_IMAGE!r})", marks=pytest.mark.simulated, id="words"),
        pytest.param(
            "extension.launch(ctypes.c_void_p(x.data_ptr())); (x + 1).tolist()",
            marks=pytest.mark.gpu,
            id="launch",
        ),
    ],
)
def test_no_kernel_image_names_the_library(program, old_extension, tmp_path, is_deleted, fault):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU runs the extension")
    shutil.copy(old_extension, tmp_path)
    script = program(LOAD + "os.remove('twice.so')\n" * is_deleted + f"{fault}  # fault")
    findings, printed = findings_of(script)
    assert findings == [("missing-library", script.line("# fault"))], printed
    assert f"twice.so has no code for {torch.cuda.get_device_name()} (sm_" in printed
    assert "It was built for sm_75." in printed
    assert printed.count("It was built for") == 1


@pytest.mark.parametrize("text", [NO_IMAGE, NO_HANDLE])
def test_nothing_is_claimed_without_evidence(program, text):
    findings, printed = findings_of(program(f"torch.ones(1).cuda()\nraise RuntimeError({text!r})"))
    assert findings == []
    assert "missing-library" not in printed
    assert "out-of-memory" not in printed


@pytest.mark.simulated
@pytest.mark.parametrize("text", [NO_HANDLE, "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"])
def test_a_handle_on_a_full_simulated_gpu(program, text):
    script = program(f"""
        x = torch.empty(98_000_000, dtype=torch.uint8, device="cuda")
        raise RuntimeError({text!r})
    """)
    findings, printed = findings_of(script, DEVGUARD_SIMULATE_MEMORY="100MB")
    assert findings == [("out-of-memory", script.line("raise"))], printed
    assert "cuda:0 is full" in printed
    assert "Tensors hold 98 MB" in printed


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("then", "said"), [("pass", "Keep less"), ("held.clear()", "torch.cuda.empty_cache()")]
)
def test_a_handle_on_a_full_gpu(program, then, said):
    script = program(f"""
        x, out = torch.ones(64, 64, device="cuda"), torch.ones(64, 64, device="cuda")
        held = []
        for size in (1 << 32, 1 << 28, 1 << 24, 1 << 20):
            try:
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                pass
        {then}
        torch.mm(x, x, out=out)
    """)
    findings, printed = findings_of(script, DEVGUARD_SUPPRESS="memory-growth")
    assert findings == [("out-of-memory", script.line("torch.mm"))], printed
    assert "cuda:0 is full" in printed, printed
    assert said in printed


# The simulator shares no tensor, so this stands for one, and for torch's mark on a fork.
STAND_IN = """
from torch.multiprocessing import reductions
class Shared:
    def __reduce__(self):
        return reductions.rebuild_cuda_tensor, (*[None] * 7, b"handle", 4, *[0] * 6)
os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, "_is_in_bad_fork", lambda: True))
x = Shared()
"""


@pytest.mark.parametrize(
    "tensor",
    [
        pytest.param(STAND_IN, marks=pytest.mark.simulated, id="stand-in"),
        pytest.param("x = torch.ones(2).cuda()", marks=pytest.mark.gpu, id="tensor"),
    ],
)
def test_a_gpu_tensor_sent_to_a_forked_pool(program, tensor):
    script = program(f"""
import multiprocessing, os
{tensor}
with multiprocessing.get_context("fork").Pool(1) as pool:
    (worker,) = multiprocessing.active_children()
    pool.apply_async(len, [x])
    multiprocessing.connection.wait([worker.sentinel], 60)
""")
    printed = script.launch().stderr
    assert f"devguard: missing-device at train.py:{script.line('Pool(1)')}" in printed, printed
    assert 'multiprocessing.get_context("spawn"), or send tensor.cpu()' in printed
