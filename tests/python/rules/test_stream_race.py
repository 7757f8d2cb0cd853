"""Races between streams: found by their order, waited out, and cured by their edit."""

import json

import pytest
import torch

import devguard
from support import fix, read_report

START = """
side, third, main = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.current_stream()
x, event = torch.zeros(4, 1024, device="cuda"), torch.cuda.Event()
layer, rows = nn.Linear(1024, 1).cuda(), torch.tensor([1]).cuda()
def lag():
    torch.cuda._sleep(20_000_000)
torch.cuda.synchronize()
"""
ON_SIDE = "with torch.cuda.stream(side):\n    lag()\n    "
TEMPORARY = (
    "old = torch.ones(4096, device='cuda')\nside.wait_stream(main)\n"
    + ON_SIDE
    + "total = old.sum()  # earlier\n"
)
REUSE = "\nnew = [torch.empty(4096, device='cuda') for _ in range(600)]\ntorch._foreach_zero_(new)  # later\ntorch.cuda.synchronize()\nresult = total"
# Each sets `result` to 4096 if its accesses run in the order of the program.
RACES = {
    "read": (ON_SIDE + "x += 1  # earlier\nresult = x.sum()  # later", "x (float32[4, 1024]) in sum()"),
    "write": ("x += 1\nside.wait_stream(main)\n" + ON_SIDE + "result = x.sum()  # earlier\nx.zero_()  # later", "writes x"),
    "new result": (ON_SIDE + "y = x + 1  # earlier\nresult = y.sum()  # later", "stream `side`, which writes it in add()"),
    "row and column": (ON_SIDE + "x[1] += 4096  # earlier\nresult = x[:, 5].sum()  # later", "reads x"),
    "early event": ("event.record(side)\n" + ON_SIDE + "x += 1  # earlier\nevent.wait()\nresult = x.sum()  # later", "reads x"),
    "third stream": (ON_SIDE + "x += 1  # earlier\nmain.wait_stream(side)\nwith torch.cuda.stream(third):\n    result = x.sum()  # later", "The stream `third`"),
    "index": (ON_SIDE + "rows += 1  # earlier\nresult = torch.arange(3, device='cuda').index_select(0, rows) * 2048  # later", "reads rows"),
    "indexed": (ON_SIDE + "x += 4  # earlier\nresult = x.index_select(0, rows).sum()  # later", "reads x"),
    "gradient": (ON_SIDE + "layer(x + 1).sum().backward()  # earlier\nresult = layer.weight.grad.sum()  # later", "the backward pass's"),
    "hook": (ON_SIDE + "x += 1  # earlier\ndef hook(grad):\n    global result\n"
             "    result = x.sum()  # later\nlayer.bias.register_hook(hook)\nlayer.bias.sum().backward()", "reads x"),
    "thread": ("import threading\ndef work():\n    with torch.cuda.stream(side):\n        lag()\n        x.add_(1)  # earlier\n"
               "thread = threading.Thread(target=work)\nthread.start(), thread.join()\nresult = x.sum()  # later", "reads x"),
    "helper": ("def make():\n    with torch.cuda.stream(side):\n        lag()\n        y = x + 1  # earlier\n    return y\n"
               "result = make().sum()  # later", "in sum()"),
    "dispatch mode": ("from torch.utils.flop_counter import FlopCounterMode\n" + ON_SIDE + "x += 1  # earlier\n"
                      "with FlopCounterMode(display=False):\n    result = x.sum()  # later", "in sum()"),
    "del": (TEMPORARY + "del old" + REUSE, "It last held old"),
    "data": (TEMPORARY + "old.data = x" + REUSE, "It last held old"),
    "resize": (TEMPORARY + "old.untyped_storage().resize_(0)" + REUSE, "It last held old"),
    "wrong record": (TEMPORARY + "old.record_stream(main)\ndel old" + REUSE, "It last held old"),
}  # fmt: skip
ORDERED = {
    "wait_stream": ON_SIDE + "x += 1\nmain.wait_stream(side)\nx.sum()",
    "chain": ON_SIDE + "x += 1\nthird.wait_stream(side)\nevent.record(third)\nevent.wait()\nx.sum()",
    "item": ON_SIDE + "(x + 1).sum().item()\nx.zero_()",
    "query": ON_SIDE + "x += 1\nwhile not side.query(): pass\nx.sum()",
    "two readers": ON_SIDE + "x.sum()\nx.sum()",
    "columns": ON_SIDE + "x[:, ::2] += 1\nx[:, 1::4] += 1",
    "two indices": ON_SIDE + "x.index_fill_(0, rows, 1)\nx.index_fill_(0, rows + 1, 2)",
    "no data": ON_SIDE + "x += 1\nx.view(-1)[1:].t().detach(), torch.zeros_like(x), x.new_ones(2), x.record_stream(main)",
    "record_stream": TEMPORARY + "old.record_stream(side)\ndel old" + REUSE,
    "wait, then free": TEMPORARY + "main.wait_stream(side)\ndel old" + REUSE,
    "free, then wait": TEMPORARY + "del old\nmain.wait_stream(side)" + REUSE,
    "blocking upload": ON_SIDE + "y = torch.ones(4).cuda()\ny.sum()",
    "autograd": ON_SIDE + "y = layer(x)\nmain.wait_stream(side)\ny.record_stream(main)\ny.sum().backward()\nlayer.weight.grad.sum()",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _leave_no_work_behind():
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_waited_out_and_its_edit_ends_it(program, name):
    source, words = RACES[name]
    racy = program(f"{START}{source}\ntorch.cuda.synchronize()\n")
    assert float(racy.run()["result"]) == 4096
    finding = racy.finding
    assert (finding.rule, finding.severity, finding.action) == (
        "stream-race",
        "warning",
        "migrated",
    )
    assert (finding.site.line, finding.other_site.line) == tuple(
        map(racy.line, ["# later", "# earlier"])
    )
    assert words in finding.message
    assert len(racy.warnings) == 1
    with devguard.strict():
        assert float(racy.with_edits([finding]).run()["result"]) == 4096


@pytest.mark.parametrize("name", ORDERED)
def test_ordered_or_separate_accesses_are_no_race(program, name):
    correct = program(f"{START}{ORDERED[name]}\ntorch.cuda.synchronize()")
    with devguard.strict():
        correct.run()
    assert correct.findings == []


def test_strict_mode_raises_in_the_call_and_observe_mode_only_records(program):
    racy = program(START + RACES["read"][0] + "\nraise SystemExit")
    with pytest.raises(devguard.DeviceError, match="stream-race at"), devguard.strict():
        racy.run()
    devguard.configure(mode="observe")
    with pytest.raises(SystemExit):
        racy.run()
    assert [finding.action for finding in racy.findings] == ["raised", "observed"]


def test_a_race_in_the_last_call_of_a_block_fails_it(program):
    racy = program(START + "y = x[0, 0]\n" + ON_SIDE + "x += 1\nrepr(complex(y))")
    with pytest.raises(devguard.DeviceError, match=r"^devguard: stream-race"), devguard.strict():
        racy.run()
    with devguard.strict(), devguard.allow("stream-race"):
        racy.run()


FIRST_STREAM = {
    "product": ("y = x * 2", 1),
    "after a sync": ("y = x * 2\nx[0].item()", 0),
    "after an event": ("y = x * 2\ndone = torch.cuda.Event()\ndone.record()\nwhile not done.query(): pass", 0),
    "empty": ("y = torch.empty_like(x)", 0),
}  # fmt: skip


@pytest.mark.parametrize("name", FIRST_STREAM)
def test_the_first_stream_races_with_results_from_before_it(program, name):
    source, races = FIRST_STREAM[name]
    run = program(
        f"x = torch.ones(8).cuda()\n{source}\nwith torch.cuda.stream(torch.cuda.Stream()): y.zero_()"
    ).launch()
    assert (run.returncode, run.stderr.count("devguard: stream-race at")) == (0, races), run.stderr


@pytest.mark.parametrize(
    ("mode", "lines"), [("migrate", ["# new"]), ("strict", ["# old", "# new"])]
)
def test_only_the_default_mode_rests_and_a_new_line_wakes_it(program, mode, lines):
    script = program(f"""{START}
for step in range(3):
    with torch.cuda.stream(side):
        for _ in range(110_000 if step == 1 else 1):
            rows.add_(1)
    if step < 2:
        main.wait_stream(side)
    try:
        rows.add_(1)  # old
    except RuntimeError:
        pass
    side.wait_stream(main)
with torch.cuda.stream(side):
    x += 1
x.sum()  # new
""")
    script.launch(DEVGUARD_MODE=mode, DEVGUARD_REPORT="report.json")
    findings = read_report(script.path.with_name("report.json"))["findings"]
    assert [f["site"]["line"] for f in findings] == list(map(script.line, lines))


@pytest.mark.simulated
def test_an_edit_names_the_gpu_if_there_are_several(program):
    racy = program("""
        side, x = torch.cuda.Stream(1), torch.ones(4).to("cuda:1")
        with torch.cuda.stream(side):
            x += 1
        host = x.to("cpu", non_blocking=True)
        host.sum()
        """)
    run = racy.launch(DEVGUARD_SIMULATE=2)
    assert "torch.cuda.current_stream(1).wait_stream(side)" in run.stderr
    assert "torch.cuda.synchronize(1)" in run.stderr


def test_each_freed_tensor_gets_its_own_edit(program):
    racy = program(START + """
for _ in range(4):
    with torch.cuda.stream(side):
        images = torch.ones(4096, device="cuda")
        labels = torch.ones(2**19, device="cuda")
    main.wait_stream(side)
    lag(), images.sum(), labels.sum()
torch.cuda.synchronize()
""")  # fmt: skip
    racy.run()
    with devguard.strict():
        racy.with_edits(racy.findings).run()


def test_a_wait_for_another_thread_vouches_only_for_that_access(program):
    racy = program(START + """
import threading
def work():
    with torch.cuda.stream(side):
        for row in x:
            lag()
            row.add_(1)
thread = threading.Thread(target=work)
thread.start(), thread.join()
result = sum(row.sum().item() for row in x)
""")  # fmt: skip
    assert (racy.run()["result"], racy.finding.count) == (4096, 4)


def test_a_librarys_race_names_its_line_and_gets_no_guessed_edit(program, tmp_path):
    library = program(
        """
        def prefetch(batches):
            copier = torch.cuda.Stream()
            for host in batches:
                with torch.cuda.stream(copier):
                    batch = host.to("cuda", non_blocking=True)  # upload
                torch.cuda.current_stream().wait_stream(copier)
                yield batch
        """,
        "site-packages/feeder.py",
    )
    script = program("""
        from feeder import prefetch
        for batch in prefetch([torch.ones(4096).pin_memory()] * 4):
            torch.cuda._sleep(20_000_000), batch.mean()
        """)
    said = script.launch(PYTHONPATH=tmp_path / "site-packages").stderr
    assert f"feeder.py:{library.line('# upload')}." in said
    assert "Fix, before train.py:3" not in said


def test_a_profiler_that_starts_during_the_watch_sees_every_operator(program):
    source = """
layer(x).t(), layer(x).t()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
    layer(x).t()
print([event.name for event in profiler.events() if event.name.startswith("aten::")])
"""
    script = program(START + source)
    stock, watched = (script.launch(DEVGUARD_MODE=mode).stdout for mode in ("off", "strict"))
    assert stock == watched and "'aten::linear', 'aten::t'" in stock


def test_fix_verifies_the_edit(program):
    script = program(START + RACES["read"][0] + "\nprint(result.item())")
    run = fix(script.path.parent, script.path.name)
    assert "+torch.cuda.current_stream().wait_stream(side)" in run.stdout, run.stderr
    assert "devguard: verified" in run.stderr


def test_the_trace_has_an_arrow_between_the_accesses(program):
    script = program(START + RACES["read"][0])
    script.launch(DEVGUARD_TIMELINE="trace.json")
    events = [
        e
        for e in json.loads(script.path.with_name("trace.json").read_text())
        if e.get("cat") == "race"
    ]
    first, start, second, finish = sorted(events, key=lambda event: event["ts"])
    assert [first["args"]["line"], second["args"]["line"]] == list(
        map(script.line, ["# earlier", "# later"])
    )
    assert (start["ph"], finish["ph"], start["id"]) == ("s", "f", finish["id"])
