"""Tells GPUs apart by UUID, since every Dask worker may call its own number 0."""

import importlib
import os
import sys


def visible_uuids() -> list[str]:
    cuda = sys.modules["torch"].cuda
    uuids = (cuda.get_device_properties(index).uuid for index in range(cuda.device_count()))
    return [f"GPU-{uuid}" for uuid in uuids]


def current_uuid() -> str:
    """The GPU that CUDA would give this process, asked of NVML so that CUDA does not start."""
    pynvml = importlib.import_module("pynvml")

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not first.isdigit():
        return first
    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(int(first))))
    except pynvml.NVMLError:
        return ""
