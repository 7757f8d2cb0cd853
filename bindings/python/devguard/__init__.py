"""An in-process tensor-device guard. Importing it arms the guard, before or after torch."""

from _devguard import arming as _arming
from _devguard.arming import configure
from _devguard.errors import DeviceError, DeviceWarning, OptionError
from _devguard.location import Location, Move, where
from _devguard.results import Edit, Finding, Report, Site, Transfer, Witness, record, report
from _devguard.scopes import allow, budget, strict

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
    "Witness",
    "allow",
    "budget",
    "configure",
    "record",
    "report",
    "strict",
    "where",
]

_arming.start()


def load_ipython_extension(shell: object) -> None:
    """Let `%load_ext devguard` succeed. Its import has already armed the guard."""
