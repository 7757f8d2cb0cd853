"""Times each workload under stock torch, devguard and the alternatives, interleaved.

Hooks cannot be taken out of a process, so each variant has worker processes of its own. They are
forked after torch's import, which gives them one layout in memory, and take turns on the same
cores in a shuffled order. A second set of stock workers shows the noise.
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

VARIANTS = ["stock", "stock again", "devguard"]
ALTERNATIVES = ["timeline", "timeline", "function mode", "sync debug", "profiler"]
TURN_SECONDS = 0.02


def surroundings(variant):
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    class MoveOperands(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            leaves = [a for arg in args for a in (tree_leaves(arg) if type(arg) is list else [arg])]
            if len({leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}) > 1:
                args = tree_map_only(torch.Tensor, torch.Tensor.cuda, args)
            return function(*args, **kwargs or {})

    choices = {"function mode": MoveOperands, "profiler": torch.profiler.profile}
    return choices.get(variant, contextlib.nullcontext)()


def serve(variant, cores, folder, connection):
    if variant in ("devguard", "timeline"):
        import devguard

        trace = os.path.join(folder, "%p.json") if variant == "timeline" else None
        devguard.configure(summary="never", timeline=trace)
    import torch
    import workloads

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if variant == "sync debug":
        torch.cuda.set_sync_debug_mode("warn")
    while request := connection.recv():
        if isinstance(request, str):
            os.sched_setaffinity(0, range(os.cpu_count()))
            torch.manual_seed(0)
            broken = workloads.BROKEN.get(request)
            work = broken(variant == "devguard") if broken else getattr(workloads, request)()
            work()
            # The threads that launch work share two cores, and helper threads keep the rest.
            for thread in Path("/proc/self/task").iterdir():
                with contextlib.suppress(OSError):
                    if (
                        int(thread.name) == os.getpid()
                        or "autograd" in (thread / "comm").read_text()
                    ):
                        os.sched_setaffinity(int(thread.name), cores)
            request = 1
        with surroundings(variant):
            # The first call after another worker's turn pays for the GPU's context switch.
            for _ in range(1 + request // 4):
                work()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(request):
                work()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        connection.send(seconds / request)


def ask(connection, request):
    connection.send(request)
    return connection.recv()


def measure(workers, name, seconds):
    """Stock torch's time for a call, and each worker's median ratio to it in the same round."""
    for _, connection in workers:
        connection.send(name)
    for _, connection in workers:
        connection.recv()
    reference = workers[0][1]
    repeats = max(1, int(TURN_SECONDS / ask(reference, max(1, int(0.01 / ask(reference, 3))))))
    times = {worker: [] for worker in workers}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for worker in random.sample(workers, len(workers)):
            times[worker].append(ask(worker[1], repeats))
    stock_times = (samples for (variant, _), samples in times.items() if variant == "stock")
    stock = list(map(statistics.median, zip(*stock_times, strict=True)))
    ratios = {}
    for (variant, _), samples in times.items():
        ratio = statistics.median(own / base for own, base in zip(samples, stock, strict=True))
        ratios.setdefault(variant, []).append(ratio)
    del ratios["stock"]
    return statistics.median(stock), ratios


def main():
    # Libraries ask whether there is a GPU as they load, and that must not start CUDA before a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import workloads

    # Once, instead of in every worker. Optimizers import the first.
    for library in ("torch._dynamo", "torchvision", "transformers.models.gpt2.modeling_gpt2"):
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    names = [*workloads.CORRECT, *workloads.BROKEN, "ddp_step"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", default=names, help=", ".join({*names, *workloads.LIBRARIES})
    )
    parser.add_argument("--workers", type=int, default=5, help="for stock torch and for devguard")
    parser.add_argument("--seconds", type=float, default=10, help="for each workload")
    parser.add_argument("--no-alternatives", action="store_true")
    arguments = parser.parse_args()

    variants = VARIANTS * arguments.workers + ([] if arguments.no_alternatives else ALTERNATIVES)
    cores = sorted(os.sched_getaffinity(0))[-2:]
    context, workers = multiprocessing.get_context("fork"), []
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    for variant in variants:
        ours, theirs = context.Pipe()
        context.Process(
            target=serve, args=(variant, cores, folder.name, theirs), daemon=True
        ).start()
        theirs.close()
        workers.append((variant, ours))

    print("Time against stock torch: median of the workers (fastest to slowest worker)")
    for name in arguments.workloads:
        chosen = workers
        # A large model does not fit on the GPU once for every worker.
        chosen = (
            chosen[:6] + chosen[len(VARIANTS) * arguments.workers :]
            if name in ("resnet50", "gpt2", *workloads.LIBRARIES)
            else chosen
        )
        chosen = [w for w in chosen if name in workloads.CORRECT or w[0] in VARIANTS]
        stock, ratios = measure(chosen, name, arguments.seconds)
        print(f"{name}: stock {stock * 1e6:.2f} us")
        for variant, values in ratios.items():
            middle, low, high = (f(values) for f in (statistics.median, min, max))
            print(f"  {variant:14} {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)
    for _, connection in workers:
        connection.send(None)
    for child in multiprocessing.active_children():
        child.join()


if __name__ == "__main__":
    main()
