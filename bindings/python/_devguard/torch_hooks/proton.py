"""Hands CUPTI over to Triton's profiler, which brings a copy of CUPTI of its own."""

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from _devguard import _native, locks

_LIBRARY = "libcupti.so"
_FOLDER_VARIABLE = "TRITON_CUPTI_LIB_PATH"
_starting = locks.Lock()  # All threads share the variable.


@contextlib.contextmanager
def _offered(cupti: str) -> Iterator[str]:
    """A folder in which Proton finds this copy. Child processes do not inherit it."""
    before = os.environ.get(_FOLDER_VARIABLE)
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.path.abspath(cupti), os.path.join(folder, _LIBRARY))
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            yield folder
        finally:
            del os.environ[_FOLDER_VARIABLE]
            if before is not None:
                os.environ[_FOLDER_VARIABLE] = before


def _start(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _starting.held():
        _native.leave_cupti_for_good("Proton")
        # The driver serves only the first copy of CUPTI that the process has used.
        cupti = os.fsdecode(_native.used_cupti_path())
        if not cupti:
            return start(*args, **kwargs)
        with _offered(cupti) as folder:
            # Before Triton 3.6, the folder is the last argument.
            if args and os.path.exists(f"{args[-1]}/{_LIBRARY}"):
                args = (*args[:-1], folder)
            return start(*args, **kwargs)


def step_aside() -> None:
    proton = sys.modules["triton._C.libproton"].proton
    proton.start = functools.partial(_start, proton.start)
