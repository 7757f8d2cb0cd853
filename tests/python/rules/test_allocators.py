"""The memory rules under torch's other allocators: cudaMallocAsync, and pluggable ones."""

import subprocess

import pytest
import torch

import devguard
from _devguard.torch_hooks import peaks
from support import notes, read_report

LEAK = """
model, kept = nn.Linear(1024, 1024, bias=False).cuda(), []
for step in range(60):
    output = model(torch.ones(512, 1024, device="cuda"))
    output.sum().backward()
    kept.append(output.detach())
"""
BUDGET = """
import devguard
try:
    with devguard.budget(memory="1 MB"):
        torch.ones(1 << 22, device="cuda")
except devguard.DeviceError as error:
    print(error)
"""
# The driver's own functions need no toolkit to link.
ALLOCATOR = """
#include <dlfcn.h>
#include <stddef.h>
static void* driver(const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }
void* take(size_t size, int gpu, void* stream) {
  void *context, *block = NULL;
  ((int (*)(void**, int))driver("cuDevicePrimaryCtxRetain"))(&context, gpu);
  ((int (*)(void*))driver("cuCtxSetCurrent"))(context);
  ((int (*)(void**, size_t))driver("cuMemAlloc_v2"))(&block, size);
  return block;
}
void give(void* block, size_t size, int gpu, void* stream) {
  ((int (*)(void*))driver("cuMemFree_v2"))(block);
}
"""


@pytest.mark.gpu
def test_every_memory_rule_works_under_cuda_malloc_async(program, tmp_path):
    run = program(f"""{LEAK}{BUDGET}
torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
features = [torch.zeros(50_000_000, device="cuda") for _ in range(9)]
""").launch(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync", DEVGUARD_REPORT="report.json")
    report = read_report(tmp_path / "report.json")
    found = {finding["rule"]: finding["message"] for finding in report["findings"]}
    assert "kept holds" in found["memory-growth"], run.stderr
    assert "live data" in found["out-of-memory"].lower()
    assert "over a budget of 1.0 MB" in run.stdout
    assert report["memory"]["peak_bytes"] > 500_000_000


@pytest.mark.gpu
def test_a_pluggable_allocator_has_its_leak_told_and_its_budget_refused(program, tmp_path):
    (tmp_path / "a.c").write_text(ALLOCATOR)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "a.c", "-o", "a.so", "-ldl"], cwd=tmp_path, check=True
    )
    run = program(f"""
memory = torch.cuda.memory
memory.change_current_allocator(memory.CUDAPluggableAllocator("./a.so", "take", "give"))
{BUDGET}{LEAK}{BUDGET}
print(devguard.memory())
""").launch()
    assert (run.returncode, "kept holds" in run.stderr) == (0, True), run.stderr
    assert run.stdout.count("the memory budget cannot be checked") == 2
    assert "in live tensors. The allocator keeps no statistics" in run.stdout


def refuse(*_):
    raise RuntimeError("CUDAPluggableAllocator does not yet support this.")


def test_an_allocator_that_answers_no_questions(program, monkeypatch, capsys):
    with devguard.budget(memory="1 GB"):  # It wraps torch's readers once CUDA has started.
        torch.ones(1, device="cuda")
    monkeypatch.setitem(peaks._originals, "_cuda_memoryStats", refuse)
    monkeypatch.setattr(torch._C, "_cuda_getMemoryFraction", refuse)
    script = program(LEAK + BUDGET + "memory = devguard.memory()")
    memory = script.run()["memory"]
    assert "kept holds" in script.finding.message
    assert "the memory budget cannot be checked" in capsys.readouterr().out
    assert (memory.allocated, memory.rows[0].holder) == (None, "kept")


def test_a_fraction_without_a_limit_is_the_whole_gpu(program, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getMemoryFraction", lambda gpu: 2**64 / 1e9)
    script = program(LEAK)
    script.run()
    assert "kept holds" in script.finding.message


def test_a_full_gpu_is_explained_when_torch_gives_no_size(program):
    from _devguard.adapters import uncaught

    script = program("""
        features = torch.zeros(1_000_000, device="cuda")
        raise torch.OutOfMemoryError("Allocation on device ")
        """)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        script.run()
    uncaught.annotate(raised.value)
    assert "does not say how much it needs" in notes(raised.value)
    assert "4.0 MB  features" in notes(raised.value)
