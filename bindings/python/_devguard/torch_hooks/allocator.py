"""Asks torch's allocator and the driver how full a GPU is."""

import importlib
import os
from typing import Any

_cuda: Any = None


def use_torch(torch: Any) -> None:
    """Keeps the real one, since a test may put a stub in sys.modules later."""
    global _cuda
    _cuda = torch.cuda


def usage(gpu: int) -> tuple[int, int, int]:
    """The bytes that are allocated and reserved, and the most that have been allocated."""
    try:
        statistics = _cuda.memory_stats_as_nested_dict(gpu)
        allocated, reserved = (statistics[f"{k}_bytes"]["all"] for k in ("allocated", "reserved"))
    except (KeyError, RuntimeError, TypeError):
        # CUDA has not started, the program has its own allocator, or a test has mocked it.
        return 0, 0, 0
    return int(allocated["current"]), int(reserved["current"]), int(allocated["peak"])


def capacity(gpu: int) -> tuple[int, int, int]:
    """The bytes that are free, that exist, and that this process may use."""
    free, total = _cuda.mem_get_info(gpu)
    try:
        # Without a limit, cudaMallocAsync gives a huge fraction.
        fraction = min(_cuda.get_per_process_memory_fraction(gpu), 1)
    except RuntimeError:
        fraction = 1  # A pluggable allocator does not say.
    return free, total, int(total * fraction)


def other_processes(gpu: int) -> int | None:
    """The bytes that they hold, or None if the driver does not say."""
    nvml = importlib.import_module("pynvml")
    uuid = _cuda.get_device_properties(gpu).uuid
    try:
        nvml.nvmlInit()
        device = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        listed = nvml.nvmlDeviceGetComputeRunningProcesses(device)
    except nvml.NVMLError:
        return None
    sizes = [process.usedGpuMemory or 0 for process in listed]
    own = [process.usedGpuMemory or 0 for process in listed if process.pid == os.getpid()]
    # A container has other process ids. This process is then the nearest to what torch reserves.
    reserved = usage(gpu)[1]
    own = own if len(own) == 1 else [size for size in sizes if size >= reserved]
    return sum(sizes) - min(own) if own else None
