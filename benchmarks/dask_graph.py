"""Times a Dask graph of 10,000 small torch tasks on two clusters, one of which gets the guard.

A graph takes long enough for the machine's speed to drift, so both clusters run at once on the same
two cores, and are compared by the CPU time of their client, scheduler and worker. The ratio after
attaching the guard is divided by that before, as in overhead.py.
"""

import argparse
import multiprocessing
import os
import statistics

import psutil
from distributed import Client, LocalCluster
from spread import show_ratios

TASKS = 10_000


def task(number):
    import torch

    return (torch.ones(8, device="cuda" if torch.cuda.is_available() else "cpu") * number).shape


def cpu_seconds():
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (own, *own.children(recursive=True)))


def run_graph(client, tasks):
    client.gather(client.map(task, range(tasks), pure=False))


def drive(guarded, rounds, barrier, results):
    shape = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(**shape, silence_logs=50) as cluster, Client(cluster) as client:
        seconds = []
        for attach in (False, guarded):
            if attach:
                import devguard

                devguard.dask.attach(client)
            run_graph(client, TASKS // 10)
            for _ in range(rounds):
                barrier.wait()
                start = cpu_seconds()
                run_graph(client, TASKS)
                seconds.append(cpu_seconds() - start)
        results.send(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="before attaching, and again after")
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])
    context = multiprocessing.get_context("spawn")
    barrier, pipes = context.Barrier(2, timeout=600), []
    for guarded in (False, True):
        ours, theirs = context.Pipe()
        context.Process(target=drive, args=(guarded, rounds, barrier, theirs)).start()
        theirs.close()
        pipes.append(ours)
    stock, other = (pipe.recv() for pipe in pipes)
    ratios = [theirs / ours for ours, theirs in zip(stock, other, strict=True)]
    before = statistics.median(ratios[:rounds])
    print(f"Dask graph: stock {statistics.median(stock):.1f} s of CPU time")
    for name, part in (("stock again", ratios[:rounds]), ("devguard", ratios[rounds:])):
        show_ratios(name, [ratio / before for ratio in part])


if __name__ == "__main__":
    main()
