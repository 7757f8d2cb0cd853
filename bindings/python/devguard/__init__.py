"""An in-process tensor-device guard. Importing it arms the guard, before or after torch.

PYTEST_DONT_REWRITE: a program may import it before pytest can, and pytest would warn of that.
"""

import importlib as _importlib
import sys as _sys

from _devguard.api.memory import Holding, Memory, memory
from _devguard.api.scopes import allow, budget, strict
from _devguard.api.where import Location, Move, where
from _devguard.errors import DeviceError, DeviceWarning, OptionError
from _devguard.reports.results import (
    Edit,
    Finding,
    Fix,
    Report,
    Site,
    TextEdit,
    Transfer,
    Witness,
    record,
    report,
)
from _devguard.startup import arming as _arming
from _devguard.startup.arming import configure

__all__ = [
    "DeviceError",
    "DeviceWarning",
    "Edit",
    "Finding",
    "Fix",
    "Holding",
    "Location",
    "Memory",
    "Move",
    "OptionError",
    "Report",
    "Site",
    "TextEdit",
    "Transfer",
    "Witness",
    "allow",
    "budget",
    "configure",
    "memory",
    "record",
    "report",
    "strict",
    "where",
]


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext devguard`. A plain import in a notebook does the same."""
    _importlib.import_module("_devguard.integrations.notebook").install(shell)


def __getattr__(name: str) -> object:
    if name != "dask":
        raise AttributeError(f"module 'devguard' has no attribute {name!r}")
    return _importlib.import_module("devguard.dask")


_arming.start()
if _shell := getattr(_sys.modules.get("IPython"), "get_ipython", lambda: None)():
    load_ipython_extension(_shell)
