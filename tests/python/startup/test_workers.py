"""Loader and pool workers leave the summary to the process that started them."""

import sys

import pytest

from support import launch, short_temp_folder

# A real GPU cannot be shared with a forked child.
pytestmark = pytest.mark.simulated

WORK = """
import multiprocessing, os, signal, sys, time, devguard
def mix(_=None):
    return (torch.ones(2).cuda() + torch.ones(2)).cpu()
class Data:
    def __len__(self): return 4
    def __getitem__(self, index): return mix()
def load(method, **more):
    loader = torch.utils.data.DataLoader(
        Data(), num_workers=2, multiprocessing_context=method, **more)
    for epoch in range(2): list(loader)
    return loader
if __name__ == "__main__":
"""


@pytest.fixture
def run(program, tmp_path):
    def launch_main(*lines, **variables):
        written = program(WORK + "".join(f"    {line}\n" for line in lines))
        return written.launch(preload=False, TMPDIR=short_temp_folder(tmp_path), **variables)

    return launch_main


def summaries(result):
    lines = result.stderr.splitlines()
    return [line for line in lines if line.startswith("devguard: ") and line[10].isdigit()]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_one_summary_covers_the_workers_of_every_epoch(run, method):
    result = run(
        f"load({method!r})",
        "torch.ones(1).cuda().numpy()",
        "print(sorted(finding.count for finding in devguard.report().findings))",
    )
    assert (result.returncode, result.stdout) == (0, "[1, 8]\n"), result.stderr
    assert summaries(result) == [
        "devguard: 2 findings",
        "devguard: 5 processes, the costliest first",
    ]
    assert result.stderr.count("devguard: mixed-devices at") == 1
    assert "mixed-devices  migrated 8 times" in result.stderr
    assert "16 h2d, 8 d2h" in result.stderr


def test_idle_workers_print_nothing_even_if_the_summary_is_always_due(run):
    result = run(
        "list(torch.utils.data.DataLoader([1, 2], num_workers=2))", DEVGUARD_SUMMARY="always"
    )
    assert summaries(result) == ["devguard: 0 findings"]


@pytest.mark.parametrize(
    "work",
    [
        "loader = load('fork', persistent_workers=True)",
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.map(mix, range(8))",
    ],
    ids=["persistent", "pool"],
)
def test_workers_that_are_killed_keep_their_findings(run, work):
    result = run(work)
    assert summaries(result)[0] == "devguard: 1 finding"
    assert "mixed-devices  migrated 8 times" in result.stderr


def test_a_recording_has_only_the_workers_of_its_block(run):
    result = run(
        "load('fork')",
        "with devguard.record() as report: load('fork')",
        "print(report.findings[0].count, devguard.report().findings[0].count)",
    )
    assert result.stdout == "8 16\n", result.stderr


@pytest.mark.parametrize("leave", ["sys.exit()", "os.kill(parent, signal.SIGKILL)"])
def test_a_worker_that_outlives_its_parent_prints_its_own_summary(run, tmp_path, leave):
    result = run(
        "parent = os.getpid()",
        f"if os.fork(): {leave}",
        "while os.getppid() == parent: time.sleep(0.05)",
        "mix()",
    )
    assert summaries(result) == ["devguard: 1 finding"]
    assert not list(tmp_path.glob("tmp/devguard*"))


def test_a_parent_that_is_off_still_speaks_for_a_worker_that_is_on(run):
    result = run(
        "if os.fork() == 0: devguard.configure(mode='migrate'); mix(); os._exit(0)",
        "os.wait()",
        DEVGUARD_MODE="off",
    )
    assert summaries(result)[0] == "devguard: 1 finding"


def test_a_program_that_is_merely_run_keeps_its_summary(program, tmp_path):
    program("import devguard\ntorch.ones(1).cuda().numpy()")
    code = (
        "import devguard, subprocess, sys\n"
        "subprocess.run([sys.executable, 'train.py'], stderr=sys.stdout)"
    )
    result = launch([sys.executable, "-c", code], tmp_path)
    assert ("devguard: 1 finding" in result.stdout, result.stderr) == (True, "")


def test_a_worker_that_reuses_every_descriptor_has_no_file_written_to(run, tmp_path):
    result = run(
        "if os.fork(): os.wait(); sys.exit()",
        "mine = os.open('mine', os.O_CREAT | os.O_RDWR)",
        "for number in range(64, 128): os.dup2(mine, number)",
        "mix()",
    )
    assert (summaries(result), (tmp_path / "mine").read_text()) == (["devguard: 1 finding"], "")


@pytest.mark.simulated
def test_workers_that_are_killed_have_reported_their_transfers(program):
    written = program("""
        import devguard, multiprocessing
        def upload(items):
            return torch.tensor(items).cuda().cpu()  # copies
        def downloads():
            return sum(t.count for t in devguard.report().transfers if t.kind == "d2h")
        loader = torch.utils.data.DataLoader(
            range(8), 2, num_workers=2, collate_fn=upload, persistent_workers=True)
        for _ in range(2):
            list(loader)
            print(downloads())
        with multiprocessing.get_context("fork").Pool(1) as pool: pool.map(upload, [[1], [2]])
        print(downloads())
        """)
    run = written.launch(DEVGUARD_SUMMARY="always")
    assert (run.returncode, run.stdout) == (0, "4\n8\n10\n"), run.stderr
    assert "10 d2h" in run.stderr


def test_a_spawned_persistent_worker_reports_its_advice(program):
    written = program("""
        def score(items):
            values, total = torch.ones(300, 8).cuda(), 0
            for row in values:
                total += (row * 2).sum().item()
            return total
        if __name__ == "__main__":
            loader = torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=score,
                persistent_workers=True, multiprocessing_context="spawn")
            list(loader)
        """)
    run = written.launch(DEVGUARD_SUMMARY="always")
    assert (run.stderr.count("sync-in-loop"), "600 d2h" in run.stderr) == (1, True), run.stderr


SWALLOW = """
import multiprocessing, os
def fault(): torch.ones(2).cuda().numpy()
def swallow():
    try: fault()
    except Exception: pass
"""
ENDINGS = {
    "os._exit": "swallow()\nos._exit(0)",
    "worker": "worker = multiprocessing.get_context('fork').Process(target=swallow)\nworker.start(); worker.join()",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_swallowed_fault_fails_a_strict_run_however_it_ends(program, ending):
    run = program(SWALLOW + ENDINGS[ending]).launch(DEVGUARD_MODE="strict")
    assert (run.returncode, "swallowed 1 strict error" in run.stderr) == (1, True), run.stderr
