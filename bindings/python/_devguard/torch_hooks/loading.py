"""Sees `torch.load` ask for a GPU that is not there. That happens in Python, not in libtorch."""

import math
from collections.abc import Callable
from typing import Any

import torch

from _devguard import _native

# torch's own handler has priority 20, and it cannot sort two handlers that have the same.
_BEFORE_CUDA: Any = math.nextafter(20, 0)

# Gets each storage that a repair has loaded elsewhere, and returns it. See adapters/no_gpu.py.
adopt: Callable[[Any], Any] = lambda storage: storage  # noqa: E731


def is_one_of_several_ranks() -> bool:
    distributed = torch.distributed
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    )


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    index = torch.device(location).index or 0
    if torch.cuda.is_available() and index < torch.cuda.device_count():
        return None
    serialization: Any = torch.serialization
    return _native.missing_checkpoint_device(
        location,
        lambda: serialization._deserialize("cuda", storage, location),
        lambda device: adopt(serialization.default_restore_location(storage, device)),
        storage.nbytes(),
    )


def watch() -> None:
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _restore)
