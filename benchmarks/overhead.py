"""Times each workload under stock torch, devguard and the alternatives, interleaved.

Hooks cannot be taken out of a process, so each variant has worker processes of its own, which
take short turns with stock ones. Two stock processes already differ by a few
percent. Each worker is therefore timed twice, as stock and then as its variant. Its figure is the
quotient, against that of the workers that stay stock, whose spread shows the noise that is left.
"""

import argparse
import contextlib
import importlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path

# Libraries ask whether there is a GPU as they load, and that must not start CUDA before a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import unseen_workloads
import variants
import varied_workloads
import workloads
from spread import show_ratios

COMPARED = ["stock", "devguard"]
PARTS = [*variants.SETTINGS, "empty callbacks", "unread records"]
ALTERNATIVES = ["function mode", "sync debug", "profiler"]
VARIED = {
    work.__name__: work
    for module in (varied_workloads, unseen_workloads)
    for work in module.STEPS + module.CALLS
}
TWO_STREAMS = ["prefetched_step", "prefetched_resnet50", "copies_in_flight"]
# Launch-bound, but so long that the host's speed changes from one turn to the next. Their workers
# run all at once, so that the kernel deals out the turns, and each counts its own time on the core.
AT_ONCE = ["gpt2_generate"]
TURN_SECONDS = 0.004
MIN_ROUNDS = 20
CORES = sorted(os.sched_getaffinity(0))


class Bench:
    """The side of a worker that runs in its process."""

    def __init__(self):
        warnings.simplefilter("ignore")
        torch.set_num_threads(1)
        self.works, self.surroundings = {}, contextlib.nullcontext

    def prepare(self, name, *arguments):
        torch.manual_seed(0)
        set_up = VARIED.get(name) or getattr(workloads, name)
        self.works[name] = set_up(*arguments)
        # Large ones only fit one at a time, so a batch of two loads their kernels.
        (set_up(2) if name in workloads.LARGE else self.works[name])()
        torch.cuda.empty_cache()

    def become(self, variant, folder):
        self.surroundings = variants.become(variant, folder)

    def pin(self):
        """Cores differ in speed, so in every worker the threads that launch work share the same."""
        for thread in Path("/proc/self/task").iterdir():
            # With contextlib.suppress in this script, devguard would repair nothing in a worker.
            try:
                number = int(thread.name)
                launches = number == os.getpid() or "autograd" in (thread / "comm").read_text()
                os.sched_setaffinity(number, CORES[-1:] if launches else CORES[:-1] or CORES)
            except OSError:
                continue

    def unpin(self):
        os.sched_setaffinity(0, CORES)

    def turn(self, name, calls):
        work = self.works[name]
        wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
        clock = time.thread_time if name in AT_ONCE else time.perf_counter
        with self.surroundings():
            # The first calls after another worker's turn pay for cold caches and a context switch.
            for _ in range(1 + calls // 2):
                work()
            wait()
            start = clock()
            for _ in range(calls):
                work()
            wait()
            seconds = clock() - start
        if name in workloads.LARGE:  # The GPU cannot hold every worker's activations.
            torch.cuda.empty_cache()
        return seconds / calls


def serve(connection):
    bench = Bench()
    while request := connection.recv():
        connection.send(getattr(bench, request[0])(*request[1:]))


class Worker:
    def __init__(self, variant):
        self.variant = variant
        self.connection, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(
            target=serve, args=[theirs], daemon=True
        ).start()
        theirs.close()

    def ask(self, *request):
        self.connection.send(request)
        return self.connection.recv()


def tell(workers, *request):
    for worker in workers:
        worker.connection.send(request)
    return {worker: worker.connection.recv() for worker in workers}


def measure(workers, name, seconds):
    """The stock time for a call, and each worker's ratio to the stock turns of the same round."""
    stock = [worker for worker in workers if worker.variant == "stock"]
    tell(workers, "pin")
    once = min(stock[0].ask("turn", name, 1) for _ in range(2))
    calls = max(round(TURN_SECONDS / once), 1)
    fewest_rounds = min(MIN_ROUNDS, 3 + 0.1 / once)  # Twenty of a long step would take minutes.
    rounds, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline or len(rounds) < fewest_rounds:
        order = random.sample(workers, len(workers))
        if name in AT_ONCE:
            times = tell(order, "turn", name, calls)
        else:
            times = {worker: worker.ask("turn", name, calls) for worker in order}
        rounds.append((statistics.geometric_mean(map(times.get, stock)), times))
    tell(workers, "unpin")
    ratios = {w: statistics.median(times[w] / usual for usual, times in rounds) for w in workers}
    return statistics.median(usual for usual, _ in rounds), ratios


def chosen_for(name, workers):
    if name in workloads.GPU_BOUND:  # Their pace is steady, so fewer workers will do.
        others = {w.variant: w for w in workers if w.variant in ("timeline", *ALTERNATIVES)}
        workers = [*[w for w in workers if w.variant in COMPARED][:6], *others.values()]
    wanted = COMPARED + [*PARTS, *ALTERNATIVES] * (name in [*workloads.CORRECT, *VARIED])
    wanted += ["no adapters"] * (name in workloads.ADAPTED)
    return [worker for worker in workers if worker.variant in wanted]


def parse_arguments():
    names = [*workloads.CORRECT, *workloads.BROKEN, *workloads.DISTRIBUTED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=names,
        help=", ".join([*names, *workloads.ADAPTED, *VARIED]),
    )
    parser.add_argument("--varied", action="store_true", help="all varied and unseen workloads")
    parser.add_argument("--workers", type=int, default=5, help=f"for each of {COMPARED}")
    parser.add_argument("--seconds", type=float, default=10, help="for each workload")
    parser.add_argument(
        "--after", type=int, default=0, metavar="STEPS", help="to run first, as in a long run"
    )
    others = [*PARTS, *ALTERNATIVES]
    parser.add_argument(
        "--beside", nargs="*", choices=others, default=others, help="further variants to time"
    )
    parser.add_argument("--no-alternatives", dest="beside", action="store_const", const=[])
    arguments = parser.parse_args()
    if arguments.varied:
        arguments.workloads = list(VARIED)
    return arguments


def show(name, stock_seconds, quotients):
    print(f"{name}: stock {stock_seconds * 1e6:.2f} us")
    stock = statistics.median(q for worker, q in quotients.items() if worker.variant == "stock")
    for variant in dict.fromkeys(worker.variant for worker in quotients):
        show_ratios(variant, [q / stock for w, q in quotients.items() if w.variant == variant])


def compare(workers, names, seconds, steps_first, folder):
    before = {}
    for name in names:
        chosen = chosen_for(name, workers)
        tell(chosen, "prepare", name)
        before[name] = measure(chosen, name, seconds / 2)[1]
    for worker in workers:
        worker.ask("become", worker.variant, folder)
    for name in names:
        if name in workloads.BROKEN:
            tell([w for w in before[name] if w.variant == "devguard"], "prepare", name, True)
        # The short turn runs each line once, since a new one would wake the watch for races again.
        for calls in (1, steps_first) if steps_first else ():
            tell([w for w in before[name] if w.variant != "stock"], "turn", name, calls)
        stock, after = measure(list(before[name]), name, seconds / 2)
        show(name, stock, {worker: after[worker] / before[name][worker] for worker in after})


def main():
    arguments = parse_arguments()
    # Once, instead of in every worker. Optimizers import the first.
    libraries = [workloads.IMPORTS.get(name) for name in arguments.workloads]
    for library in ["torch._dynamo", *filter(None, libraries)]:
        importlib.import_module(library)
    others = [
        variant
        for variant in [*PARTS * min(arguments.workers, 3), *ALTERNATIVES]
        if variant in arguments.beside
    ]
    if set(arguments.workloads) & set(workloads.ADAPTED):
        others += ["no adapters"] * arguments.workers
    # Workers that hold two large models each do not fit on an 80 GB card. And a second stream would
    # have devguard watch all work of its process.
    alone = [name for name in arguments.workloads if name in workloads.LARGE + TWO_STREAMS]
    together = [name for name in arguments.workloads if name not in alone]
    print("Time against stock torch: median of the workers (fastest to slowest worker)", flush=True)
    for names in filter(None, [together, *([name] for name in alone)]):
        workers = [Worker(variant) for variant in COMPARED * arguments.workers + others]
        with tempfile.TemporaryDirectory() as folder:
            compare(workers, names, arguments.seconds, arguments.after, folder)
            for worker in workers:
                worker.connection.send(None)
            for child in multiprocessing.active_children():
                child.join()


if __name__ == "__main__":
    main()
