"""Parses source inside the user's process, without repeating Python's warnings about it."""

import ast
import contextlib
import re
import warnings
from typing import Any

_FILE = "<devguard>"
_IGNORE_OURS = ("ignore", None, Warning, re.compile(_FILE), 0)


def parse(text: str) -> ast.Module:
    # Not catch_warnings(): it silences every thread, and for good if two of them overlap in it.
    # Not filterwarnings(): it makes Python forget which warnings it has shown.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_OURS)
    try:
        return ast.parse(text, _FILE)
    finally:
        with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(_IGNORE_OURS)
