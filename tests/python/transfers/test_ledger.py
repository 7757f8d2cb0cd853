import sys

import pytest

import devguard
from support import PROFILE, REAL_GPU, ROOT, launch, read_report

DEMO = ROOT / "examples/broken_training.py"


def test_copies_and_syncs_are_counted_against_their_line(program):
    written = program("""
        host, pinned = torch.ones(256), torch.ones(256).pin_memory()
        for _ in range(3):
            x = host.cuda()  # upload
            y = pinned.to("cuda", non_blocking=True)  # async
            z = x.clone()  # clone
            x.cpu()  # download
            x[0].item()  # item
            torch.cuda.synchronize()  # device
            torch.cuda.current_stream().synchronize()  # stream
            torch.cuda.current_stream().record_event().synchronize()  # event
            x + y  # kernel
            x + host  # repair
        """)
    written.run()
    synced = {"sync": (3, 0)}
    assert written.transfers("# upload") == {"h2d": (3, 3072), **synced}
    assert written.transfers("# async") == {"h2d": (3, 3072)}
    assert written.transfers("# clone") == {"d2d": (3, 3072)}
    assert written.transfers("# download") == {"d2h": (3, 3072), **synced}
    assert written.transfers("# item") == {"d2h": (3, 12), **synced}
    for mark in ("# device", "# stream", "# event"):
        assert written.transfers(mark) == synced
    assert written.transfers("# kernel") == {}
    assert written.transfers("# repair") == {"h2d": (3, 3072), **synced}


def test_copies_on_autograds_thread_belong_to_the_backward_line(program):
    written = program("""
        loss = torch.ones(4, requires_grad=True).cuda().square().sum()
        loss.backward()
        """)
    written.run()
    assert written.transfers("backward")["d2h"] == (1, 16)


def test_a_backward_pass_keeps_its_line_when_an_earlier_one_ends(program):
    written = program("""
        import threading
        began, may_end = threading.Event(), threading.Event()
        first = torch.ones(1, requires_grad=True)
        first.register_hook(lambda _: (began.set(), may_end.wait(20)) and None)
        earlier = threading.Thread(target=lambda: first.sum().backward())
        earlier.start()
        began.wait(20)
        second = torch.ones(4, requires_grad=True).cuda()
        second.register_hook(lambda _: (may_end.set(), earlier.join()) and None)
        second.square().sum().backward()  # later
        """)
    written.run()
    assert written.transfers("# later")["d2h"] == (1, 16)


def test_only_a_real_gpu_is_timed(program):
    written = program("torch.ones(2).cuda()")
    written.run()
    rows = [t for t in devguard.report().transfers if t.site.file == str(written.path)]
    assert [row.gpu_seconds for row in rows] == [None, None]
    assert all(row.blocked_seconds > 0 if REAL_GPU else row.blocked_seconds is None for row in rows)


@pytest.mark.gpu
def test_a_captured_copy_is_not_counted(program):
    written = program("""
        x = torch.ones(4).cuda()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.clone()
        """)
    written.run()
    assert written.transfers("clone") == {}
    assert "CUDA graphs" in str(devguard.report())


@pytest.mark.gpu
def test_a_copy_without_a_direction_is_classified(program):
    pytest.importorskip("cupy")
    written = program("""
        import cupy
        x, host = torch.ones(4).cuda(), np.ones(4, "float32")
        cupy.cuda.runtime.memcpy(x.data_ptr(), host.ctypes.data, 16, 4)  # up
        cupy.cuda.runtime.memcpy(host.ctypes.data, x.data_ptr(), 8, 4)  # down
        """)
    written.run()
    assert written.transfers("# up") == {"h2d": (1, 16), "sync": (1, 0)}
    assert written.transfers("# down") == {"d2h": (1, 8), "sync": (1, 0)}


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cupti", "imports"])
def test_the_demos_ledger_equals_torch_profilers(program, tmp_path, source):
    variables = {"DEVGUARD_REPORT": "ledger.json", "DEVGUARD_LEDGER_SOURCE": source}
    run = launch([sys.executable, DEMO], tmp_path, preload=True, **variables)
    assert run.returncode == 0, run.stderr
    ledger = {}
    for row in read_report(tmp_path / "ledger.json")["transfers"]:
        count, size = ledger.get(row["kind"], (0, 0))
        ledger[row["kind"]] = [count + row["count"], size + row["bytes"]]

    run = program(PROFILE.format(work=f"runpy.run_path({str(DEMO)!r})")).launch()
    assert run.returncode == 0, run.stderr
    print(ledger)
    assert ledger == read_report(tmp_path / "totals.json")


@pytest.mark.gpu
def test_torch_profiler_and_the_ledger_both_count(program, tmp_path):
    source = "torch.ones(2).cuda()" + PROFILE.format(work="torch.ones(4).cuda()")
    run = program(source).launch(DEVGUARD_REPORT="report.json")
    assert run.returncode == 0, run.stderr
    assert read_report(tmp_path / "totals.json")["h2d"] == [1, 16]
    report = read_report(tmp_path / "report.json")
    assert [row["bytes"] for row in report["transfers"] if row["kind"] == "h2d"] == [8, 16]
    assert report["unavailable"] == []
