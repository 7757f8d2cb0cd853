"""Where the ledger's events come from. Without a GPU, absent_gpu.cc answers torch's calls."""

import pytest
import torch

from ledger_programs import ITEM, START, SYNC
from support import REAL_GPU, read_report


def test_the_slots_show_torchs_calls_and_leave_cupti_free(program, on_cuda):
    written = program(START + """
host, side = torch.ones(256), torch.cuda.Stream()
y = host.cuda()  # upload
pinned.to("cuda", non_blocking=True)  # async
y.clone()  # clone
y.cpu()  # download
y[0].item()  # item
host.copy_(y, non_blocking=True)  # pageable
torch.cuda.synchronize()  # device
side.synchronize()  # stream
side.record_event().synchronize()  # event
y + y  # kernel
print(has_cupti())
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.gaps) == ("False\n", "")
    assert run.transfers("# upload") == {"h2d": (1, 1024), **SYNC}
    assert run.transfers("# async") == {"h2d": (1, 1024)}
    assert run.transfers("# clone") == {"d2d": (1, 1024)}
    assert run.transfers("# download") == run.transfers("# pageable") == {"d2h": (1, 1024), **SYNC}
    assert run.transfers("# item") == ITEM
    assert [run.transfers(mark) for mark in ("# device", "# stream", "# event")] == [SYNC] * 3
    assert run.transfers("# kernel") == {}


def test_the_slots_show_a_race_and_every_way_of_waiting(program, on_cuda):
    written = program(START + """
side, main = torch.cuda.Stream(), torch.cuda.current_stream()
def poll(fence):
    while not fence.query(): pass
def through_side_stream():
    side.wait_stream(main)
    side.synchronize()
for wait in (torch.cuda.synchronize, x[0].item, through_side_stream, lambda: poll(main),
             lambda: main.record_event().synchronize(), lambda: poll(main.record_event())):
    pinned.copy_(x, non_blocking=True)  # awaited
    wait()
    pinned.sum()
pinned.copy_(x, non_blocking=True)  # racy
side.synchronize()
pinned.sum()
""")  # fmt: skip
    assert on_cuda(written, "imports").races == [written.line("# racy")]


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cupti", "imports"])
def test_a_graph_that_waits_through_an_external_event_causes_no_race(program, on_cuda, source):
    written = program(START + """
side, done, ready = torch.cuda.Stream(), torch.cuda.Event(external=True), torch.cuda.Event(external=True)
records, waits = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
ready.record()
with torch.cuda.graph(records): x.add_(0); done.record()
with torch.cuda.graph(waits): ready.wait(); x.add_(0)
def through_record():
    records.replay()
    done.synchronize()
def through_wait():
    ready.record()
    with torch.cuda.stream(side): waits.replay()
    side.synchronize()
for wait in through_record, through_wait:
    pinned.zero_()
    torch.cuda._sleep(100_000_000)
    pinned.copy_(x, non_blocking=True)
    wait()
    assert pinned.sum() == 256
pinned.copy_(x, non_blocking=True)  # racy
pinned.sum()
""")  # fmt: skip
    assert on_cuda(written, source).races == [written.line("# racy")]


@pytest.mark.parametrize("source", ["cupti", "auto"])
def test_counting_goes_on_during_and_after_torch_profiler(program, on_cuda, source):
    written = program(START + """
x[0].item()  # before
for _ in range(2):
    with torch.profiler.profile():
        x[0].item()  # during
        print(budget(x[0].item), budget(x.clone))
        pinned.copy_(x, non_blocking=True)  # first race
        pinned.sum()
    x[0].item()  # after
    print(budget(x[0].item), budget(x.clone))
pinned.copy_(x, non_blocking=True)  # second race
pinned.sum()
""")  # fmt: skip
    run = on_cuda(written, source)
    assert (run.stdout, run.gaps) == ("exceeded kept\n" * 4, "")
    assert run.transfers("# before") == ITEM
    assert run.transfers("# during") == run.transfers("# after") == {"d2h": (2, 8), "sync": (2, 0)}
    assert sorted(run.races) == [written.line("# first race"), written.line("# second race")]


def test_a_copy_in_flight_is_followed_across_a_change_of_source(program, on_cuda):
    written = program(START + f"""
for source in "cupti", "imports":
    pinned.copy_(x, non_blocking=True)  # awaited
    devguard.configure(ledger_source=source)
    stream = torch.cuda.current_stream()
    # The stand-in's CUPTI reports no events.
    (stream.record_event() if {REAL_GPU} or source == "imports" else stream).synchronize()
    pinned.sum()
pinned.copy_(x, non_blocking=True)  # racy
devguard.configure(ledger_source="cupti")
pinned.sum()
""")  # fmt: skip
    assert on_cuda(written, "imports").races == [written.line("# racy")]


@pytest.mark.gpu
def test_a_budget_of_copies_does_not_pass_a_graph_that_copies(program, on_cuda):
    written = program(START + """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): x.copy_(pinned, non_blocking=True)
print(budget(graph.replay))
try:
    with devguard.budget(copies=0): graph.replay()
except devguard.DeviceError as error: print("CUDA graph was replayed" in str(error))
""")  # fmt: skip
    assert on_cuda(written, "auto").stdout == "kept\nTrue\n"


def test_nothing_is_counted_twice_as_the_source_changes(program, on_cuda):
    written = program(START + """
for source in ["cupti", "auto", "cupti", "imports"] * 2:
    devguard.configure(ledger_source=source)
    print(int(has_cupti()), end="")
    x[0].item()  # item
    x.copy_(pinned, non_blocking=True)  # still known to be pinned
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert run.stdout == "10101010"
    assert run.transfers("# item") == {"d2h": (8, 32), "sync": (8, 0)}
    assert run.transfers("# still") == {"h2d": (8, 8192)}


@pytest.mark.skipif(REAL_GPU, reason="only the stand-in can hold a copy up")
@pytest.mark.parametrize(("old", "new"), [("imports", "cupti"), ("cupti", "imports")])
def test_a_call_during_which_the_source_changes_leaves_a_gap(program, on_cuda, old, new):
    written = program(START + f"""
import threading
devguard.configure(ledger_source="{old}")
@ctypes.CFUNCTYPE(None)
def change_source():
    other = threading.Thread(target=lambda: devguard.configure(ledger_source="{new}"))
    other.start(); other.join()
ctypes.c_void_p.in_dll(cupti, "during_copy").value = ctypes.cast(change_source, ctypes.c_void_p).value
print(budget(x.clone), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert run.stdout == "unchecked kept\n"
    assert "may have gone uncounted" in run.gaps


def test_a_budget_takes_cupti_if_it_is_free(program, on_cuda):
    written = program(START + "print(has_cupti(), budget(x.clone), has_cupti())")
    assert on_cuda(written, "auto").stdout == "False kept True\n"


def test_counting_works_while_another_tool_holds_cupti(program, on_cuda):
    written = program(START + """
assert subscribe(ctypes.byref(handle), idle, None) == 0
devguard.configure(ledger_source="cupti", timeline="trace.json")
x[0].item()  # item
with devguard.strict(): print(budget(x[0].item), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.transfers("# item")) == ("exceeded kept\n", ITEM)
    assert run.gaps == "nothing was recorded while another tool, such as a profiler, held CUPTI"
    assert "timeline incomplete" in run.stderr


PROTON = """
import contextlib
from triton._C.libproton import proton
with contextlib.suppress(TypeError): proton.start()
"""


@pytest.mark.parametrize("tool", ["cupti.cuptiSubscribe", PROTON], ids=["ctypes", "proton"])
def test_steps_aside_before_a_tool_subscribes(program, on_cuda, tool):
    written = program(f"{START}\nbefore = has_cupti()\n{tool}\nprint(before, has_cupti())\nx[0].item()  # item")  # fmt: skip
    run = on_cuda(written, "cupti")
    assert (run.stdout, run.transfers("# item")) == ("True False\n", ITEM)


@pytest.mark.skipif(REAL_GPU, reason="only the stand-in tells, and overhead.py times the real one")
def test_cupti_is_detached_after_a_window_but_not_under_another_tool(program, on_cuda):
    written = program(START + """
detachments = ctypes.c_int.in_dll(cupti, "detachments")
devguard.configure(timeline="trace.json", timeline_steps="0")
print(has_cupti(), detachments.value)
torch.ones(1, requires_grad=True).sum().backward()
print(has_cupti(), detachments.value)
devguard.configure(ledger_source="cupti")
cupti.cuptiSubscribe
print(has_cupti(), detachments.value)
x[0].item()  # item
""")  # fmt: skip
    run = on_cuda(written, "auto")
    # An older CUPTI is not safe to attach again, so devguard only unsubscribes from it.
    once = int(tuple(map(int, torch.version.cuda.split("."))) >= (12, 6))
    assert (run.stdout, run.transfers("# item")) == (f"True 0\nFalse {once}\nFalse {once}\n", ITEM)


@pytest.mark.parametrize(("source", "copies"), [("auto", 1), ("cupti", 0)])
def test_proton_gets_the_copy_of_cupti_that_the_driver_serves(program, on_cuda, source, copies):
    pytest.importorskip("triton", minversion="3.6")
    written = program(START + """
import contextlib, os, triton
from triton._C.libproton import proton
own = os.environ["TRITON_CUPTI_LIB_PATH"] = triton.knobs.proton.cupti_lib_dir
with contextlib.suppress(RuntimeError): proton.finalize(proton.start("p", "shadow", "tree", "cupti", ""), "hatchet")
print(len({l.split()[-1] for l in open("/proc/self/maps") if own in l}), os.environ["TRITON_CUPTI_LIB_PATH"] == own)
""")  # fmt: skip
    assert on_cuda(written, source).stdout == f"{copies} True\n"


@pytest.mark.skipif(not REAL_GPU, reason="needs a GPU")
@pytest.mark.parametrize("source", ["auto", "cupti"])
def test_proton_sees_every_kernel(program, on_cuda, source):
    pytest.importorskip("triton")
    written = program("""
import json, triton.profiler as proton
x = torch.ones(256).cuda()
proton.start("profile")
for _ in range(5): (x + x)[0].item()  # item
proton.finalize()
kernels = json.load(open("profile.hatchet"))[0]["children"]
print(sum(kernel["metrics"]["count"] for kernel in kernels))
""")
    run = on_cuda(written, source)
    assert (run.stdout, run.transfers("# item")) == ("5\n", {"d2h": (5, 20), "sync": (5, 0)})


def test_a_forked_worker_runs_as_ever(program, on_cuda):
    written = program(START + """
loader = torch.utils.data.DataLoader(range(8), 4, num_workers=2, pin_memory=True)
print([batch.cuda().cpu().tolist() for batch in loader])  # loop
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.gaps) == ("[[0, 1, 2, 3], [4, 5, 6, 7]]\n", "")
    assert run.transfers("# loop") == {"h2d": (2, 64), "d2h": (2, 64), "sync": (4, 0)}


def test_a_timeline_of_a_few_steps_has_cupti_only_for_those(program, on_cuda):
    written = program(START + """
weight = torch.ones(2, requires_grad=True)
for step in range(1, 7):
    weight.sum().backward()
    print(int(has_cupti()), end="")
    x[0].item()  # item
""")  # fmt: skip
    run = on_cuda(written, "auto", DEVGUARD_TIMELINE="trace.json", DEVGUARD_TIMELINE_STEPS="3-4")
    assert (run.stdout, run.transfers("# item")) == ("001100", {"d2h": (6, 24), "sync": (6, 0)})
    events = read_report(written.path.with_name("trace.json"))
    assert sum(event.get("cat") == "sync" for event in events) == 2
    assert sum(row["count"] for row in run.report["transfers"] if row["kind"] == "sync") == 7


def test_the_timeline_pauses_for_a_profiler(program, on_cuda):
    written = program(START + """
x[0].item()  # before
with torch.profiler.profile():
    x[0].item()  # during
""")  # fmt: skip
    run = on_cuda(written, "cupti", DEVGUARD_TIMELINE="trace.json")
    events = read_report(written.path.with_name("trace.json"))
    lines = {event["args"]["line"] for event in events if event.get("cat") == "sync"}
    assert written.line("# before") in lines
    assert written.line("# during") not in lines
    assert run.transfers("# during") == ITEM
    assert "nothing was recorded while torch.profiler had CUPTI" in run.gaps


def test_short_profiler_runs_leave_no_threads_behind(program, on_cuda):
    written = program(START + """
import os
from _devguard import _native
before = len(os.listdir("/proc/self/task"))
for _ in range(30):
    _native.yield_cupti("a profiler")
    _native.take_cupti_back()
print(len(os.listdir("/proc/self/task")) - before)
""")  # fmt: skip
    assert int(on_cuda(written, "cupti", DEVGUARD_TIMELINE="trace.json").stdout) <= 1


def test_a_forked_child_leaves_the_gpu_alone_in_a_window(program, on_cuda):
    written = program(START + """
import os
if os.fork() == 0:
    for _ in range(3):
        torch.ones(2, requires_grad=True).sum().backward()
        print(int(has_cupti()), end="", flush=True)
    os._exit(0)
os.wait()
""")  # fmt: skip
    run = on_cuda(written, "auto", DEVGUARD_TIMELINE="trace.json", DEVGUARD_TIMELINE_STEPS="2")
    assert "internal error" not in run.stderr
    assert REAL_GPU or run.stdout == "000"


@pytest.mark.parametrize("source", ["imports", "cupti"])
def test_a_stream_that_starts_cuda_is_known(program, on_cuda, source):
    if source == "cupti" and not REAL_GPU:
        pytest.skip("needs a CUPTI that reports streams")
    script = program("""
        side, x = torch.cuda.Stream(), torch.empty(8, device="cuda")
        x.copy_(torch.ones(8))
        with torch.cuda.stream(side):
            y = x.clone()
        x.copy_(torch.ones(8))  # later
        """)
    findings = on_cuda(script, source).report["findings"]
    assert [(f["rule"], f["site"]["line"]) for f in findings] == [
        ("stream-race", script.line("# later"))
    ]
