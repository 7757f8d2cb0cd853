"""The Python half of the simulated GPU: what `torch.cuda` would ask of the CUDA runtime."""

import atexit
import ctypes
import functools
import math
import os
import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from _devguard import _native
from _devguard.simulator import accounts, data_parallel, generators, graphs, limits, processes

NAME = "devguard simulated GPU"

_C: Any = torch._C
_cuda: Any = torch.cuda


def real_gpu_present() -> bool:
    # Asks NVML, which does not start CUDA, and which warns if there is no driver.
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.device_count() > 0


class Stream(torch.Stream):
    __module__ = "torch.cuda"

    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        if not identity:
            index = _cuda._get_device_index(device, optional=True)
            plain = torch.Stream(torch.device("cuda", index), priority=priority)
            identity = _identity(plain)
        return super().__new__(cls, **identity)

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    __module__ = "torch.cuda"

    def __new__(cls, enable_timing: bool = False, *args: bool, **kwargs: bool) -> "Event":
        new: Any = super().__new__
        event: Event = new(cls, "cuda", enable_timing=enable_timing)
        return event

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def elapsed_time(self, other: torch.Event) -> float:
        return math.nan  # A time measured on the host would be mistaken for GPU time.


def _identity(stream: torch.Stream) -> dict[str, int]:
    return {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}


def _exchange_device(index: int) -> int:
    if index < 0:
        return -1
    previous: int = _C._accelerator_getDeviceIndex()
    _C._accelerator_setDeviceIndex(index)
    return previous


def _properties(index: int) -> SimpleNamespace:
    # Launchers hand out GPUs through this variable, and the UUID shows which one a process got.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    number = visible[index] if index < len(visible) and visible[index] else index
    # Compute capability 8.0 is the first with bfloat16, which the CPU's kernels have.
    return SimpleNamespace(
        name=NAME,
        uuid=f"simulated-{number}",
        major=8,
        minor=0,
        total_memory=accounts.size_of(index),
        multi_processor_count=os.cpu_count(),
    )


def _nothing(*args: object) -> None:
    pass


def _replace_runtime(count: int) -> None:
    def stream(index: int) -> Any:
        if index >= count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return _C._accelerator_getStream(index)

    runtime = {
        "init": _nothing,
        "getDeviceCount": lambda: count,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _C._accelerator_setDeviceIndex,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
        "getCurrentStream": lambda index: tuple(_identity(stream(index)).values()),
        "getCurrentRawStream": lambda index: stream(index).stream_id,
        "getDefaultStream": lambda index: (0, index, stream(index).device_type),
        "setStream": lambda **identity: _C._accelerator_setStream(torch.Stream(**identity)),
        "canDeviceAccessPeer": lambda device, peer: device != peer,
        "getArchFlags": lambda: "",
    }
    idle = ["sleep", "clearCublasWorkspaces", "ipc_collect"]
    idle += ["record_memory_history", "record_memory_history_legacy"]
    for name, function in (runtime | dict.fromkeys(idle, _nothing)).items():
        setattr(_C, f"_cuda_{name}", function)
    # torch.cuda bound or defined these when it was imported.
    _C._cuda_hasPrimaryContext = lambda index: True
    _cuda._exchange_device = _exchange_device
    # Dynamo needs these to be two separate functions.
    _cuda._maybe_exchange_device = lambda index: _exchange_device(index)
    _cuda._get_device_properties = _properties
    _cuda._device_count_nvml = lambda: -1
    _cuda._cached_device_count = None
    _cuda._queued_calls.clear()  # They check the hardware against torch's kernels.
    for module in (_cuda, _cuda.streams):
        module.Stream, module.Event = Stream, Event
    # cuDNN would be loaded and asked for its version.
    _C._has_cudnn = False
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    # TorchScript would compile CUDA source.
    getattr(_C, "_jit_override_can_fuse_on_gpu", _nothing)(False)


def _replace_storage_constructor() -> None:
    # torch.load and copy.deepcopy come this way, and it goes straight to CUDA's allocator.
    original: Any = torch.UntypedStorage.__new__

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda":
            return original(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    torch.UntypedStorage.__new__ = new  # type: ignore[method-assign]


def _replace_storage_resize(library: ctypes.CDLL) -> None:
    # FSDP frees and refills its parameters this way.
    original = torch.UntypedStorage.resize_
    library.devguard_simulator_resize.restype = ctypes.c_bool

    def resize_(self: Any, size: int) -> Any:
        if not self.is_cuda or not self.resizable():
            return original(self, size)
        arguments = ctypes.c_void_p(self._cdata), ctypes.c_size_t(size)
        if not _native.simulated.resize_(
            self, lambda: library.devguard_simulator_resize(*arguments)
        ):
            raise torch.OutOfMemoryError(f"The simulated GPU has no room for {size} bytes.")
        return self

    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign]


def _adopt_operators(library: ctypes.CDLL) -> None:
    library.devguard_simulator_adopt_operators.restype = ctypes.c_char_p
    if reason := library.devguard_simulator_adopt_operators():
        raise RuntimeError(f"the simulated GPU does not fit this torch: {os.fsdecode(reason)}")


def _let_autograd_finish() -> None:
    """A GPU's autograd thread may still need the GIL to free the last backward pass. If it gets
    it only while Python shuts down, torch aborts the process."""
    if _cuda.is_initialized():
        time.sleep(0.03)


def install(path: Path, count: int, sink: int) -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise RuntimeError("the real GPU is in use. Import devguard earlier to simulate one.")
    library = ctypes.PyDLL(str(path))
    library.devguard_simulator_install(count, ctypes.c_void_p(sink))
    _adopt_operators(library)
    accounts.install(library, count)
    _replace_runtime(count)
    _replace_storage_constructor()
    _replace_storage_resize(library)
    graphs.install(library)
    data_parallel.install()
    limits.install()
    processes.install()
    atexit.register(_let_autograd_finish)
    generators.install(library, count)

    load_library = torch.ops.load_library

    @functools.wraps(load_library)
    def load_and_adopt(path: str) -> None:
        load_library(path)  # type: ignore[no-untyped-call]
        _adopt_operators(library)

    torch.ops.load_library = load_and_adopt  # type: ignore[method-assign]
