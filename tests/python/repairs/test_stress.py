"""Threads, forks, signals and failures around a repair."""

import signal
import threading

import pytest
import torch

from support import read_report

MIX = "torch.ones(2).cuda() + torch.ones(2)\n"


def test_sixteen_threads_share_a_model_that_was_left_on_the_cpu(program):
    broken = program("""
        from concurrent.futures import ThreadPoolExecutor
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).requires_grad_(False)
        rows = torch.randn(16, 8)
        expected = model(rows) * 50
        def work(row):
            total, x = torch.zeros(8), row.cuda()
            barrier.wait()
            for _ in range(50):
                y = model(x)
                total += y  # write
            return total
        with ThreadPoolExecutor(16) as pool:
            result = torch.stack(list(pool.map(work, rows)))
        """)
    names = broken.run(barrier=threading.Barrier(16))
    torch.testing.assert_close(names["result"], names["expected"], rtol=1e-4, atol=1e-4)
    assert [f.count for f in broken.findings if f.site.line == broken.line("# write")] == [800]
    assert len(broken.warnings) == 2


def test_fork_while_other_threads_run(program):
    run = program("""
        import devguard, os, threading
        def work():
            while True:
                exec("(torch.ones(2).cuda() + torch.ones(2)).cpu()")
        for _ in range(4):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(15):
            if os.fork() == 0:
                seen = devguard.where(eval("torch.ones(2)")).origin
                os._exit(0 if seen and not devguard.report().transfers else 1)
            assert os.wait()[1] == 0
        print("done", flush=True)
        os._exit(0)
        """).launch()
    assert (run.returncode, run.stdout) == (0, "done\n"), run.stderr


def test_ctrl_c_during_a_repair_interrupts_and_leaves_the_guard_on(program):
    broken = program("""
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        def press_ctrl_c(frame, event, argument):
            if frame.f_code.co_filename.endswith("ownership.py"):
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        model, x = nn.Linear(2, 2), torch.ones(2).cuda()
        sys.setprofile(press_ctrl_c)
        try:
            model(x)
        except KeyboardInterrupt:
            untouched = model.weight.is_cpu and model.bias.is_cpu
        y = model(x)
        """)
    names = broken.run()
    assert (names["untouched"], names["y"].is_cuda) == (True, True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise KeyError", 1), ("os._exit(5)", 5), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)],
)
def test_every_way_out_keeps_its_status_and_the_findings(program, tmp_path, ending, status):
    run = program(f"import os\n{MIX}{ending}").launch(DEVGUARD_REPORT="report.json")
    assert run.returncode == status
    assert len(read_report(tmp_path / "report.json")["findings"]) == 1


@pytest.mark.gpu
def test_running_out_of_memory_leaves_the_state_whole(program):
    run = program("""
        model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 16384))
        before, x = [p.detach().clone() for p in model.parameters()], torch.ones(8).cuda()
        torch.cuda.set_per_process_memory_fraction(128e6 / torch.cuda.mem_get_info()[1])
        def step(): model(x)
        try:
            step()
        except torch.OutOfMemoryError:
            print(all(p.is_cpu and p.equal(b) for p, b in zip(model.parameters(), before)))
        """).launch()
    assert run.stdout == "True\n", run.stderr
