"""Real torchrun jobs. With one real GPU, the ranks share it."""

import re
import sys

import pytest
import torch

import trace_processor
from support import COMMAND, REAL_GPU, launch, read_report, short_temp_folder

START = """
import os, torch.distributed as dist
dist.init_process_group(os.environ.get("BACKEND", "gloo"))
rank = dist.get_rank()
DDP = nn.parallel.DistributedDataParallel
"""
PLACED = "torch.cuda.set_device(rank % torch.cuda.device_count())\n"
TRAINING = """
class Data:
    def __len__(self): return 3
    def __getitem__(self, index): return torch.full((2,), float(index + rank))
model = DDP(nn.Linear(2, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
    loss = (model(x.cuda()) * torch.ones(1, 1)).sum()  # shared
    optimizer.zero_grad(); loss.backward(); optimizer.step()
if rank == 1:
    loss.detach().numpy()  # lonely
os.write(1, f"{model.module.weight.tolist()}\\n".encode())
dist.destroy_process_group()
"""


def torchrun(written, *options, ranks=2, flags=(), **variables):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--standalone", "--local-addr=127.0.0.1", *flags, written.path.name]
    folder = written.path.parent
    variables |= {"DEVGUARD_SIMULATE": 0 if REAL_GPU else 2, "GLOO_SOCKET_IFNAME": "lo"}
    return launch(
        [*COMMAND, "run", *options, "--", *launcher],
        folder,
        TMPDIR=short_temp_folder(folder),
        **variables,
    )


def test_findings_print_once_per_node_and_merge_with_their_ranks(program, tmp_path):
    written = program(START + PLACED + TRAINING)
    run = torchrun(written, "--report", "r%r.json", "--timeline", "t%r.json")
    assert run.returncode == 0, run.stderr
    first, second = re.findall(r"\[\[.*?\]\]", run.stdout)  # gloo may print too.
    assert first == second
    assert run.stderr.count("devguard: mixed-devices at") == run.stderr.count("2 findings") == 1
    assert "On all 2: rank 0 (3 times), rank 1 (3 times)." in run.stderr
    assert "ONLY on rank 1" in run.stderr
    assert not list(tmp_path.glob("tmp/devguard*"))

    outputs = ["--json", "all.json", "--timeline", "trace.json"]
    assert launch([*COMMAND, "report", "r0.json", "r1.json", *outputs], tmp_path).returncode == 0
    merged = read_report(tmp_path / "all.json")
    assert [(f["ranks"], f["count"]) for f in merged["findings"]] == [([0, 1], 6), ([1], 1)]
    assert REAL_GPU or merged["processes"][0]["rank"] == 1
    query = "select count(*) from process where name like 'rank %'"
    assert trace_processor.counts(tmp_path / "trace.json", query) == [2]


def test_a_strict_failure_on_one_rank_ends_the_job(program):
    source = "if rank == 1: torch.ones(1).cuda().numpy()\ndist.barrier()"
    run = torchrun(program(START + PLACED + source), "--mode", "strict")
    assert run.returncode != 0
    assert "devguard: host-read at" in run.stderr


def test_state_under_ddp_is_not_moved(program):
    run = torchrun(program(START + "DDP(nn.Linear(2, 1))(torch.ones(2).cuda())"), ranks=1)
    assert run.returncode != 0
    assert "Not migrated: DDP, FSDP or DataParallel" in run.stderr


def test_fsdp_trains_with_a_repair_but_its_state_is_not_moved(program):
    # On real GPUs it needs NCCL, which takes one rank for each.
    job = {"ranks": 1, "BACKEND": "nccl", "NCCL_SOCKET_IFNAME": "lo"} if REAL_GPU else {}
    run = torchrun(program(START + PLACED + """
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Linear(2, 2).cuda())
model(torch.ones(1, 2)).mul(torch.ones(2)).sum().backward()
# In older releases, gloo adds the ranks' gradients up where it should average them.
probe = torch.empty(1, device="cuda")
dist.reduce_scatter_tensor(probe, torch.ones(dist.get_world_size(), device="cuda"), dist.ReduceOp.AVG)
each = probe.item()
assert model.weight.grad.full_tensor().tolist() == [[each, each], [each, each]]
dist.barrier()
model.register_buffer("late", torch.ones(2))
model.register_forward_hook(lambda layer, inputs, output: output + layer.late)
model(torch.ones(1, 2).cuda())
"""), **job)  # fmt: skip
    assert "Not migrated: DDP, FSDP or DataParallel" in run.stderr, run.stderr


@pytest.mark.simulated
def test_ranks_that_forget_set_device_share_a_gpu(program):
    written = program(
        START + "x = torch.ones(2).cuda()\nfor _ in range(300): x + x\ndist.barrier()"
    )
    run = torchrun(written)
    assert run.stderr.count(f"devguard: shared-gpu at train.py:{written.line('.cuda()')}") == 1
    assert "rank 0 and rank 1 compute on GPU-simulated-0, while GPU-simulated-1" in run.stderr


def test_nccl_with_one_rank(program):
    run = torchrun(program(START + TRAINING), ranks=1, BACKEND="nccl", NCCL_SOCKET_IFNAME="lo")
    if REAL_GPU:
        assert (run.returncode, run.stderr.count("1 finding")) == (0, 1), run.stderr
    else:
        assert "simulated GPU cannot run NCCL" in run.stderr


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this torchrun lacks the flag")
def test_ranks_that_all_have_local_rank_zero_still_meet(program, tmp_path):
    written = program("torch.ones(2).cuda() + torch.ones(2)")
    run = torchrun(
        written, flags=["--virtual-local-rank"], CUDA_VISIBLE_DEVICES=f"0,{int(not REAL_GPU)}"
    )
    assert "devguard: 1 finding" in run.stderr
    assert "On all 2: rank 0 (1 time), rank 1 (1 time)." in run.stderr
    assert not list(tmp_path.glob("tmp/devguard*"))
