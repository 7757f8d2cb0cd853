"""cuDF frames, series and indexes that reach host-only code. cuML returns these and CuPy arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from _devguard.adapters import incidents
from _devguard.adapters.cupy_arrays import host_copy


def _to_numpy(frame: Any, dtype: Any = None, copy: bool | None = None) -> Any:
    return host_copy(frame.to_numpy, dtype, copy)


def _to_arrow(frame: Any, type: Any = None) -> Any:
    return frame.to_arrow() if type is None else frame.to_arrow().cast(type)


def _to_iterator(frame: Any) -> Any:
    return iter(frame.to_pandas())


# The module, the class and its method that only raises, the explicit form, and the repair.
_ENTRY_POINTS: list[tuple[str, str, str, str, Callable[..., Any]]] = [
    ("cudf.core.frame", "Frame", "__array__", "to_numpy", _to_numpy),
    ("cudf.core.frame", "Frame", "__arrow_array__", "to_arrow", _to_arrow),
    ("cudf.core.mixins.notiterable", "NotIterable", "__iter__", "to_pandas", _to_iterator),
]


def _guarded(original: Any, explicit: str, convert: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except TypeError as refusal:
            error = refusal
        if kwargs.get("copy") is False:
            raise error
        message = f"A cuDF {type(self).__name__} is on the GPU, but this reads host memory."
        explain = incidents.converted(message, self, f"{{}}.{explicit}()")
        attempt = functools.partial(convert, self, *args, **kwargs)
        return incidents.repair("host-read", error, explain, attempt, "Copied to the host.")

    return method


def watch() -> None:
    for module, class_name, name, explicit, convert in _ENTRY_POINTS:
        owner = getattr(sys.modules[module], class_name)
        setattr(owner, name, _guarded(getattr(owner, name), explicit, convert))
