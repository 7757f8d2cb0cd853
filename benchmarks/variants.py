"""What a worker of overhead.py turns into, once it has been timed as stock torch."""

import contextlib
import ctypes
import os

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# cuMemcpyHtoDAsync, cuMemcpyDtoHAsync and cuStreamSynchronize, as CUPTI numbers them.
DRIVER_DOMAIN, COPIES_AND_SYNCS = 1, (277, 279, 126)
LAUNCHES = (307, 652)  # cuLaunchKernel and cuLaunchKernelEx.
RECORDS = (1, 2, 10)  # Of copies, memsets and concurrent kernels.
BUFFER_BYTES = 1 << 20
SETTINGS = {
    "idle hooks": {"mode": "off"},
    "strict": {"mode": "strict"},
    "on CUPTI": {"ledger_source": "cupti"},
    "timeline": {"timeline": "%p.json"},
    "after timeline": {"timeline": "%p.json"},
}

_Word = ctypes.POINTER(ctypes.c_size_t)
_malloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", ctypes.CDLL(None)))
_spare_buffers = []


class MoveOperands(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        leaves = [a for arg in args for a in (tree_leaves(arg) if type(arg) is list else [arg])]
        if len({leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)}) > 1:
            args = tree_map_only(torch.Tensor, torch.Tensor.cuda, args)
        return function(*args, **kwargs or {})


def load_cupti():
    return ctypes.CDLL(f"libcupti.so.{torch.version.cuda.partition('.')[0]}")


def subscribe_and_do_nothing(calls):
    """The least that any tool pays to see these calls."""
    cupti, subscriber = load_cupti(), ctypes.c_void_p()
    assert cupti.cuptiSubscribe(ctypes.byref(subscriber), ctypes.CDLL(None).abs, None) == 0
    for call in calls:
        assert cupti.cuptiEnableCallback(1, subscriber, DRIVER_DOMAIN, call) == 0


@ctypes.CFUNCTYPE(None, _Word, _Word, _Word)
def _lend_buffer(buffer, size, max_records):
    buffer[0] = _spare_buffers.pop() if _spare_buffers else _malloc(BUFFER_BYTES)
    size[0], max_records[0] = BUFFER_BYTES, 0


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint32, *[ctypes.c_size_t] * 3)
def _take_buffer_back(context, stream, buffer, size, used):
    _spare_buffers.append(buffer)


def record_and_read_nothing():
    """The least that any tool pays for a timeline whose kernels are tied to their callers."""
    subscribe_and_do_nothing(COPIES_AND_SYNCS + LAUNCHES)
    cupti = load_cupti()
    assert cupti.cuptiActivityRegisterCallbacks(_lend_buffer, _take_buffer_back) == 0
    for kind in RECORDS:
        assert cupti.cuptiActivityEnable(kind) == 0


def become(variant, folder):
    """Returns what makes the context for each turn."""
    if variant == "no adapters":
        from _devguard.libraries import ADAPTERS

        ADAPTERS.clear()
    if variant in ("devguard", "no adapters", *SETTINGS):
        import devguard

        os.chdir(folder)
        devguard.configure(summary="never", **SETTINGS.get(variant, {}))
        if variant == "after timeline":
            devguard.configure(timeline_steps="0")
            torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    elif variant == "empty callbacks":
        subscribe_and_do_nothing(COPIES_AND_SYNCS)
    elif variant == "unread records":
        record_and_read_nothing()
    elif variant == "sync debug":
        torch.cuda.set_sync_debug_mode("warn")
    contexts = {"function mode": MoveOperands, "profiler": torch.profiler.profile}
    return contexts.get(variant, contextlib.nullcontext)
