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


# The method that only raises, the explicit form, the repair, and public classes that have it.
# Releases differ in which base class defines it, and in whether RangeIndex has its own.
_ENTRY_POINTS: list[tuple[str, str, Callable[..., Any], list[str]]] = [
    ("__array__", "to_numpy", _to_numpy, ["Series", "RangeIndex"]),
    ("__arrow_array__", "to_arrow", _to_arrow, ["Series"]),
    ("__iter__", "to_pandas", _to_iterator, ["Series"]),
]


def _guarded(original: Any, explicit: str, convert: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, *args, **kwargs)
        except TypeError as refusal:
            error = refusal
        # Accessors such as `series.str` refuse too, and have no host form.
        if kwargs.get("copy") is False or not hasattr(type(self), explicit):
            raise error
        message = f"A cuDF {type(self).__name__} is on the GPU, but this reads host memory."
        explain = incidents.converted(message, self, f"{{}}.{explicit}()")
        attempt = functools.partial(convert, self, *args, **kwargs)
        return incidents.repair("host-read", error, explain, attempt, "Copied to the host.")

    return method


def _definer(class_name: str, method: str) -> type | None:
    bases = getattr(getattr(sys.modules["cudf"], class_name, None), "__mro__", ())
    return next((base for base in bases if method in vars(base)), None)


def watch() -> None:
    missing = []
    for name, explicit, convert, classes in _ENTRY_POINTS:
        owners = {_definer(class_name, name) for class_name in classes}
        for owner in filter(None, owners):
            setattr(owner, name, _guarded(getattr(owner, name), explicit, convert))
        if None in owners:
            missing.append(name)
    if missing:
        raise LookupError(f"this release lacks {', '.join(missing)}")
