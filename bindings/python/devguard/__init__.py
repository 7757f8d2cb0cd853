"""An in-process tensor-device guard. Importing it arms the guard, before or after torch."""

from _devguard import arming as _arming
from _devguard.arming import configure
from _devguard.errors import DeviceError, DeviceWarning, OptionError
from _devguard.results import Edit, Finding, Location, Move, Report, Site, Transfer, report, where
from _devguard.scopes import allow, strict

__all__ = [
    "DeviceError",
    "DeviceWarning",
    "Edit",
    "Finding",
    "Location",
    "Move",
    "OptionError",
    "Report",
    "Site",
    "Transfer",
    "allow",
    "configure",
    "report",
    "strict",
    "where",
]

_arming.start()


def load_ipython_extension(shell: object) -> None:
    """Let `%load_ext devguard` succeed. Its import has already armed the guard."""
