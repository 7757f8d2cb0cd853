"""The exceptions and the warning that users see."""

import functools
import warnings


class DeviceError(RuntimeError):
    """A fault for which the framework has no exception of its own."""

    __module__ = "devguard"


class OptionError(ValueError):
    """An unknown option, or a value that cannot work."""

    __module__ = "devguard"


class DeviceWarning(UserWarning):
    """devguard has repaired a line."""

    __module__ = "devguard"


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


def warn(text: str, file: str, line: int) -> None:
    _show_findings_bare()
    warnings.warn_explicit(text, DeviceWarning, file, line)
