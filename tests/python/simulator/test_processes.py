"""Process groups on the simulated GPU, and tensors that are sent to other processes."""

import concurrent.futures
import multiprocessing
import sys

import pytest
import torch

from support import launch

pytestmark = pytest.mark.simulated

FORK = multiprocessing.get_context("fork")


def refused():
    return pytest.raises(NotImplementedError, match="simulated GPU cannot share a tensor")


def test_two_ranks_in_groups_that_name_their_devices(program):
    script = program("""
        import os, torch.distributed as dist
        rank = int(os.fork() == 0)
        for number, backend in enumerate(["cuda:gloo", "cpu:gloo,cuda:gloo"]):
            dist.init_process_group(backend, f"file://{os.getcwd()}/store{number}", rank=rank, world_size=2)
            x = torch.ones(2).cuda()
            dist.all_reduce(x, group=dist.new_group([0, 1]))
            ranks = [None, None]
            dist.all_gather_object(ranks, rank)
            model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda())
            model(x * rank).sum().backward()
            if rank == 0:
                print("got", dist.get_backend(), x.tolist(), ranks, model.module.weight.grad.tolist())
            dist.barrier()
            dist.destroy_process_group()
        if rank == 0:
            os.wait()
    """)
    run = script.launch(GLOO_SOCKET_IFNAME="lo")
    for backend in ("cuda:gloo", "cpu:gloo,cuda:gloo"):
        assert f"got {backend} [2.0, 2.0] [0, 1] [[1.0, 1.0]]" in run.stdout, run.stderr


def test_nccl_is_refused_wherever_it_is_named():
    with pytest.raises(NotImplementedError, match="cannot run NCCL"):
        torch.distributed.init_process_group(
            "cuda:nccl,cpu:gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )


def test_both_ends_of_a_queue_hear_the_refusal():
    queue = FORK.Queue()
    with refused():
        queue.put({"model": torch.nn.Linear(1, 1).cuda()})
    with refused():
        queue.get(timeout=30)
    queue.put([torch.ones(1)])
    assert queue.get(timeout=30) == [1]


def test_pipes_pools_and_executors_refuse_too():
    x = torch.ones(1).cuda()
    with refused():
        FORK.Pipe()[0].send(x)
    with FORK.Pool(1) as pool, refused():
        pool.apply_async(len, [x]).get(30)
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as executor, refused():
        executor.submit(len, x).result(30)


def test_pytest_skips_a_test_whose_pool_returns_a_gpu_tensor(program, tmp_path):
    source = """
        import multiprocessing
        def make():
            return torch.ones(1).cuda()
        def test_pool():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply_async(make).get(30)
    """
    program(source, "test_pool.py")
    run = launch([sys.executable, "-m", "pytest", "--devguard", "test_pool.py"], tmp_path)
    assert "1 skipped" in run.stdout, run.stdout + run.stderr
