"""Keeps a repair from making a checkpoint's recomputation differ from its forward pass.

torch.utils.checkpoint saves the random state of the GPUs that its inputs are on. If the inputs were
left on the CPU and a repair runs the function on a GPU, dropout would draw another mask in the
recomputation, and the gradient would be silently wrong.
"""

import functools
import sys
import weakref
from typing import Any

import torch

from _devguard import _native, import_watch


class _Devices(list[int]):
    """A checkpoint holds this list for as long as it may recompute."""

    unsaved: tuple[list[torch.Tensor], int, torch.Tensor] | None = None


_checkpoints: weakref.WeakValueDictionary[int, _Devices] = weakref.WeakValueDictionary()


def is_pending() -> bool:
    """Whether some function may be run again, and expects its state to be where it was."""
    return bool(_checkpoints)


def save_gpu_random_state() -> None:
    """Called after a repair. A program that needs none keeps torch's own behaviour."""
    for reference in _checkpoints.valuerefs():
        if (devices := reference()) is not None and devices.unsaved:
            (states, device, state), devices.unsaved = devices.unsaved, None
            states.append(state)
            devices.append(device)


def _watch_checkpoints() -> None:
    module: Any = sys.modules["torch.utils.checkpoint"]
    get_device_states = module.get_device_states
    cuda: Any = torch.cuda

    @functools.wraps(get_device_states)
    def watched(*args: object) -> tuple[list[int], list[torch.Tensor]]:
        found, states = get_device_states(*args)
        devices = _Devices(found)
        _checkpoints[id(devices)] = devices
        lacks_gpu = not found and module.DefaultDeviceType.get_device_type() == "cuda"
        if lacks_gpu and cuda.is_initialized() and not cuda.is_current_stream_capturing():
            devices.unsaved = states, cuda.current_device(), cuda.get_rng_state()
            _native.note_checkpoint_without_rng()
        return devices, states

    module.get_device_states = watched


def watch() -> None:
    import_watch.after("torch.utils.checkpoint", _watch_checkpoints)
