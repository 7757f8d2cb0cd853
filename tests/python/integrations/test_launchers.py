"""Launchers other than torchrun. Each finding is printed once, with its rank or worker."""

import importlib.util
import os
import re
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import COMMAND, launch

pytestmark = pytest.mark.cold

FAULT = "torch.ones(2).cuda() + torch.ones(2)\n"
SLURM = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_PROCID": "{}", "SLURM_LOCALID": "{}"}
ENVIRONMENTS = {
    "slurm": SLURM,
    "one of two nodes": SLURM | {"SLURM_NTASKS": 4, "SLURM_NNODES": 2, "SLURM_GTIDS": "0,1"},
    "open mpi": {"OMPI_COMM_WORLD_RANK": "{}", "OMPI_COMM_WORLD_LOCAL_SIZE": 2},
    "mpich": {"PMI_RANK": "{}", "MPI_LOCALNRANKS": 2},
}


def needs(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def assert_once_for_two_ranks(printed):
    assert printed.count("devguard: mixed-devices at") == 1, printed
    assert len(re.findall(r"First seen on rank [01]\.", printed)) == 1
    assert printed.count("devguard: 1 finding") == 1
    assert "On all 2: rank 0 (1 time), rank 1 (1 time)." in printed


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_ranks_meet_by_their_environment(program, tmp_path, name):
    script = program(FAULT)

    def run(rank):
        variables = {key: str(value).format(rank) for key, value in ENVIRONMENTS[name].items()}
        return script.launch(TMPDIR=tmp_path, **variables).stderr

    with ThreadPoolExecutor() as pool:
        assert_once_for_two_ranks("".join(pool.map(run, [0, 1])))
    assert not list(tmp_path.glob("devguard*"))


def test_a_batch_script_waits_for_no_other_task(program):
    variables = SLURM | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_GTIDS": 0}
    assert "devguard: 1 finding" in program(FAULT).launch(**variables).stderr


@pytest.mark.simulated
def test_accelerate_launch(program, tmp_path):
    needs("accelerate")
    source = "from accelerate import PartialState\nstate = PartialState(cpu=True)\n"
    program(f"{source}assert state.num_processes == 2\n{FAULT}state.wait_for_everyone()")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Without --multi_gpu, it starts one process, or leaves the work to mpirun.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launcher += ["--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    variables = {"TMPDIR": tmp_path, "HF_HOME": tmp_path, "GLOO_SOCKET_IFNAME": "lo"}
    run = launch([*COMMAND, "run", "--", *launcher, "train.py"], tmp_path, **variables)
    assert run.returncode == 0, run.stderr
    assert_once_for_two_ranks(run.stderr)


@pytest.mark.simulated
def test_ray_workers(program):
    needs("ray")
    script = program(f"""
        import os, time, devguard, ray, ray._private.node
        # Even with the dashboard and statistics off, this process would ask which cloud it is in.
        assert ray._private.node.Node.start_api_server
        ray._private.node.Node.start_api_server = lambda *args, **kwargs: None
        ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False,
                 object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
        x = torch.ones(2)
        @ray.remote
        class Trainer:
            def step(self):
                {FAULT.strip()}
                return os.getpid()
        trainers = [Trainer.remote(), Trainer.remote()]
        print(*sorted(set(ray.get([t.step.remote() for t in trainers * 3]))))
        ray.get(ray.remote(max_calls=1)(lambda: x.cuda().numpy()).remote())
        assert sorted(f.count for f in devguard.report().findings) == [1, 6]
        time.sleep(2)  # Ray forwards what workers print with a delay.
    """)
    # The path of a socket has to be short.
    with tempfile.TemporaryDirectory() as folder:
        run = script.launch(
            RAY_TMPDIR=folder,
            HOME=folder,  # Ray writes a file there.
            XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
            RAY_USAGE_STATS_ENABLED=0,
            RAY_DEDUP_LOGS=0,
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0,  # It then keeps to the loopback address.
        )
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("devguard: mixed-devices at") == 1, run.stderr
    assert run.stderr.count("devguard: host-read at") == 1
    assert run.stderr.count("First seen on Ray worker") == 2
    assert re.findall(r"devguard: .*\d findings?", run.stderr) == ["devguard: 2 findings"]
    for pid in run.stdout.splitlines()[-1].split():
        assert f"Ray worker {pid} (3 times)" in run.stderr
