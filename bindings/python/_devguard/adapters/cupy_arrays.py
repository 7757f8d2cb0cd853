"""CuPy arrays that reach numpy or torch, and numpy arrays that reach CuPy.

Every hook acts only once the library has raised.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from _devguard import _native, import_watch
from _devguard.adapters import incidents

# Python functions that refuse a numpy operand. Operators and ufuncs are hooked in C.
_FUNCTIONS = ["concatenate", "stack", "vstack", "hstack", "dot", "tensordot", "outer", "where"]
_KERNEL_MODULES = ["cupyx.scipy.ndimage", "cupyx.scipy.signal"]
_OUTPUTS = ["out", "output", "distances", "indices"]
_REFUSES_NUMPY = re.compile(r"numpy\.ndarray|cupy\.ndarray")


def host_copy(fetch: Callable[[], Any], dtype: Any, copy: bool | None) -> Any:
    """What __array__ returns. A caller that did not ask for a copy may mean to write through it."""
    array = fetch()
    if dtype is not None and array.dtype != dtype:
        return array.astype(dtype)
    array.flags.writeable = bool(copy)
    return array


def _guard_array_protocol(array_type: Any) -> None:
    original = array_type.__array__

    def __array__(self: Any, dtype: Any = None, copy: bool | None = None) -> Any:
        try:
            return original(self, dtype)
        except TypeError as refusal:
            error = refusal
        if copy is False:
            raise error
        message = (
            f"A CuPy array ({self.dtype}{list(self.shape)}) is on the GPU, but numpy can only "
            "read host memory."
        )
        explain = incidents.converted(message, self, "{}.get()")
        attempt = functools.partial(host_copy, self.get, dtype, copy)
        return incidents.repair(
            "host-read", error, explain, attempt, "Copied to the host.", self.nbytes
        )

    array_type.__array__ = __array__


def _spelling(statement: Any) -> str:
    names = statement.frame.variables().items() if statement else ()
    return next((name for name, value in names if value is sys.modules["cupy"]), "cupy")


def _rescue_operands(
    error: TypeError, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    cupy, numpy = sys.modules["cupy"], sys.modules["numpy"]
    inputs = getattr(function, "nin", len(args))
    strays: list[Any] = []

    def moved(value: Any, move: Callable[[Any], Any]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(moved(item, move) for item in value)
        return move(value) if type(value) is numpy.ndarray else value

    moved([*args[inputs:], kwargs.get("out")], strays.append)
    written = bool(strays)
    moved(args[:inputs], strays.append)
    if not strays:
        raise error
    stray = strays[0]
    message = (
        f"CuPy computes on the GPU, but a numpy array ({stray.dtype}{list(stray.shape)}) is "
        "on the host."
    )

    def explain(statement: Any) -> Any:
        return incidents.converted(message, stray, _spelling(statement) + ".asarray({})")(statement)

    if written:
        incidents.annotate("mixed-devices", error, explain, obstacle="write")
        raise error

    def attempt() -> Any:
        return function(*moved(args[:inputs], cupy.asarray), *args[inputs:], **kwargs)

    size = sum(array.nbytes for array in strays)
    return incidents.repair("mixed-devices", error, explain, attempt, "Migrated to the GPU.", size)


def _rescue_kernel(error: TypeError, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """For cupyx.scipy, whose functions may take an array to write to at any position."""
    if not _REFUSES_NUMPY.search(str(error)):
        raise error
    signature = inspect.signature(function)
    given = signature.bind(*args, **kwargs).arguments
    # A second run would read what the first may already have written.
    if any(hasattr(given.get(n), "shape") and type(given[n]) is not type for n in _OUTPUTS):
        raise error

    def run(*values: Any) -> Any:
        bound = inspect.BoundArguments(signature, dict(zip(given, values, strict=True)))
        return function(*bound.args, **bound.kwargs)

    return _rescue_operands(error, run, list(given.values()), {})


def _guard(module: str, name: str, rescue: Callable[..., Any]) -> None:
    function = getattr(sys.modules[module], name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError as refusal:
            error = refusal
        if hasattr(error, "__notes__"):
            raise error
        return rescue(error, function, list(args), kwargs)

    call.__module__ = module  # pickle looks the function up by this name.
    setattr(sys.modules[module], name, call)


def _guard_kernels(module: str) -> None:
    for name, value in list(vars(sys.modules[module]).items()):
        if inspect.isfunction(value) and not name.startswith("_"):
            _guard(module, name, _rescue_kernel)


def _rescue_from_numpy(error: TypeError, _: object, args: list[Any], kwargs: object) -> Any:
    value = args[0] if len(args) == 1 else None
    package = type(value).__module__.partition(".")[0]
    if package not in ("cupy", "cudf"):
        raise error
    is_frame = package == "cudf"
    message = (
        f"torch.from_numpy() takes host arrays, but this {type(value).__name__} is on the "
        "GPU.\ntorch can share its memory there."
    )

    def explain(statement: Any) -> Any:
        from _devguard.source import edits, index

        if not (given := statement and index.first_argument(statement.focus, "from_numpy")):
            return edits.Cure(message=f"{message} Use torch.from_dlpack().")
        patch = edits.rename(statement.source, statement.focus, "from_dlpack")
        patch += edits.append(statement.source, given, ".to_cupy()") * is_frame
        return edits.Cure(message=message, patches=[patch])

    def attempt() -> Any:
        array: Any = value
        return sys.modules["torch"].from_dlpack(array.to_cupy() if is_frame else array)

    return incidents.repair(
        "host-read", error, explain, attempt, "Shared with torch on the GPU, with no copy."
    )


def watch() -> None:
    cupy = sys.modules["cupy"]
    _guard_array_protocol(cupy.ndarray)
    for kernel_type in (cupy.ufunc, cupy.ElementwiseKernel):
        _native.on_type_error(kernel_type, _rescue_operands)
    for name in _FUNCTIONS:
        _guard("cupy", name, _rescue_operands)
    for module in _KERNEL_MODULES:
        import_watch.after(module, functools.partial(_guard_kernels, module))
    import_watch.after(
        "torch", lambda: _native.on_type_error(sys.modules["torch"].from_numpy, _rescue_from_numpy)
    )
