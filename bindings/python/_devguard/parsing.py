"""Parses source inside the user's process, without repeating Python's warnings about it."""

import ast
import contextlib
import re
import warnings
from typing import Any

from _devguard.locks import Lock

_FILE = "<devguard>"
_IGNORE_OURS = ("ignore", None, Warning, re.compile(_FILE), 0)
# Some releases of Python 3.11 raise SystemError if two threads build a tree at once.
_TURN = Lock()


def parse(text: str) -> ast.Module:
    # This filter matches only our own file name, so the program's warnings still get through.
    # catch_warnings() would silence all threads, and for good if two of them used it at once.
    # filterwarnings() would make Python repeat the warnings that it has already shown.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_OURS)
    try:
        with _TURN.held():
            return ast.parse(text, _FILE)
    finally:
        with contextlib.suppress(ValueError):  # Another thread may have reset the filters.
            filters.remove(_IGNORE_OURS)


def parse_expression(text: str) -> ast.expr:
    with _TURN.held():
        return ast.parse(text, _FILE, mode="eval").body
