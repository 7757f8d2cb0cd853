"""The simulated GPUs' random generators, as Python sees them."""

import ctypes
from typing import Any

import torch

from _devguard import _native, torch_versions


def _replace_constructor(library: ctypes.CDLL) -> None:
    def new(cls: type, device: Any = "cpu") -> object:
        device = torch.device("cpu" if device is None else device)
        if device.type != "cuda":
            return original(cls, device)
        generator = original(cls, "cpu")
        # The handle is the first field after the object's head.
        handle = ctypes.c_void_p(id(generator) + object.__basicsize__)
        gpu = -1 if device.index is None else device.index
        library.devguard_simulator_replace_generator(handle, gpu)
        return generator

    original = _native.replace_generator_new(
        torch.Generator, lambda cls, args, kwargs: new(cls, *args, **(kwargs or {}))
    )


def install(library: ctypes.CDLL, count: int) -> None:
    if not torch_versions.generators_come_from_hooks():
        _replace_constructor(library)
    defaults: Any = tuple(torch.Generator(f"cuda:{index}") for index in range(count))
    for generator in defaults:
        library.devguard_simulator_set_default_generator(ctypes.c_void_p(generator._cdata))
    torch.cuda.default_generators = defaults
