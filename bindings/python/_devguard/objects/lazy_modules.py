"""Lazy modules that have drawn their first weights on the CPU, in a call with GPU inputs.

Had they been moved, they would have drawn from the GPU's random stream.
"""

import ctypes
import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from _devguard.objects.values import is_gpu_tensor, members, registered
from _devguard.torch_internals import PARAMETERS

_drawn: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def has_drawn_on_host(module: nn.Module) -> bool:
    return id(module) in _drawn


def _random_state() -> bytes:
    # Read without an operator, which a dispatch mode would see.
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def watch() -> None:
    initialize = LazyModuleMixin._infer_parameters

    @functools.wraps(initialize)
    def watched(self: Any, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        inputs = [*members(args).values(), *members(kwargs).values()]
        is_stray = any(map(is_gpu_tensor, inputs)) and any(
            nn.parameter.is_lazy(tensor) and tensor.is_cpu
            for tensor in registered(module, PARAMETERS).values()
        )
        before = _random_state() if is_stray else b""
        initialize(self, module, args, kwargs)
        if is_stray and before != _random_state():
            _drawn[id(module)] = module

    LazyModuleMixin._infer_parameters = watched  # type: ignore[method-assign]
