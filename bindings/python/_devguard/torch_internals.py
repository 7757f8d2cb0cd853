"""The private names of torch that more than one module needs."""

import sys
from collections.abc import Callable
from typing import Any

# The dicts in which a module keeps what is registered with it.
PARAMETERS = "_parameters"
BUFFERS = "_buffers"
MODULES = "_modules"
MODULE_MOVER = "_apply"  # The method behind Module.to().

_CUDA_START = "_lazy_init"


def cuda_start() -> Callable[[], None]:
    """The function that torch calls before each first use of a GPU."""
    start: Callable[[], None] = getattr(sys.modules["torch"].cuda, _CUDA_START)
    return start


def replace_cuda_start(start: Callable[[], None]) -> None:
    setattr(sys.modules["torch"].cuda, _CUDA_START, start)


def is_replica(module: object) -> bool:
    """Whether DataParallel has made this copy of a module for one of its GPUs."""
    return "_is_replica" in vars(module)


def base_of(tensor: Any) -> Any:
    """The tensor itself, unless it is a view."""
    return tensor._base if is_view(tensor) else tensor


def is_view(tensor: Any) -> bool:
    return bool(tensor._is_view())
