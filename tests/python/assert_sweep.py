"""Gives each operator in torch's OpInfo table a bad index, and notes what a real GPU does.

Run it on one: python assert_sweep.py data/asserts.json
"""

import itertools
import json
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import devguard

SAMPLES_SEARCHED = 40
BAD_INDICES = (10_000, -1, -10_000)
TAKE_PROBABILITIES = ("bernoulli", "multinomial", "nn.functional.binary_cross_entropy")
# Their input is the index.
TAKE_INTEGERS = ("nn.functional.one_hot", "bincount", "unravel_index")
LIMIT_SECONDS = 30


def _is_suspect(op, leaf):
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    if not is_dense or leaf.numel() == 0 or leaf.dim() == 0:
        return False
    return leaf.dtype in (torch.int64, torch.int32) or op.name in TAKE_PROBABILITIES


def _richness(pair):
    positions, (leaves, _) = pair
    return len(positions), max(
        (t.numel() for t in leaves if isinstance(t, torch.Tensor)), default=0
    )


def cases():
    """By name: the function, its flattened arguments, and which of them gets which value."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = {}
    for op in op_db:
        dtype = torch.int64 if op.name in TAKE_INTEGERS else torch.float32
        if dtype not in op.supported_dtypes("cuda") or op.name.startswith(
            ("torch.ops", "jiterator")
        ):
            continue
        torch.manual_seed(0)
        try:
            samples = list(itertools.islice(op.sample_inputs("cpu", dtype), SAMPLES_SEARCHED))
        except (RuntimeError, AssertionError):  # It has samples only for a GPU.
            continue
        calls = [tree_flatten(((s.input, *s.args), s.kwargs)) for s in samples]
        calls = [c for c in calls if all(t.numel() for t in c[0] if isinstance(t, torch.Tensor))]
        suspects = [[i for i, leaf in enumerate(c[0]) if _is_suspect(op, leaf)] for c in calls]
        if not any(suspects):
            continue
        positions, call = max(zip(suspects, calls, strict=True), key=_richness)
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        for position, value in itertools.product(positions, BAD_INDICES):
            found[f"{name} {position} {value}"] = op.op, *call, position, value
    return found


def invoke(function, leaves, layout, position, value):
    leaves = [t.cuda() if isinstance(t, torch.Tensor) else t for t in leaves]
    leaves[position] = leaves[position].contiguous()
    leaves[position].view(-1)[-1:].fill_(value)
    args, kwargs = tree_unflatten(leaves, layout)
    function(*args, **kwargs)
    torch.cuda.synchronize()


def _verdict(pickled):
    signal.alarm(LIMIT_SECONDS)
    devguard.configure(mode="observe")
    try:
        invoke(*pickle.loads(pickled))
    except Exception as error:
        notes = "".join(getattr(error, "__notes__", ()))
        if "device-assert" not in notes:
            return "refused"
        kind = "asserts" if "device-side assert" in str(error) else "crashes"
        return kind if "CUDA_LAUNCH_BLOCKING" in notes else "named"
    return "accepted"


def _run_apart(pickled):
    """An assert ends the CUDA context, so each case gets a process."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.write(writer, _verdict(pickled).encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as pipe:
        return pipe.read() or "dies"


def _pickled_cases():
    import cloudpickle

    return {name: cloudpickle.dumps(case) for name, case in cases().items()}


def main(path):
    warnings.simplefilter("ignore")
    devguard.configure(summary="never")
    fork = multiprocessing.get_context("fork")
    # Importing the table starts CUDA, after which this process could not fork.
    with ProcessPoolExecutor(1, fork) as pool:
        pickled = pool.submit(_pickled_cases).result()
    with ProcessPoolExecutor(mp_context=fork) as pool:
        verdicts = dict(zip(pickled, pool.map(_run_apart, pickled.values()), strict=True))
    with open(path, "w") as file:
        json.dump({"torch": torch.__version__, "verdicts": verdicts}, file, indent=0)


if __name__ == "__main__":
    main(sys.argv[1])
