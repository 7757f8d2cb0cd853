"""Kernels that are not torch's, collectives and graphs, which only a real GPU runs."""

import pytest

from support import read_report

pytestmark = pytest.mark.gpu

START = """
side, main = torch.cuda.Stream(), torch.cuda.current_stream()
x, y = torch.zeros(256, device="cuda"), torch.zeros(256, device="cuda")
def lag():
    torch.cuda._sleep(50_000_000)
"""
CUPY = """
import cupy
twice = cupy.RawKernel('extern "C" __global__ void twice(float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }', "twice")
twice.compile()
"""
TRITON = """
import triton, triton.language as tl
@triton.jit
def twice(x, y):
    at = tl.arange(0, 256)
    tl.store(y + at, 2 * tl.load(x + at))
"""
NCCL = """
import torch.distributed as dist
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
"""
# Each prints 512.0 if its accesses run in the order of the program.
RACES = {
    "triton": (TRITON + "twice[(1,)](x, y)\ntorch.cuda.synchronize()\nlag()\nx += 1  # earlier\n"
               "with torch.cuda.stream(side):\n    twice[(1,)](x, y)  # later\nside.synchronize()", "twice of Triton"),
    "default stream": (CUPY + "torch.cuda.synchronize()\nwith torch.cuda.stream(side):\n    lag()\n    x += 1  # earlier\n"
                       "    twice((1,), (256,), (x.data_ptr(), y.data_ptr()))  # later\n    y = y + 0\nside.synchronize()", "should have been launched there"),
    "compiled": ("double = torch.compile(lambda t: t * 2)  # earlier\ndouble(x)\nx += 1\ntorch.cuda.synchronize()\n"
                 "with torch.cuda.stream(side):\n    lag()\n    y = double(x)\ny = y + 0  # later", "uses it in the kernel triton_"),
    "collective": (NCCL + "x += 2\nlag()\nwork = dist.all_gather_into_tensor(y, x, async_op=True)  # earlier\ny = y + 0  # later",
                   "the stream of the collectives"),
}  # fmt: skip


def run_and_report(program, source, **variables):
    script = program(source)
    run = script.launch(DEVGUARD_REPORT="report.json", **variables)
    findings = read_report(script.path.with_name("report.json"))["findings"]
    return script, run, [f for f in findings if f["severity"] != "advice"]


@pytest.mark.parametrize("name", RACES)
def test_a_race_outside_torchs_operators_is_waited_out(program, name):
    source, words = RACES[name]
    script, run, findings = run_and_report(program, f"{START}{source}\nprint(y.sum().item())")
    assert (run.stdout.split()[-1:], len(findings)) == (["512.0"], 1), run.stderr
    lines = [findings[0][site]["line"] for site in ("site", "other_site")]
    assert lines == list(map(script.line, ["# later", "# earlier"]))
    assert words in findings[0]["message"]


def test_a_repair_gives_up_behind_a_gate(program):
    _, run, findings = run_and_report(program, START + CUPY + """
spin = cupy.RawKernel('extern "C" __global__ void spin(volatile int* open) { while (!*open); }', "spin")
gate = torch.zeros(1, dtype=torch.int32).pin_memory()
x.add_(0).sum().item()
with torch.cuda.stream(side), cupy.cuda.ExternalStream(side.cuda_stream):
    spin((1,), (1,), (gate.data_ptr(),))
    x += 1
x.sum()
gate.numpy()[0] = 1
torch.cuda.synchronize()
""")  # fmt: skip
    assert run.returncode == 0, run.stderr
    assert [(f["action"], f["outcome"][:12]) for f in findings] == [("observed", "Not repaired")]


def test_a_captured_graph_and_its_warm_up_are_no_race(program):
    _, run, findings = run_and_report(program, START + """
layer, graph = nn.Linear(256, 256).cuda(), torch.cuda.CUDAGraph()
side.wait_stream(main)
with torch.cuda.stream(side):
    layer(x).sum().backward()
main.wait_stream(side)
layer.zero_grad()
with torch.cuda.graph(graph):
    layer(x).sum().backward()
for _ in range(3):
    x += 1
    graph.replay()
print(layer.weight.grad[0, 0].item())
""", DEVGUARD_MODE="strict")  # fmt: skip
    assert (run.returncode, run.stdout, findings) == (0, "3.0\n", []), run.stderr


HOST_MEMORY = {
    "raw kernel": (CUPY + "twice((1,), (256,), (host.data_ptr(), y.data_ptr()))  # fault", "512.0", "twice of cupy"),
    "triton": (TRITON + "twice[(1,)](host, y)  # fault", "", "twice() runs on cuda:0, but host"),
    "nccl": (NCCL + "dist.all_reduce(host)  # fault", "", "all_reduce() runs on cuda:0, but host"),
}  # fmt: skip


@pytest.mark.parametrize("name", HOST_MEMORY)
def test_host_memory_for_a_kernel_is_mixed_devices(program, name):
    source, printed, words = HOST_MEMORY[name]
    start = 'host, y = torch.ones(256), torch.zeros(256, device="cuda")'
    script, run, findings = run_and_report(program, f"{start}{source}\nprint(y.sum().item())")
    found = [(f["rule"], f["site"]["line"]) for f in findings]
    assert found == [("mixed-devices", script.line("# fault"))], run.stderr
    assert words in findings[0]["message"]
    assert run.stdout.strip() == printed
