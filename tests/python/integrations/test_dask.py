"""A real cluster on loopback: a scheduler, and workers that each have a process."""

import json
import os
import subprocess
import sys

import pytest

from _devguard.config import install_source
from support import REAL_GPU, ROOT, Program, launch

pytest.importorskip("distributed")

CLIENT = """
import json, os, subprocess, sys, time, warnings, devguard
from distributed import Client, KilledWorker, wait
def worker(name, *flags, **variables):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", "--scheduler-file=scheduler.json"]
    command += ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1", "--death-timeout=9"]
    processes.append(subprocess.Popen([*command, "--name", name, *flags], env=os.environ | variables, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL))
def read(times, die=False):
    import torch
    x = torch.ones(2).cuda()
    for _ in range(times):
        (x + x).numpy()  # read
    return os.kill(os.getpid(), 9) if die else None
def mix():
    import torch
    torch.ones(2).cuda() + torch.ones(2)  # mix
    os.kill(os.getpid(), 9)
def cupy_task():
    import cupy, numpy
    return float(numpy.asarray(cupy.ones(2)).sum())
processes, heard = [], []
warnings.showwarning = lambda message, *rest, **more: heard.append(str(message))
def until(text):
    deadline = time.monotonic() + 120
    while not any(text in line for line in heard):
        assert time.monotonic() < deadline, heard
        time.sleep(0.05)
try:
    worker("early")
    client = Client(scheduler_file="scheduler.json")
    client.wait_for_workers(1)
    devguard.dask.attach(client)
    worker("late", "--preload", "devguard.dask")
    worker("bare", "--preload", "import sys; sys.modules['_devguard'] = None")
    client.wait_for_workers(3)
    client.gather([client.submit(read, 20_000, workers=[name], key=f"read-{name}") for name in ("early", "late")])
    until("host-read")
    until("worker bare is not guarded")
    if os.environ["DEVGUARD_SIMULATE"] == "0":
        assert client.submit(cupy_task, workers=["early"]).result() == 2
    before = devguard.report().to_json()
    doomed = client.submit(mix, workers=["late"], key="doomed")
    until("mixed-devices")
    client.wait_for_workers(2), processes[1].wait()
    processes[2].kill()
    client.submit(read, 1, workers=["early"]).result()
    messages = len(client.get_events("devguard"))
    json.dump([heard, json.loads(before), json.loads(devguard.report().to_json()), messages], open("out.json", "w"))
finally:
    for process in processes:
        process.kill()
"""


def test_a_running_cluster_is_guarded_and_a_killed_workers_findings_survive(program, tmp_path):
    command = [
        sys.executable,
        "-m",
        "distributed.cli.dask_scheduler",
        "--host=127.0.0.1",
        "--port=0",
    ]
    command += [
        "--no-dashboard",
        "--dashboard-address=127.0.0.1:0",
        "--scheduler-file=scheduler.json",
    ]
    written = program("")
    written.path.write_text(CLIENT)
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ, stderr=subprocess.DEVNULL
    ) as scheduler:
        try:
            run = written.launch(preload=False, DEVGUARD_SIMULATE=0 if REAL_GPU else 2)
        finally:
            scheduler.kill()
    assert run.returncode == 0, run.stderr[-3000:]
    heard, before, after, messages = json.loads((tmp_path / "out.json").read_text())
    first = next(text for text in heard if "host-read" in text)
    assert "Fix, train.py" in first
    assert "This edit is unsafe" in first
    assert ", GPU-" in first
    assert "in task read-" in first
    read = next(f for f in before["findings"] if "# read" in f["source"])
    assert {w["process"]: w["count"] for w in read["witnesses"]} == {
        "worker early": 20_000,
        "worker late": 20_000,
    }
    assert f"Run there: {install_source.command()}" in before["unavailable"][0]["reason"]
    mixed = next(f for f in after["findings"] if f["rule"] == "mixed-devices")
    assert [(w["process"], w["task"]) for w in mixed["witnesses"]] == [("worker late", "doomed")]
    # The unguarded worker may be using the other GPU.
    assert not any("shared-gpu" in text for text in heard)
    assert messages < 60


LOCAL_CLUSTER = """
import json, os, time, warnings, devguard
from distributed import Client, LocalCluster
heard = []
warnings.showwarning = lambda message, *rest, **more: heard.append(str(message))
def start(workers):
    shape = dict(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    client = Client(LocalCluster(**shape))
    devguard.dask.attach(client)
    return client
def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
"""
SHARING = """
def work(index, results):
    import torch
    for _ in range(results):
        torch.ones(2, device=f"cuda:{index}")
def shared():
    return any(finding.rule == "shared-gpu" for finding in devguard.report().findings)
if __name__ == "__main__":
    client = start(3)
    *early, late = client.nthreads()
    for worker in early:
        client.submit(work, 0, 300, workers=[worker], pure=False).result()
    time.sleep(2.5)  # The workers report, and the client forgets its list of them.
    print(shared())
    client.submit(work, 0, 3, workers=[late]).result()  # Only a probe of the default GPU.
    print(shared())
    client.submit(work, LAST, 300, workers=[late]).result()
    until(lambda: LAST or any("shared-gpu" in text for text in heard))
    print(shared())
    client.shutdown()
"""


@pytest.mark.simulated
@pytest.mark.parametrize("last", [0, 1])
def test_shared_gpu_waits_for_every_worker(tmp_path, last):
    written = Program(tmp_path / "train.py", f"LAST = {last}{LOCAL_CLUSTER}{SHARING}", "")
    run = written.launch(preload=False, DEVGUARD_SIMULATE=2)
    assert run.stdout.split() == ["False", "False", str(last == 0)], run.stderr[-3000:]


MANY_LINES = """
def faults(lines):
    import torch
    names = dict(x=torch.ones(2).cuda())
    for number in range(lines):
        exec(compile("x.numpy()", f"/model/{number}.py", "exec"), names)
    os.kill(os.getpid(), 9)
if __name__ == "__main__":
    client = start(1)
    doomed = client.submit(faults, 1200)
    until(lambda: sum("host-read" in text for text in heard) == 1200)
    report = devguard.report()
    sent = [len(message["report"]) for _, message in client.get_events("devguard")]
    print(len(report.findings), sum(sent) / len(report.to_json()))
    client.shutdown()
"""


def test_messages_grow_with_the_findings_and_outlive_their_worker(tmp_path):
    # More findings than the scheduler's log holds.
    written = Program(tmp_path / "train.py", LOCAL_CLUSTER + MANY_LINES, "")
    run = written.launch(preload=False, DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES=0)
    assert run.returncode == 0, run.stderr[-3000:]
    findings, reports_sent = map(float, run.stdout.split())
    assert (findings, reports_sent < 20) == (1200, True), reports_sent


@pytest.mark.gpu
def test_a_local_cuda_cluster_is_guarded_without_starting_cuda(program):
    pytest.importorskip("dask_cuda")
    run = program("""
        import devguard
        from dask_cuda import LocalCUDACluster
        from distributed import Client
        if __name__ == "__main__":
            with LocalCUDACluster(dashboard_address=None) as cluster, Client(cluster) as client:
                devguard.dask.attach(client)
                assert not any(client.run(lambda: torch.cuda.is_initialized()).values())
                client.submit(lambda: torch.ones(2).cuda().numpy()).result()
                print(devguard.report().findings[0].witnesses[0].gpu)
        """).launch(preload=False)
    assert run.stdout.startswith("GPU-"), run.stderr


def test_the_partition_example_scores_as_documented_and_the_hint_cures_it(program, tmp_path):
    pytest.importorskip("dask.dataframe")
    example = ROOT / "examples/shuffled_partitions.py"
    run = launch([sys.executable, example], tmp_path, preload=True, DEVGUARD_REPORT="report.json")
    assert float(run.stdout.split()[-1]) < 0.5, run.stderr
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["rule"], finding["action"]) == ("partition-order", "observed")
    fixed = program("")
    fixed.path.write_text(example.read_text().replace(finding["source"], finding["hint"]))
    run = fixed.launch(DEVGUARD_MODE="strict")
    assert (float(run.stdout.split()[-1]) > 0.9, run.stderr) == (True, "")


def test_an_explicit_sort_or_an_ordered_index_is_no_finding(program):
    pytest.importorskip("dask.dataframe")
    correct = program("""
        import dask.dataframe as dd, pandas
        frame = pandas.DataFrame({"a": [1, 2]}, index=[1, 0])
        dd.from_pandas(frame, 1, sort=True), dd.from_pandas(frame, 1, False)
        __import__("pickle").dumps(dd.from_pandas)
        dd.from_pandas(frame.sort_index(), npartitions=1).merge(frame, on="a").compute()
        """)
    correct.run()
    assert correct.findings == []
