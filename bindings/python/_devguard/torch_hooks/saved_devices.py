"""Remembers the devices that saved tensors were meant for. See meant_devices.py.

The files themselves say "cpu", so that they open without devguard. A storage is known by its size.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from _devguard import _native
from _devguard._native import Meant

_torch: Any = torch

Devices = dict[int, Meant]
_BEGAN = time.time_ns()
_by_file: dict[object, Devices] = {}
_of_open_file: ContextVar[Devices] = ContextVar("devices")
# For pickles and buffers, which cannot be told apart.
_doubtful_sizes: set[int] = set()


def noted(storage: Any, meant: Meant) -> Any:
    _native.note_meant_device(storage, meant)
    return storage


def _identity(file: Any) -> tuple[int, int, int, int] | None:
    """It lasts through a rename, and changes with a write. None if this is no file on a disk."""
    try:
        status = os.stat(file if isinstance(file, str | os.PathLike) else file.fileno())
    except (AttributeError, OSError, ValueError):
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def _using(devices: Devices) -> Iterator[None]:
    token = _of_open_file.set(devices)
    try:
        yield
    finally:
        _of_open_file.reset(token)


def _follow_saving(save: Callable[..., None], location_tag: Callable[[Any], str]) -> None:
    def tag(storage: Any) -> str:
        meant, size = _native.meant_device(storage), storage.nbytes()
        devices = _of_open_file.get({})
        if devices.setdefault(size, meant) != meant:
            devices[size] = Meant.UNKNOWN
        if meant != Meant.CPU:
            _doubtful_sizes.add(size)
        return location_tag(storage)

    @functools.wraps(save)
    def save_and_note(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        # An open file may be added to.
        devices = {} if isinstance(f, str | os.PathLike) else _by_file.get(_identity(f), {})
        with _using(devices):
            save(obj, f, *args, **kwargs)
        if identity := _identity(f):
            _by_file[identity] = devices

    _torch.serialization.location_tag = tag
    _torch.save = _torch.serialization.save = save_and_note


def _follow_loading(load: Callable[..., object], get_restorer: Callable[[Any], Any]) -> None:
    def restorer(map_location: Any) -> Any:
        if (meant := _native.meaning_of_device(map_location)) is not None:
            return lambda storage, location: noted(storage, meant)
        if isinstance(map_location, str | bytes | torch.device):
            return get_restorer(map_location)
        as_saved = get_restorer(None if callable(map_location) else map_location)
        # As in {"cuda:0": "cpu"}.
        leaves_gpu = isinstance(map_location, dict) and str(map_location.get("cuda:0")) == "cpu"

        def restore(storage: Any, location: str) -> Any:
            if callable(map_location) and (chosen := map_location(storage, location)) is not None:
                return chosen
            if location == "cpu" and not leaves_gpu and storage.nbytes() in _doubtful_sizes:
                noted(storage, _of_open_file.get({}).get(storage.nbytes(), Meant.UNKNOWN))
            return as_saved(storage, location)

        return restore

    @functools.wraps(load)
    def load_and_note(f: Any, *args: Any, **kwargs: Any) -> object:
        identity = _identity(f)
        is_older = identity is not None and identity[-1] < _BEGAN
        unlisted = dict.fromkeys(_doubtful_sizes, Meant.CPU) if is_older else {}
        with _using(_by_file.get(identity, unlisted)):
            return load(f, *args, **kwargs)

    _torch.serialization._get_restore_location = restorer
    _torch.load = _torch.serialization.load = load_and_note


def follow() -> None:
    _follow_saving(_torch.save, _torch.serialization.location_tag)
    _follow_loading(_torch.load, _torch.serialization._get_restore_location)
