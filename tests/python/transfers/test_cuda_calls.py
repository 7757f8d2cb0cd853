"""Calls that an extension makes to CUDA itself, judged by what the real driver then does."""

import pytest
import torch

import devguard

pytestmark = pytest.mark.gpu

START = """
import ctypes
cuda = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
P, N, UP, DOWN, ANY = ctypes.c_void_p, ctypes.c_size_t, 1, 2, 4
gpu, other, plain = torch.ones(1 << 21).cuda(), torch.ones(1 << 21).cuda(), torch.ones(1 << 21)
pinned = plain.pin_memory()
G, O, H, PIN = (P(tensor.data_ptr()) for tensor in (gpu, other, plain, pinned))
memory, managed = P(), P()
cuda.cudaMalloc(ctypes.byref(memory), N(1 << 26)), cuda.cudaMallocManaged(ctypes.byref(managed), N(64), 1)
"""
CALLS = {
    "blocking upload": "cuda.cudaMemcpy(G, PIN, N(64), UP)",
    "blocking download": "cuda.cudaMemcpy(H, G, N(64), ANY)",
    "blocking copy on the GPU": "cuda.cudaMemcpy(G, O, N(64), ANY)",
    "pinned download": "cuda.cudaMemcpyAsync(PIN, G, N(64), DOWN, None)",
    "pageable download": "cuda.cudaMemcpyAsync(H, G, N(64), DOWN, None)",
    "small pageable upload": "cuda.cudaMemcpyAsync(G, H, N(64), UP, None)",
    "large pageable upload": "cuda.cudaMemcpyAsync(G, H, N(1 << 23), UP, None)",
    "pitched download": "cuda.cudaMemcpy2DAsync(H, N(64), G, N(64), N(32), N(2), DOWN, None)",
    "between host buffers": "cuda.cudaMemcpyAsync(H, PIN, N(64), ANY, None)",
    "into managed memory": "cuda.cudaMemcpyAsync(managed, G, N(64), ANY, None)",
    "memset on the GPU": "cuda.cudaMemset(G, 0, N(64))",
    "memset of pinned memory": "cuda.cudaMemset(PIN, 0, N(64))",
    "free": "cuda.cudaFree(memory)",
    "free of null": "cuda.cudaFree(None)",
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_counts_as_a_sync_exactly_if_it_blocks(program, name):
    names = program(START + f"def call(): return {CALLS[name]}").run()
    if name != "free":
        names["call"]()  # The first call may load a kernel.
    torch.cuda.synchronize()
    torch.cuda._sleep(200_000_000)
    (busy := torch.cuda.Event()).record()
    with devguard.record() as report:
        status = names["call"]()
    blocked = busy.query()
    torch.cuda.synchronize()
    assert (status, any(row.kind == "sync" for row in report.transfers)) == (0, blocked)


def test_an_event_that_ctypes_records_is_a_wait_for_the_copy(program):
    run = program("""
        import ctypes
        x, pinned, done = torch.ones(4).cuda(), torch.zeros(4).pin_memory(), torch.cuda.Event()
        done.record()
        record = ctypes.CDLL("libcuda.so.1").cuEventRecord
        pinned.copy_(x, non_blocking=True)
        assert record(ctypes.c_void_p(done.cuda_event), None) == 0
        done.synchronize()
        print(pinned.sum().item())
        """).launch()
    assert run.stdout == "4.0\n"
    assert "async-race" not in run.stderr


def test_a_batch_is_counted_copy_by_copy(program):
    written = program(START + """
class Attributes(ctypes.Structure):
    _fields_ = [("order", ctypes.c_int), ("rest", ctypes.c_int * 5)]
stream = torch.cuda.Stream()
status = cuda.cudaMemcpyBatchAsync((P * 2)(G, PIN), (P * 2)(PIN, O), (N * 2)(16, 32), N(2), ctypes.byref(Attributes(1)), (N * 1)(0), N(1), P(stream.cuda_stream))
stream.synchronize()
""")  # fmt: skip
    assert written.run()["status"] == 0
    assert written.transfers("BatchAsync") == {"h2d": (1, 16), "d2h": (1, 32)}


def test_a_device_address_that_is_called_the_hosts_is_not_read(program):
    names = program(
        START + "statuses = [cuda.cudaMemcpy(O, G, N(4096), UP) for _ in range(40)]"
    ).run()
    assert len(set(names["statuses"])) == 1
    names["cuda"].cudaGetLastError()


def test_strict_mode_fails_once_the_ledger_is_lost_unless_races_are_allowed(program):
    run = program("""
        import ctypes, devguard
        torch.ones(1).cuda()
        ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}").cudaDeviceSynchronize()
        with torch.profiler.profile():
            with devguard.allow("async-race"), devguard.strict(): print("allowed")
            with devguard.strict(): pass
        """).launch()
    assert run.stdout == "allowed\n"
    assert "torch.profiler" in run.stderr.partition("DeviceError")[2]
