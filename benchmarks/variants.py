"""What a worker of overhead.py turns into, once it has been timed as stock torch."""

import contextlib
import ctypes
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# cuMemcpyHtoDAsync, cuMemcpyDtoHAsync and cuStreamSynchronize, as CUPTI numbers them.
DRIVER_DOMAIN, COPIES_AND_SYNCS = 1, (277, 279, 126)


class MoveOperands(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        leaves = [a for arg in args for a in (tree_leaves(arg) if type(arg) is list else [arg])]
        if len({leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}) > 1:
            args = tree_map_only(torch.Tensor, torch.Tensor.cuda, args)
        return function(*args, **kwargs or {})


def subscribe_and_do_nothing():
    """The least that any tool pays to see copies and syncs."""
    cupti = ctypes.CDLL(f"libcupti.so.{torch.version.cuda.partition('.')[0]}")
    subscriber = ctypes.c_void_p()
    assert cupti.cuptiSubscribe(ctypes.byref(subscriber), ctypes.CDLL(None).abs, None) == 0
    for call in COPIES_AND_SYNCS:
        assert cupti.cuptiEnableCallback(1, subscriber, DRIVER_DOMAIN, call) == 0


def become(variant, folder):
    """Returns what makes the context for each turn."""
    if variant == "no adapters":
        from _devguard.adapters import ADAPTERS

        ADAPTERS.clear()
    if variant in ("devguard", "timeline", "no adapters"):
        import devguard

        trace = os.path.join(folder, "%p.json") if variant == "timeline" else None
        devguard.configure(summary="never", timeline=trace)
    elif variant == "empty callbacks":
        subscribe_and_do_nothing()
    elif variant == "sync debug":
        torch.cuda.set_sync_debug_mode("warn")
    contexts = {"function mode": MoveOperands, "profiler": torch.profiler.profile}
    return contexts.get(variant, contextlib.nullcontext)
