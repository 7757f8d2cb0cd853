"""Sees Python code reach for CUDA or CUPTI itself, which no library's import slots show."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from _devguard import _native, import_watch, library_loads


def _preceded_by(notice: Callable[[], None], function: Callable[..., Any]) -> Callable[..., Any]:
    is_finalizing = sys.is_finalizing

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_finalizing():
            notice()
        return function(*args, **kwargs)

    return call


def _on_ctypes_lookup(name: str) -> None:
    if name.startswith("cuptiSubscribe"):
        # torch's newer collector is one such tool.
        _native.leave_cupti_for_good("a profiler written in Python")
    elif _native.matters_to_ledger(name):
        _native.note_library_beyond_slots("ctypes")


def _watch_cffi() -> None:
    interface = sys.modules["cffi.api"].FFI
    declare = interface.cdef

    @functools.wraps(declare)
    def declare_noting(self: object, csource: str, *args: Any, **kwargs: Any) -> None:
        declare(self, csource, *args, **kwargs)
        if any(map(_native.matters_to_ledger, re.findall(r"\w+", csource, re.ASCII))):
            _native.note_library_beyond_slots("cffi")

    interface.cdef = declare_noting


def _watch_bindings(module_name: str) -> None:
    """torch imports them, so only a call shows that the program uses them."""
    names = vars(sys.modules[module_name])
    notice = functools.partial(_native.note_library_beyond_slots, "cuda.bindings")
    for name in filter(_native.matters_to_ledger, list(names)):
        if callable(names[name]) and not isinstance(names[name], type):
            names[name] = _preceded_by(notice, names[name])


def _step_aside_for_proton() -> None:
    from _devguard.torch_hooks import proton

    proton.step_aside()


def watch() -> None:
    library_loads.lookup_listeners.append(_on_ctypes_lookup)
    for name in list(library_loads.cuda_functions):
        _on_ctypes_lookup(name)
    import_watch.after("cffi.api", _watch_cffi)
    for name in "cuda.bindings.driver", "cuda.bindings.runtime":
        import_watch.after(name, functools.partial(_watch_bindings, name))
    import_watch.after("triton._C.libproton", _step_aside_for_proton)
