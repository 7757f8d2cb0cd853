"""Measures the peak of a block for budget(memory=).

torch keeps one peak, which has to be reset for that. The program's own calls still get the peak
that they would have got without the reset.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

_Statistics = dict[str, Any]

_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_RESETTERS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")

_originals: dict[str, Callable[[int], Any]] = {}
_before_reset: dict[int, _Statistics] = {}  # By GPU.
_open: list["PeakWatch"] = []


def _with_peaks(statistics: _Statistics, earlier: _Statistics) -> _Statistics:
    for key in statistics.keys() & earlier.keys():
        if key == "peak":
            statistics[key] = max(statistics[key], earlier[key])
        elif isinstance(statistics[key], dict):
            _with_peaks(statistics[key], earlier[key])
    return statistics


def _read(name: str, gpu: int) -> _Statistics:
    return _with_peaks(_originals[name](gpu), _before_reset.get(gpu, {}))


def _reset(name: str, gpu: int) -> None:
    for watch in _open:
        watch.catch_up()
    _before_reset.pop(gpu, None)
    _originals[name](gpu)


def _gpus() -> range:
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return range(0)
    for names, wrapper in (_READERS, _read), (_RESETTERS, _reset):
        for name in names:
            if name not in _originals and hasattr(torch._C, name):
                _originals[name] = getattr(torch._C, name)
                setattr(torch._C, name, functools.partial(wrapper, name))
    return range(torch.cuda.device_count())


def _allocated(gpu: int, moment: str) -> int:
    return int(_originals[_READERS[0]](gpu)["allocated_bytes"]["all"][moment])


def _keeps_statistics() -> bool:
    """A pluggable allocator does not. It can be plugged in until CUDA starts."""
    try:
        for gpu in _gpus()[:1]:
            _allocated(gpu, "current")
    except RuntimeError:
        return False
    return True


class PeakWatch:
    def __init__(self) -> None:
        self._start: dict[int, int] = {}
        self._rise = 0
        for gpu in _gpus() if _keeps_statistics() else ():
            self._start[gpu] = _allocated(gpu, "current")
            if _allocated(gpu, "peak") > self._start[gpu]:
                hidden = _read(_READERS[0], gpu)
                _reset(_RESETTERS[0], gpu)
                _before_reset[gpu] = hidden
        _open.append(self)

    def catch_up(self) -> None:
        for gpu in _gpus():
            self._rise = max(self._rise, _allocated(gpu, "peak") - self._start.get(gpu, 0))

    def stop(self) -> int | None:
        """How far any one GPU has risen above its level at the start. None if that is unknown."""
        _open.remove(self)
        if not _keeps_statistics():
            return None
        self.catch_up()
        return self._rise
