"""Follows the device that a tensor was meant for, where torch would lose it in Python.

See bindings/repair/meant_devices.h. None of this runs before the CPU stands in for a GPU.
"""

import copy
import functools
import itertools
import linecache
import re
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._pytree import tree_map_only

from _devguard import _native, import_watch
from _devguard._native import Meant
from _devguard.errors import DeviceError
from _devguard.source.index import is_editable
from _devguard.torch_hooks import saved_devices

_torch: Any = torch

# A node of a script's graph ends in a comment with its file, line and column.
_DEVICE_NODE = re.compile(
    r"= (?:prim::(?:is_cuda|is_cpu|type)|aten::(?:cpu|get_device|(?P<to>to)))\(.*"
    r" # (?P<file>.*):(?P<line>\d+):\d+$",
    re.MULTILINE,
)
_checked_scripts: WeakSet[object] = WeakSet()


def tensor_inside(tensor: Any) -> Any:
    if _torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return _torch._C._functorch.get_unwrapped(tensor)
    if tensor.layout in (torch.strided, _torch._mkldnn):
        return None
    return tensor._values() if tensor.is_sparse else tensor.detach().values()


def check_script(script: Any) -> None:
    """Raises if the program's own TorchScript asks for a device, or moves a tensor to the CPU."""
    if script in _checked_scripts:
        return
    for node in _DEVICE_NODE.finditer(str(script.inlined_graph)):
        file, line = node["file"], int(node["line"])
        if is_editable(file) and (not node["to"] or "cpu" in linecache.getline(file, line)):
            raise DeviceError(
                f"devguard has refused a call of TorchScript, in which {file}:{line} depends on "
                "the device of a tensor. The CPU stands in for a missing GPU, and a script cannot "
                "be told so. Set PYTORCH_JIT=0 to run it as Python."
            )
    _checked_scripts.add(script)


def _receive(rebuild: Callable[..., object], arguments: tuple[object, ...], meant: Meant) -> Any:
    return saved_devices.noted(rebuild(*arguments), meant)


def _send(storage: Any) -> Any:
    reduced = _torch.multiprocessing.reductions.reduce_storage(storage)
    meant = _native.meant_device(storage)
    return reduced if meant == Meant.CPU else (_receive, (*reduced, meant))


def _follow_data_parallel() -> None:
    """With a GPU it moves its inputs there. Without one, it passes them on as they are."""
    forward = _torch.nn.DataParallel.forward

    @functools.wraps(forward)
    def move_and_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = next(itertools.chain(self.parameters(), self.buffers()), None)
        if state is not None and _native.meaning_of_device(state.device) is not None:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(state.device), (args, kwargs))
        return forward(self, *args, **kwargs)

    _torch.nn.DataParallel.forward = move_and_forward


def follow() -> None:
    saved_devices.follow()
    _follow_data_parallel()
    ForkingPickler.register(torch.UntypedStorage, _send)
    # A lent device is known by its identity.
    copy._deepcopy_dispatch[torch.device] = lambda device, memo: device  # type: ignore[attr-defined]
    # Compiled code would take the CPU's branches, and leave out the copies of moves.
    import_watch.after("torch._dynamo", lambda: _torch.compiler.set_stance("force_eager"))
