import json
import signal

import pytest

import devguard
import trace_processor
from support import PROFILE, REAL_GPU, ROOT, Program, read_report, stack

ON = {"DEVGUARD_TIMELINE": "trace.json", "DEVGUARD_REPORT": "report.json"}
RECORDED = ROOT / "tests/python/data"


def traced(written):
    run = written.launch(**ON)
    assert run.returncode == 0, run.stderr
    folder = written.path.parent
    return read_report(folder / "trace.json"), read_report(folder / "report.json")


def on_line(events, written, mark, category):
    wanted = (category, written.line(mark))
    return [e for e in events if (e.get("cat"), e["args"].get("line")) == wanted]


def row(report, written, mark, kind):
    wanted = (written.line(mark), kind)
    return next(t for t in report["transfers"] if (t["site"]["line"], t["kind"]) == wanted)


def test_calls_migrations_and_findings_are_marked_and_perfetto_loads_them(program, tmp_path):
    written = program(
        """
        x = torch.ones(4).cuda()  # upload
        for _ in range(3):
            x + torch.ones(4)  # repair
        nn.Parameter(torch.ones(2)).cuda().grad  # leaf
        """,
        name='a "quoted\\" é.py',
    )
    events, report = traced(written)
    (upload,) = on_line(events, written, "# upload", "copy_call")
    assert upload["args"] == {
        "file": str(written.path),
        "line": 2,
        "function": "<module>",
        "bytes": 16,
    }
    assert len(on_line(events, written, "# repair", "migration")) == 3
    assert [e["name"] for e in on_line(events, written, "# leaf", "finding")] == ["moved-leaf"]
    assert report["timeline"]["lost_records"] == 0
    if not REAL_GPU:
        assert not any("dur" in event for event in events)
        assert {row["gpu_seconds"] for row in report["transfers"]} == {None}
    slices = trace_processor.counts(tmp_path / "trace.json", "select count(*) from slice")
    assert slices == [sum(event["ph"] != "M" for event in events)]


def test_perfetto_loads_a_trace_from_a_real_gpu():
    trace = RECORDED / "trace.json"
    kernels = sum(event.get("cat") == "kernel" for event in read_report(trace))
    query = "select count(*) from slice where category = 'kernel' and dur > 0"
    assert trace_processor.counts(trace, query) == [kernels] != [0]


def test_a_killed_run_leaves_a_trace_that_opens(program, tmp_path):
    written = program("""
        import os, time
        x = torch.ones(4).cuda()
        while os.path.getsize("trace.json") < 300_000:
            (x + x).cpu()
        os.kill(os.getpid(), 9)
        """)
    assert written.launch(**ON).returncode == -signal.SIGKILL
    (slices,) = trace_processor.counts(tmp_path / "trace.json", "select count(*) from slice")
    assert slices > 500


def test_it_can_be_turned_on_and_off_in_a_running_program(program, tmp_path):
    written = program("""
        torch.ones(1).cuda()
        devguard.configure(timeline=path)
        torch.ones(2).cuda()
        devguard.configure(timeline=None)
        torch.ones(3).cuda()
        """)
    written.run(path=tmp_path / "trace.json")
    events = read_report(tmp_path / "trace.json")
    assert [e["args"]["bytes"] for e in events if e.get("cat") == "copy_call"] == [8]


def test_an_unwritable_path_is_refused_at_once(tmp_path):
    with pytest.raises(devguard.OptionError, match="cannot write the timeline"):
        devguard.configure(timeline=tmp_path / "absent/trace.json")


def test_a_file_that_cannot_grow_stays_whole_and_the_program_goes_on(program, tmp_path):
    written = program("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        x = torch.ones(4).cuda()
        print(sum(x[0].item() for _ in range(2000)))
        """)
    run = written.launch(**ON)
    assert (run.returncode, run.stdout) == (0, "2000.0\n")
    assert "timeline switched off: cannot write" in run.stderr
    assert len(read_report(tmp_path / "trace.json")) > 100


@pytest.mark.gpu
def test_gpu_work_has_its_line_stream_bytes_and_memory(program):
    written = program("""
        pageable, pinned = torch.ones(1000), torch.ones(1000).pin_memory()
        x = pageable.cuda()  # pageable
        with torch.cuda.stream(torch.cuda.Stream()):
            pinned.cuda(non_blocking=True).sin()  # side
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            x.clone().sin()
        for _ in range(3):
            graph.replay()  # replay
        x.cpu()
        torch.cuda._sleep(100_000_000)
        x.cpu()  # stall
        __import__("time").sleep(0.02)
        x.sin().cpu()
        """)
    events, report = traced(written)
    (first,), (side,) = (
        on_line(events, written, m, "gpu_memcpy") for m in ("# pageable", "# side")
    )
    assert [e["args"]["memory"] for e in (first, side)] == ["pageable", "pinned"]
    assert first["args"]["stream"] != side["args"]["stream"]
    assert first["args"]["bytes"] == 4000
    assert "sin" in on_line(events, written, "# side", "kernel")[0]["name"]
    assert len(on_line(events, written, "# replay", "kernel")) >= 3
    assert row(report, written, "# replay", "d2d")["bytes"] == 12000
    assert row(report, written, "# pageable", "h2d")["gpu_seconds"] == pytest.approx(
        first["dur"] / 1e6
    )
    stall = row(report, written, "# stall", "sync")
    assert stall["kernel_wait_seconds"] > stall["idle_seconds"] > stall["copy_seconds"] > 0
    assert report["unavailable"] == []


# Without torch, which would bring its own CUPTI.
@pytest.mark.gpu
def test_cupti_12_serves_as_well(tmp_path):
    pytest.importorskip("cupy")
    library = stack("cupti12") / "nvidia/cuda_cupti/lib/libcupti.so.12"
    source = f"""
        import ctypes, cupy, numpy
        from _devguard import _native
        ctypes.CDLL("{library}")
        cupy.zeros(1)
        _native.cuda_has_started("CuPy")
        x = cupy.asarray(numpy.ones(1000, "float32"))  # up
        y = cupy.sin(x)  # kernel
        y.get()  # down
        assert "libcupti.so.13" not in open("/proc/self/maps").read()
        """
    written = Program(tmp_path / "old.py", source, prelude="")
    events, report = traced(written)
    assert "sin" in on_line(events, written, "# kernel", "kernel")[0]["name"]
    for mark, kind in (("# up", "h2d"), ("# down", "d2h")):
        copies = row(report, written, mark, kind)
        assert (copies["count"], copies["bytes"]) == (1, 4000)
        assert 0 < copies["gpu_seconds"] < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "upload"), [("cupy", "cupy.asarray(host)"), ("jax", "jax.device_put(host)")]
)
def test_copies_of_other_libraries_have_their_line(program, monkeypatch, library, upload):
    pytest.importorskip(library)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    written = program(f"""
        import {library}
        torch.ones(1).cuda()
        host = np.ones(25_000, "float32")
        x = {upload} + 1  # up
        back = x.get() if hasattr(x, "get") else np.asarray(x)  # down
        """)
    events, _ = traced(written)
    copies = [e for e in events if e.get("cat") == "gpu_memcpy" and e["args"]["bytes"] == 100_000]
    found = {(e["name"], e["args"]["line"]) for e in copies}
    assert found >= {("h2d", written.line("# up")), ("d2h", written.line("# down"))}


REAL_WORK = {
    "torchvision": """
model = __import__("torchvision").models.resnet50().cuda()
optimizer, images = torch.optim.SGD(model.parameters()), torch.randn(32, 3, 224, 224).pin_memory()
def work():
    for _ in range(10):
        loss = model(images.cuda()).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step(); loss.item()
""",
    "transformers": """
from transformers import GPT2Config, GPT2LMHeadModel
model, ids = GPT2LMHeadModel(GPT2Config(n_layer=4)).cuda().eval(), torch.ones(2, 8).long()
def work():
    model.generate(ids.cuda(), min_new_tokens=100, max_new_tokens=100, pad_token_id=0).tolist()
""",
}
COMPARE = """
import devguard, json
work()
with devguard.record() as report:
    work()
ours = dict()
for row in report.transfers:
    sums = ours.setdefault(row.kind, [0, 0, 0])
    sums[:] = sums[0] + row.count, sums[1] + row.bytes, sums[2] + (row.gpu_seconds or 0)
json.dump(ours, open("ours.json", "w"))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("library", REAL_WORK)
def test_counts_bytes_and_times_equal_torch_profilers(program, tmp_path, library):
    pytest.importorskip(library)
    written = program(REAL_WORK[library] + COMPARE + PROFILE.format(work="work()"))
    run = written.launch(DEVGUARD_TIMELINE="timeline.json")
    assert run.returncode == 0, run.stderr
    ours, theirs = read_report(tmp_path / "ours.json"), read_report(tmp_path / "totals.json")
    del ours["sync"], theirs["sync"]
    assert {kind: sums[:2] for kind, sums in ours.items()} == theirs
    events = read_report(tmp_path / "trace.json")["traceEvents"]
    seconds = sum(e["dur"] for e in events if e.get("cat") == "gpu_memcpy") / 1e6
    # How close the times are is a measurement, so it is printed and only loosely asserted.
    ratio = sum(sums[2] for sums in ours.values()) / seconds
    print(library, theirs, "copy time against torch.profiler:", ratio)
    assert 0.5 < ratio < 2


SESSIONS = """
import json
from torch.profiler import profile, schedule
x, graph, seen = torch.ones(8).cuda(), torch.cuda.CUDAGraph(), []
with torch.cuda.graph(graph):
    x.cos()
def work():
    (torch.ones(8).cuda() + x).sum().item()
    graph.replay()
    torch.cuda.synchronize()
def count(profiler):
    events = [e for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert all(0 < e.device_time < 1e6 for e in events)
    seen.append(sorted(e.name for e in events))
work()  # before
for _ in range(2):
    with profile() as profiler:
        work()
    count(profiler)
with profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=2), on_trace_ready=count) as profiler:
    for _ in range(8):
        work()
        profiler.step()
torch.ones(64).cuda()  # after
print(json.dumps(seen))
"""


@pytest.mark.gpu
def test_torch_profiler_sees_the_same_with_and_without_devguard(program):
    written = program(SESSIONS)
    stock = json.loads(written.launch(preload=False).stdout)
    assert len(stock) == 4
    assert all(stock)
    for variables in ({"DEVGUARD_REPORT": "report.json"}, ON):
        run = written.launch(**variables)
        assert json.loads(run.stdout) == stock, run.stderr
        report = read_report(written.path.with_name("report.json"))
        after = [t for t in report["transfers"] if t["site"]["line"] == written.line("# after")]
        reasons = " ".join(gap["reason"] for gap in report["unavailable"])
        print(reasons, after)
        assert ("while torch.profiler" in reasons) == (variables is ON)
        assert after
        assert all((t["gpu_seconds"] or 0) < 1 for t in report["transfers"])


STEPS = """
    torch.ones(1).cuda()  # set-up
    weight = torch.ones(2, device="cuda", requires_grad=True)
    for step in range(1, 7):
        weight.sum().backward()
        torch.ones(step).cuda()  # upload
    """


@pytest.mark.parametrize(
    ("window", "steps", "said"),
    [("3-4", [3, 4], "3 to 4"), ("0-1", [1], "0 to 1"), ("5-99", [5, 6], "5 to 6")],
)
def test_timeline_steps_limits_the_trace_and_not_the_ledger(program, window, steps, said):
    written = program(STEPS)
    run = written.launch(**ON, DEVGUARD_TIMELINE_STEPS=window, DEVGUARD_SUMMARY="always")
    events, report = (read_report(written.path.with_name(name)) for name in ON.values())
    uploads = on_line(events, written, "# upload", "copy_call")
    assert [event["args"]["bytes"] // 4 for event in uploads] == steps
    assert bool(on_line(events, written, "# set-up", "copy_call")) == window.startswith("0")
    assert row(report, written, "# upload", "h2d")["count"] == 6
    assert f"cover only steps {said}" in run.stderr


@pytest.mark.parametrize(
    ("trace", "said"), [("trace.json", "step 7, and the run had 6 steps"), (None, "names no file")]
)
def test_a_window_that_gives_no_trace_says_why(program, tmp_path, trace, said):
    run = program(STEPS).launch(DEVGUARD_TIMELINE=trace, DEVGUARD_TIMELINE_STEPS="7-9")
    assert said in run.stderr
    assert not (tmp_path / "trace.json").exists()


@pytest.mark.parametrize(("later", "steps"), [("5-5", [2, 5]), (None, [2, 4, 5, 6])])
def test_a_later_window_adds_to_the_trace(program, later, steps):
    change = f"    if step == 3: __import__('devguard').configure(timeline_steps={later!r})\n"
    written = program(STEPS + change)
    run = written.launch(**ON, DEVGUARD_TIMELINE_STEPS="2", DEVGUARD_SUMMARY="always")
    events = read_report(written.path.with_name("trace.json"))
    uploads = on_line(events, written, "# upload", "copy_call")
    assert [event["args"]["bytes"] // 4 for event in uploads] == steps
    assert "cover only some steps" in run.stderr
    assert "cover only steps" not in run.stderr


def test_a_loaders_workers_say_nothing_about_the_window(program):
    run = program("""
    weight = torch.ones(2, device="cuda", requires_grad=True)
    for epoch in range(3):
        for batch in torch.utils.data.DataLoader(range(4), 2, num_workers=1):
            (weight * batch.cuda()).sum().backward()
    """).launch(**ON, DEVGUARD_TIMELINE_STEPS="2-3", DEVGUARD_SUMMARY="always")
    assert run.stderr.count("timeline incomplete") == 1
    assert "cover only steps 2 to 3" in run.stderr


def test_the_parent_of_a_worker_that_trains_says_nothing_about_the_window(program):
    run = program("""
    def train():
        weight = torch.ones(2).cuda().requires_grad_()
        for _ in range(3): weight.sum().backward(); weight[0].item()
    if __name__ == "__main__":
        worker = torch.multiprocessing.get_context("spawn").Process(target=train)
        worker.start(); worker.join()
    """).launch(**ON, DEVGUARD_TIMELINE_STEPS="2-3", DEVGUARD_SUMMARY="always")
    assert run.stderr.count("timeline incomplete") == 1
    assert "cover only steps 2 to 3" in run.stderr


def test_a_pass_inside_another_begins_no_step(program):
    nested = '__import__("torch.utils.checkpoint").utils.checkpoint.checkpoint(torch.sin, weight, use_reentrant=True)'
    written = program(STEPS.replace("weight.sum()", f"{nested}.sum()"))
    written.launch(**ON, DEVGUARD_TIMELINE_STEPS="3-4")
    events, report = (read_report(written.path.with_name(name)) for name in ON.values())
    uploads = on_line(events, written, "# upload", "copy_call")
    assert ([event["args"]["bytes"] // 4 for event in uploads], report["steps"]) == ([3, 4], 6)


def test_a_window_without_gpu_work_claims_no_steps(program, tmp_path):
    written = program("for _ in range(3): torch.ones(1, requires_grad=True).sum().backward()")
    run = written.launch(**ON, DEVGUARD_TIMELINE_STEPS="1-2")
    assert "nothing was recorded in steps 1 to 2" in run.stderr
    assert not (tmp_path / "trace.json").exists()
