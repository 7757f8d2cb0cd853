import signal

import pytest

import devguard
from support import read_report

MIX = "torch.ones(2).cuda() + torch.ones(2)\n"


def test_the_file_follows_the_schema_and_replaces_an_older_one(program, tmp_path):
    (tmp_path / "main.json").write_text("older")
    written = program(f"import os\nos.chdir('/')\n{MIX}", 'a "quoted" näme.py')
    assert written.launch(DEVGUARD_REPORT="%r.json").returncode == 0
    report = read_report(tmp_path / "main.json")
    site = {"file": str(written.path), "line": 4, "function": "<module>"}
    (finding,) = report["findings"]
    assert (report["schema"], report["unavailable"]) == (1, [])
    assert (
        finding.items()
        >= {
            "rule": "mixed-devices",
            "severity": "error",
            "action": "migrated",
            "site": site,
            "origin": site,
            "count": 1,
            "bytes": 8,
        }.items()
    )
    assert (
        report["transfers"][0].items()
        >= {"site": site, "kind": "h2d", "count": 2, "bytes": 16, "gpu_seconds": None}.items()
    )


@pytest.mark.parametrize("count", [1, 7])
def test_a_killed_run_keeps_its_findings(program, tmp_path, count):
    killed = program(f"{MIX * count}import os\nos.kill(os.getpid(), 9)")
    assert killed.launch(DEVGUARD_REPORT="r.json").returncode == -signal.SIGKILL
    assert len(read_report(tmp_path / "r.json")["findings"]) == count


def test_children_write_files_of_their_own(program, tmp_path):
    run = program("""
        import multiprocessing
        def work(count):
            for _ in range(count): torch.ones(2).cuda().numpy()
        if __name__ == "__main__":
            for method, count in (("fork", 0), ("fork", 2), ("spawn", 3)):
                child = multiprocessing.get_context(method).Process(target=work, args=(count,))
                child.start()
                child.join()
                print(child.pid)
            work(1)
        """).launch(DEVGUARD_REPORT="r.json")
    _, forked, spawned = run.stdout.split()
    counts = {p.name: read_report(p)["findings"][0]["count"] for p in tmp_path.glob("r*")}
    assert counts == {"r.json": 1, f"r.{forked}.json": 2, f"r.{spawned}.json": 3}


def test_a_full_disk_does_not_stop_the_program(program):
    run = program(f"{MIX}print('done')").launch(DEVGUARD_REPORT="/dev/full")
    assert (run.returncode, run.stdout) == (0, "done\n")
    assert run.stderr.count("report file switched off") == 1
    assert "No space left on device" in run.stderr


def test_it_prints_as_a_table(program):
    written = program(MIX)
    written.run()
    rows = [
        row.split()[1:] for row in str(devguard.report()).splitlines() if str(written.path) in row
    ]
    assert rows[0] == ["mixed-devices", "migrated", "1", "time"]
    assert rows[1][:5] == ["2", "h2d", "16", "B", "2"]
