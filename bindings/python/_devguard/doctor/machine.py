"""The driver and its GPUs. NVML answers without starting CUDA."""

import contextlib
import importlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from _devguard.doctor.checks import Check, Version, dotted

INSTALL_DRIVER = "sudo ubuntu-drivers install  # or your distribution's NVIDIA driver; then reboot"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Version


@dataclass(frozen=True)
class Machine:
    driver: str = ""
    ceiling: Version = ()  # The newest CUDA that the driver runs. It is not an installation.
    gpus: tuple[Gpu, ...] = ()
    cards: int = 0  # On the PCI bus, counted only when the driver does not answer.
    failure: str = ""  # Why a driver that is installed does not answer.
    denied: int = 0  # GPUs that this process may not use. CUDA does not number them.


def _cards() -> int:
    count = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            if (device / "vendor").read_text().strip() == "0x10de":
                count += (device / "class").read_text().startswith("0x03")
    return count


def _gpu(nvml: Any, index: int) -> Gpu | None:
    try:
        gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        return Gpu(nvml.nvmlDeviceGetName(gpu), nvml.nvmlDeviceGetCudaComputeCapability(gpu))
    except nvml.NVMLError_NoPermission:
        return None


def read() -> Machine:
    nvml: Any = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
        try:
            cuda = nvml.nvmlSystemGetCudaDriverVersion()
            ceiling = (cuda // 1000, cuda % 1000 // 10)
            every = [_gpu(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
            gpus, denied = tuple(filter(None, every)), every.count(None)
            return Machine(nvml.nvmlSystemGetDriverVersion(), ceiling, gpus, denied=denied)
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError_NoPermission:
        return Machine(denied=_cards() or 1)
    except nvml.NVMLError as error:
        absent = error.value in (
            nvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            nvml.NVML_ERROR_DRIVER_NOT_LOADED,
        )
        return Machine(cards=_cards(), failure="" if absent else str(error))


def check_driver(machine: Machine) -> Check:
    if machine.failure:
        return Check(
            "driver",
            "fault",
            f"The NVIDIA driver does not answer: {machine.failure}.\n"
            "After an upgrade, the old kernel module stays loaded until a reboot.",
            "sudo reboot",
        )
    if machine.denied and not machine.gpus:
        return Check(
            "driver",
            "fault",
            "The NVIDIA driver is loaded, but this process has no permission to use any GPU.\n"
            "A container or a batch job has only the GPUs that it asked for.",
            "ls -l /dev/nvidia*  # then join their group, or ask for a GPU: docker run --gpus all",
        )
    if machine.driver:
        message = f"Driver {machine.driver} runs CUDA up to {dotted(machine.ceiling)}."
        if not machine.gpus:
            return Check("driver", "note", f"{message}\nIt sees no GPU.")
        return Check("driver", "ok", message)
    if not machine.cards:
        return Check("driver", "note", "This machine has no NVIDIA GPU and no NVIDIA driver.")
    message = "This machine has an NVIDIA GPU, but no driver for it is loaded."
    if os.path.exists("/.dockerenv"):
        message = "The host has an NVIDIA GPU, but this container was not given its driver."
        return Check("driver", "fault", message, "docker run --gpus all IMAGE")
    return Check("driver", "fault", message, INSTALL_DRIVER)


def check_visibility(machine: Machine) -> Check | None:
    """Says so if CUDA_VISIBLE_DEVICES hides every GPU."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    if value is None or not machine.gpus:
        return None
    # CUDA ignores the first invalid entry and all that follow it.
    first = value.split(",")[0].strip()
    if first.startswith(("GPU-", "MIG-")) or (first.isdecimal() and int(first) < len(machine.gpus)):
        return None
    message = (
        f"CUDA_VISIBLE_DEVICES={value!r} hides every GPU.\n"
        f"This machine has {len(machine.gpus)}, numbered from 0."
    )
    return Check("gpu", "warning", message, "unset CUDA_VISIBLE_DEVICES")


def check(machine: Machine) -> list[Check]:
    checks = [check_driver(machine)]
    for index, gpu in enumerate(machine.gpus):
        message = f"GPU {index} is {gpu.name}, compute capability {dotted(gpu.capability)}."
        checks.append(Check("gpu", "ok", message))
    if machine.denied and machine.gpus:
        total = machine.denied + len(machine.gpus)
        message = f"This process may not use {machine.denied} of the machine's {total} GPUs."
        checks.append(
            Check("gpu", "note", f"{message}\nThat is usual in a container or batch job.")
        )
    return checks + list(filter(None, [check_visibility(machine)]))
