"""Times a Dask graph of 10,000 small torch tasks on two clusters in turn, one of them guarded."""

import argparse
import statistics
import time

from distributed import Client, LocalCluster

TASKS = 10_000


def task(number):
    import torch

    return (torch.ones(8, device="cuda" if torch.cuda.is_available() else "cpu") * number).shape


def timed(client, count):
    start = time.perf_counter()
    client.gather(client.map(task, range(count), pure=False))
    return time.perf_counter() - start


def main():
    import devguard  # Not at the top, which the workers of both clusters run.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    shape = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(LocalCluster(**shape)) as stock, Client(LocalCluster(**shape)) as guarded:
        devguard.dask.attach(guarded)
        timed(stock, 10), timed(guarded, 10)
        ratios = []
        for turn in range(rounds):
            seconds = {client: timed(client, TASKS) for client in [stock, guarded][:: (-1) ** turn]}
            ratios.append(seconds[guarded] / seconds[stock])
    spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
    print(
        f"Dask graph: stock {seconds[stock]:.1f} s, devguard "
        f"{statistics.median(ratios):.3f}x ({spread})"
    )


if __name__ == "__main__":
    main()
