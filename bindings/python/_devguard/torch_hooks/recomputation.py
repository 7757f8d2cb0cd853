"""Keeps a repair from making a checkpoint's recomputation differ from its forward pass.

torch.utils.checkpoint saves the random state of the GPUs that its inputs are on. If a repair runs
the function on any other GPU, dropout would draw another mask in the recomputation,
and the gradient would be silently wrong.
"""

import functools
import sys
import weakref
from typing import Any

import torch

from _devguard import _native, import_watch


class _Devices(list[int]):
    """A checkpoint holds this list for as long as it may recompute."""

    unsaved: tuple[list[torch.Tensor], dict[int, torch.Tensor]] | None = None


_checkpoints: weakref.WeakValueDictionary[int, _Devices] = weakref.WeakValueDictionary()


def is_pending() -> bool:
    """Whether some function may be run again, and expects its state to be where it was."""
    return bool(_checkpoints)


def save_gpu_random_state() -> None:
    """Called after a repair. A program that needs none keeps torch's own behaviour."""
    for reference in _checkpoints.valuerefs():
        if (devices := reference()) is not None and devices.unsaved:
            (states, others), devices.unsaved = devices.unsaved, None
            states += others.values()
            devices += others.keys()


def _states_of_other_gpus(saved: list[int]) -> dict[int, torch.Tensor]:
    cuda: Any = torch.cuda
    if not cuda.is_initialized() or cuda.is_current_stream_capturing():
        return {}
    # Restoring the state of a GPU that is not in use would start a context on it.
    others = (gpu for gpu in range(cuda.device_count()) if gpu not in saved)
    return {gpu: cuda.get_rng_state(gpu) for gpu in others if torch._C._cuda_hasPrimaryContext(gpu)}


def _watch_checkpoints() -> None:
    module: Any = sys.modules["torch.utils.checkpoint"]
    get_device_states = module.get_device_states

    @functools.wraps(get_device_states)
    def watched(*args: object) -> tuple[list[int], list[torch.Tensor]]:
        found, states = get_device_states(*args)
        devices = _Devices(found)
        _checkpoints[id(devices)] = devices
        is_cuda = module.DefaultDeviceType.get_device_type() == "cuda"
        if is_cuda and (others := _states_of_other_gpus(found)):
            devices.unsaved = states, others
            _native.note_checkpoint_without_rng()
        return devices, states

    module.get_device_states = watched


def watch() -> None:
    import_watch.after("torch.utils.checkpoint", _watch_checkpoints)
