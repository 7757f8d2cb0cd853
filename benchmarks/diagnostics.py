"""What device-assert and the memory rules add to a correct step, beside torch's own switches.

It uses the method of overhead.py. CUDA_LAUNCH_BLOCKING cannot be switched on in a running process,
so that worker is set beside the reference directly, which is less exact.
"""

import argparse
import importlib
import os
import tempfile

import overhead
import workloads
from spread import show_ratios

COMPARED = ["stock", "devguard", "without diagnostics"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["tokens", "tokens_from_gpu", "gpt2"])
    parser.add_argument("--workers", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    for library in [
        "torch._dynamo",
        *filter(None, map(workloads.IMPORTS.get, arguments.workloads)),
    ]:
        importlib.import_module(library)
    small = [name for name in arguments.workloads if name not in workloads.LARGE]
    for names in filter(None, [small, *([n] for n in arguments.workloads if n not in small)]):
        count = arguments.workers if names is small else 2
        reference, *workers = map(overhead.Worker, ["stock", *COMPARED * count, "memory history"])
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        blocking = overhead.Worker("launch blocking")
        del os.environ["CUDA_LAUNCH_BLOCKING"]
        with tempfile.TemporaryDirectory() as folder:
            overhead.compare(
                reference, workers, names, arguments.seconds, folder, lambda _, all: all
            )
        for name in names:
            blocking.ask("prepare", name)
            ratios = overhead.measure(reference, [blocking], name, 1)[1]
            show_ratios(f"{name}, launch blocking", list(ratios.values()))
        overhead.dismiss([reference, *workers, blocking])


if __name__ == "__main__":
    main()
