"""torch.cuda's memory functions, on the counters of guard/simulator/accounts.h."""

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import torch

_MOMENTS = ("current", "peak", "allocated", "freed")
# Nothing is cached, so what is reserved is what is allocated.
_STATISTICS = {
    "allocated_bytes": "bytes",
    "active_bytes": "bytes",
    "reserved_bytes": "bytes",
    "requested_bytes": "requested_bytes",
    "allocation": "allocations",
    "active": "allocations",
    "segment": "allocations",
    "inactive_split": "",
    "inactive_split_bytes": "",
}
_EVENTS = ("num_alloc_retries", "num_sync_all_streams", "num_device_alloc", "num_device_free")


class _Statistic(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in _MOMENTS)


class _Account(ctypes.Structure):
    _fields_ = (
        *((name, _Statistic) for name in ("bytes", "requested_bytes", "allocations")),
        *((name, ctypes.c_int64) for name in ("failures", "total", "allowed")),
    )


_accounts: list[_Account] = []
_fractions: dict[int, float] = {}


def _account(gpu: int) -> _Account:
    if not 0 <= gpu < len(_accounts):
        raise RuntimeError(f"Invalid device argument {gpu}: there is no such simulated GPU.")
    return _accounts[gpu]


def size_of(gpu: int) -> int:
    return int(_account(gpu).total)


def set_size(size: int) -> None:
    """Of each GPU. 0 stands for the size of the host's memory."""
    for gpu, account in enumerate(_accounts):
        account.total = size or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        _set_fraction(_fractions.get(gpu, 1.0), gpu)


def _set_fraction(fraction: float, gpu: int) -> None:
    _account(gpu).allowed = int(fraction * size_of(gpu))
    _fractions[gpu] = fraction


def _statistics(gpu: int) -> dict[str, Any]:
    account = _account(gpu)

    def read(name: str = "") -> dict[str, int]:
        return {moment: getattr(getattr(account, name, None), moment, 0) for moment in _MOMENTS}

    pooled = {
        key: {"all": read(name), "large_pool": read(name), "small_pool": read()}
        for key, name in _STATISTICS.items()
    }
    oversize = {"oversize_allocations": read(), "oversize_segments": read(), "max_split_size": -1}
    return pooled | oversize | dict.fromkeys(_EVENTS, 0) | {"num_ooms": account.failures}


def _counters(gpu: int) -> list[_Statistic]:
    return [getattr(_account(gpu), name) for name in set(_STATISTICS.values()) if name]


def _reset_peaks(gpu: int) -> None:
    for counter in _counters(gpu):
        counter.peak = counter.current


def _reset_sums(gpu: int) -> None:
    _account(gpu).failures = 0
    for counter in _counters(gpu):
        counter.allocated = counter.freed = 0


def _free_and_total(gpu: int) -> tuple[int, int]:
    return max(size_of(gpu) - _account(gpu).bytes.current, 0), size_of(gpu)


def install(library: ctypes.CDLL, count: int) -> None:
    library.devguard_simulator_account.restype = ctypes.POINTER(_Account)
    _accounts[:] = [library.devguard_simulator_account(gpu).contents for gpu in range(count)]
    set_size(0)
    functions = {
        "_cuda_memoryStats": _statistics,
        "_cuda_resetPeakMemoryStats": _reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": _reset_sums,
        "_cuda_setMemoryFraction": _set_fraction,
        "_cuda_getMemoryFraction": _fractions.__getitem__,
        "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
        "_accelerator_emptyCache": lambda: None,
        "_accelerator_getDeviceStats": _statistics,
        "_accelerator_resetPeakStats": _reset_peaks,
        "_accelerator_resetAccumulatedStats": _reset_sums,
        "_accelerator_getMemoryInfo": _free_and_total,
    }
    for name, function in functions.items():
        setattr(torch._C, name, function)
    cuda: Any = torch.cuda
    runtime = vars(cuda._cudart or SimpleNamespace()) | {"cudaMemGetInfo": _free_and_total}
    cuda._cudart = SimpleNamespace(**runtime)
