"""Attributes that a hook computes before each call of their module, as weight_norm does.

Between calls they go stale, and a repair must not upload them as if they were current.
"""

import functools
import weakref
from typing import Any

from torch import nn

from _devguard import _native
from _devguard.objects.values import fields, is_tensor, registered, same_memory
from _devguard.torch_internals import BUFFERS, PARAMETERS

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def derived_attributes(module: nn.Module) -> dict[str, Any]:
    if not fields(module).get("_forward_pre_hooks"):
        return {}
    # weight_norm, spectral_norm and pruning name the sources weight_g, weight_orig and so on.
    sources = [*registered(module, PARAMETERS), *registered(module, BUFFERS)]
    return {
        name: value
        for name, value in fields(module).items()
        if is_tensor(value)
        and (value.grad_fn is not None or any(source.startswith(f"{name}_") for source in sources))
    }


def is_derived(tensor: object) -> bool:
    """Whether a hook computes it before each call of its module, as weight_norm does.

    A quick test for the repeats of a repair, which do not search the running frames.
    """
    modules = (reference() for reference in _modules.valuerefs())
    values = (v for m in modules if m is not None for v in derived_attributes(m).values())
    return any(same_memory(value, tensor) for value in values)


def watch() -> None:
    register = nn.Module.register_forward_pre_hook

    @functools.wraps(register)
    def remember(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        handle = register(self, *args, **kwargs)
        if any(map(is_tensor, fields(self).values())):
            _modules[id(self)] = self
            _native.note_derived_attributes()
        return handle

    nn.Module.register_forward_pre_hook = remember  # type: ignore[method-assign]
