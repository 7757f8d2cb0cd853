"""Follows the device that a tensor was meant for, where torch would lose it in Python.

See bindings/repair/meant_devices.h. None of this runs before the CPU stands in for a GPU.
"""

import copy
import linecache
import re
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakSet

import torch

from _devguard import _native, import_watch
from _devguard._native import Meant
from _devguard.errors import DeviceError
from _devguard.source.index import is_editable

_torch: Any = torch

# A node of a script's graph ends in a comment with its file, line and column.
_DEVICE_NODE = re.compile(
    r"= (?:prim::(?:is_cuda|is_cpu|type)|aten::(?:cpu|get_device|(?P<to>to)))\(.*"
    r" # (?P<file>.*):(?P<line>\d+):\d+$",
    re.MULTILINE,
)
_checked_scripts: WeakSet[object] = WeakSet()

# Files say "cpu", so that they open without devguard. These sizes may have been a GPU's.
_saved_sizes: set[int] = set()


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


def _noted(storage: Any, meant: Meant) -> Any:
    _native.note_meant_device(storage, meant)
    return storage


def _follow_files() -> None:
    serialization = _torch.serialization
    location_tag, get_restorer = serialization.location_tag, serialization._get_restore_location

    def tag(storage: Any) -> Any:
        if _native.meant_device(storage) != Meant.CPU:
            _saved_sizes.add(storage.nbytes())
        return location_tag(storage)

    def restorer(map_location: Any) -> Any:
        if (meant := _native.meaning_of_device(map_location)) is not None:
            return lambda storage, location: _noted(storage, meant)
        if isinstance(map_location, str | bytes | torch.device):
            return get_restorer(map_location)
        choose = map_location if callable(map_location) else lambda storage, location: None
        by_location = get_restorer(None if callable(map_location) else map_location)

        def restore(storage: Any, location: str) -> Any:
            if (chosen := choose(storage, location)) is not None:
                return chosen
            if location == "cpu" and storage.nbytes() in _saved_sizes:
                _noted(storage, Meant.UNKNOWN)
            return by_location(storage, location)

        return restore

    serialization.location_tag, serialization._get_restore_location = tag, restorer


def _receive(rebuild: Callable[..., object], arguments: tuple[object, ...], meant: Meant) -> Any:
    return _noted(rebuild(*arguments), meant)


def _send(storage: Any) -> Any:
    reduced = _torch.multiprocessing.reductions.reduce_storage(storage)
    meant = _native.meant_device(storage)
    return reduced if meant == Meant.CPU else (_receive, (*reduced, meant))


def follow() -> None:
    _follow_files()
    ForkingPickler.register(torch.UntypedStorage, _send)
    # A lent device is known by its identity.
    copy._deepcopy_dispatch[torch.device] = lambda device, memo: device  # type: ignore[attr-defined]
    # Compiled code would take the CPU's branches, and leave out the copies of moves.
    import_watch.after("torch._dynamo", lambda: _torch.compiler.set_stance("force_eager"))
