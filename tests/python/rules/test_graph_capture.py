"""Captures that fail, and work that silently stays out. A failed capture spoils torch's generator,
so each of those runs in a process of its own."""

import pytest

import devguard
from support import read_report

START = """
import gc, random, threading
torch.cuda.synchronize()
gc.collect()  # An earlier graph that is freed during a capture fails it.
x, side, graph = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
host, event, default = torch.ones(4), torch.cuda.Event(), torch.cuda.current_stream()
event.record(), (x + 1).sum(), x[x > 0], x.add_(0)
def in_thread(work):
    def swallow():
        try:
            work()
        except RuntimeError:
            pass
    thread = threading.Thread(target=swallow)
    thread.start(), thread.join()
with torch.cuda.graph(graph):  # capture
    y = x + 1
"""

FAILURES = {
    "x.sum().item()": "item() brings a value to the host",
    "x[x > 0]": "A mask",
    "x.nonzero()": "size depends on the values",
    "assert x.sum() > 0": "makes the host wait",
    "torch.cuda.synchronize()": "makes the host wait",
    "event.query()": "asks whether the GPU has finished",
    "torch.cuda.current_stream().record_event().synchronize()": "an event that was recorded",
    "torch.cuda.current_stream().wait_stream(side)": "work outside the capture",
    "default.wait_stream(torch.cuda.current_stream())": "has the default stream wait",
    "x + host.cuda()": "copy",
    "in_thread(lambda: x.sum().item())": "Another thread runs this line",
    "in_thread(lambda: torch.ones(1 << 20).pin_memory())": "asks CUDA for new memory",
    "in_thread(lambda: torch.empty(1 << 24, device='cuda'))": "Another thread runs this line",
    "side.wait_stream(torch.cuda.current_stream())\n    with torch.cuda.stream(side): x + 2": "has not waited for",
}


def launch(program, body, **variables):
    script = program(f"{START}    {body}  # fault\n")
    run = script.launch(DEVGUARD_REPORT="report.json", **variables)
    findings = read_report(script.path.with_name("report.json"))["findings"]
    return script, run, [finding for finding in findings if finding["severity"] != "advice"]


@pytest.mark.parametrize("body", FAILURES)
def test_a_failed_capture_is_traced_to_its_line(program, body):
    script, run, (finding,) = launch(program, body)
    assert (finding["rule"], finding["severity"], finding["count"]) == ("graph-capture", "error", 1)
    assert finding["site"]["line"] == script.line("# fault")
    assert finding["other_site"]["line"] == script.line("# capture")
    last_error = run.stderr.rpartition("Traceback")[2]
    assert FAILURES[body] in finding["message"] and FAILURES[body] in last_error


def test_a_capture_without_a_block_is_explained(program):
    source = """
    torch.ones(1).cuda(), torch.cuda.set_stream(torch.cuda.Stream())
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.cuda.synchronize()
    """
    assert "graph-capture at train.py:5" in program(source).launch().stderr


@pytest.mark.gpu
def test_the_start_of_cublas_is_named(program):
    _, _, (finding,) = launch(program, "x[None] @ x[:, None].expand(4, 4)")
    assert "first use of cuBLAS" in finding["message"]


@pytest.mark.gpu
def test_a_failure_is_also_traced_with_cupti(program):
    _, _, (finding,) = launch(program, "x.sum().item()", DEVGUARD_LEDGER_SOURCE="cupti")
    assert "makes the host wait" in finding["message"]


SILENT = {
    "with torch.cuda.stream(side): x.add_(1)": "add_() runs on a stream that is not part",
    "with torch.cuda.stream(default): x.add_(1)": "add_() runs on a stream that is not part",
    "in_thread(lambda: y.add_(1))": "add_() runs on a stream that is not part",
    "y = y * torch.rand(())": "draws random numbers on the CPU",
    "y = y * random.random()": "draws random numbers on the CPU",
    "y = y * np.random.uniform()": "draws random numbers on the CPU",
}


@pytest.mark.parametrize("body", SILENT)
def test_work_that_no_replay_repeats_is_a_warning(program, body):
    script = program(f"import numpy.random\n{START}    {body}  # fault\ntorch.cuda.synchronize()")
    script.run()
    finding = script.finding
    assert (finding.rule, finding.severity) == ("graph-capture", "warning")
    assert finding.site.line == script.line("# fault") and SILENT[body] in finding.message
    with pytest.raises(devguard.DeviceError, match="graph-capture"), devguard.strict():
        script.run()


@pytest.mark.parametrize(
    "body",
    [
        "y = F.dropout(y) * torch.rand(4, device='cuda')",
        "in_thread(lambda: (x.add_(1), torch.rand(4), sum(range(4))))",
        "own = torch.cuda.current_stream()\n    side.wait_stream(own)\n"
        "    with torch.cuda.stream(side): z = x * 3\n    own.wait_stream(side)",
    ],
)
def test_what_a_capture_can_hold_passes(program, body):
    script = program(f"{START}    {body}\ngraph.replay()\n")
    with devguard.strict():
        script.run()
    assert not script.findings


def test_a_finding_starts_no_collection_during_the_capture(program):
    body = "y = y * torch.rand(())\n    collects = gc.isenabled()\n"
    names = program(f"{START}    {body}collects_afterwards = gc.isenabled()").run()
    assert (names["collects"], names["collects_afterwards"]) == (False, True)
