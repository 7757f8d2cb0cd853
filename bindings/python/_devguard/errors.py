"""The exceptions and the warning that users see."""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType

from _devguard import paths


def printable(text: str) -> str:
    """Without the control characters that source lines and names may hold."""
    from _devguard import _native  # Not at the top, since `make wheel` runs this file unbuilt.

    masked = _native.printable(text.encode(errors="surrogatepass"))
    return masked.decode(errors="surrogatepass")


class _PrintableError(Exception):
    def __str__(self) -> str:
        return printable(super().__str__())


class DeviceError(_PrintableError, RuntimeError):
    """A fault for which the framework has no exception of its own."""

    __module__ = "devguard"


class OptionError(_PrintableError, ValueError):
    """An unknown option, or a value that cannot work."""

    __module__ = "devguard"


class DeviceWarning(UserWarning):
    """devguard has repaired a line."""

    __module__ = "devguard"


def print_line(text: object) -> None:
    # With stderr closed, print() would fall back on the program's stdout.
    if sys.stderr is not None:
        print(printable(str(text)), file=sys.stderr, flush=True)


@functools.cache
def _show_findings_bare() -> None:
    # A finding names its own file and line, and quotes its own source.
    original = warnings.formatwarning

    def formatwarning(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        line: str | None = None,
    ) -> str:
        if category is DeviceWarning:
            return f"{message}\n"
        return original(message, category, filename, lineno, line)

    warnings.formatwarning = formatwarning


# Each may add to a warning, or return nothing if another process has already given it.
announcers: list[Callable[[str], str]] = []


def warn(text: str, file: str, line: int) -> None:
    # `devguard fix` reads the report, and its runs must go on where warnings are errors.
    if "_DEVGUARD_PROBE" in os.environ:
        return
    for announce in announcers:
        if not (text := announce(text)):
            return
    _show_findings_bare()
    warnings.warn_explicit(printable(text), DeviceWarning, file, line)


def _is_signal_handler(frame: FrameType) -> bool:
    import signal

    # Python passes a handler the frame that it has interrupted.
    values = [
        v for value in frame.f_locals.values() for v in (value if type(value) is tuple else [value])
    ]
    if frame.f_back is not None and any(value is frame.f_back for value in values):
        return True
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    return any(getattr(getattr(h, "func", h), "__code__", None) is frame.f_code for h in handlers)


def is_interruption(error: BaseException, trace: TracebackType | None) -> bool:
    """Whether a signal handler or another thread has thrown this into the running code."""
    frames = []
    while trace is not None:
        frames.append(trace.tb_frame)
        trace = trace.tb_next
    if any(map(_is_signal_handler, frames)):
        return True
    # devguard's own code cannot have raised a class of the program's.
    package = type(error).__module__.partition(".")[0]
    is_foreign = package not in {
        *sys.stdlib_module_names,
        "torch",
        "numpy",
        "devguard",
        "_devguard",
    }
    is_ours = bool(frames) and frames[-1].f_code.co_filename.startswith(paths.PACKAGE + os.sep)
    return is_foreign and is_ours
