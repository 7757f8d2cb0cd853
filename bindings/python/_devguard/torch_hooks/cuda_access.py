"""Sees Python code reach for CUDA or CUPTI itself, which no library's import slots show."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from _devguard import _native, import_watch


def _preceded_by(notice: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_finalizing():
            notice()
        return function(*args, **kwargs)

    return call


def _watch_ctypes() -> None:
    # A __del__ may look a function up at exit, when this module's globals are gone.
    look_up, is_finalizing = ctypes.CDLL.__getitem__, sys.is_finalizing

    @functools.wraps(look_up)
    def look_up_noting(self: ctypes.CDLL, name_or_ordinal: str) -> Any:
        function = look_up(self, name_or_ordinal)
        if is_finalizing() or not isinstance(name_or_ordinal, str):
            return function
        if name_or_ordinal.startswith("cuptiSubscribe"):
            # torch's newer collector is one such tool.
            _native.leave_cupti_for_good("a profiler written in Python")
        elif _native.matters_to_ledger(name_or_ordinal):
            _native.note_library_beyond_slots("ctypes")
        return function

    ctypes.CDLL.__getitem__ = look_up_noting  # type: ignore[method-assign]


def _watch_bindings(module_name: str) -> None:
    """torch imports them, so only a call shows that the program uses them."""
    names = vars(sys.modules[module_name])
    notice = functools.partial(_native.note_library_beyond_slots, "cuda.bindings")
    for name in filter(_native.matters_to_ledger, list(names)):
        if callable(names[name]) and not isinstance(names[name], type):
            names[name] = _preceded_by(notice, names[name])


def _step_aside_for_proton() -> None:
    proton = sys.modules["triton._C.libproton"].proton
    notice = functools.partial(_native.leave_cupti_for_good, "Proton")
    proton.start = _preceded_by(notice, proton.start)


def watch() -> None:
    _watch_ctypes()
    for name in "cuda.bindings.driver", "cuda.bindings.runtime":
        import_watch.after(name, functools.partial(_watch_bindings, name))
    import_watch.after("triton._C.libproton", _step_aside_for_proton)
