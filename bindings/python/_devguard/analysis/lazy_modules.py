"""Lazy modules that have drawn their first weights on the CPU, in a call with GPU inputs.

Had they been moved, they would have drawn from the GPU's random stream.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from _devguard.analysis.objects import is_gpu_tensor, members

_drawn: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def has_drawn_on_host(module: nn.Module) -> bool:
    return id(module) in _drawn


def watch() -> None:
    initialize = LazyModuleMixin._infer_parameters

    @functools.wraps(initialize)
    def watched(self: Any, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        before = torch.default_generator.get_state().tolist()
        initialize(self, module, args, kwargs)
        inputs = [*members(args).values(), *members(kwargs).values()]
        has_drawn = before != torch.default_generator.get_state().tolist()
        if has_drawn and any(map(is_gpu_tensor, inputs)):
            _drawn[id(module)] = module

    LazyModuleMixin._infer_parameters = watched  # type: ignore[method-assign]
