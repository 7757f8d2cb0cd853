"""Writes the outputs that Python puts together. guard/report/output_kind.h has the rules."""

import os
from collections.abc import Mapping
from pathlib import Path

from _devguard import _native
from _devguard.errors import OptionError


def check(outputs: Mapping[str, Path]) -> None:
    """Raises OptionError unless each kind of output can go to its file. Changes nothing."""
    kinds: dict[str, str] = {}
    for kind, path in outputs.items():
        try:
            _native.check_output(kind, os.fsencode(path))
        except ValueError as error:
            raise OptionError(f"devguard: {error}") from None
        first = kinds.setdefault(os.path.realpath(path), kind)
        if first != kind and (path.is_file() or not path.exists()):
            raise OptionError(f"devguard: '{first}' and '{kind}' name the same file, {path}.")


def write(kind: str, path: Path, text: str) -> None:
    try:
        _native.write_output(kind, os.fsencode(path), f"{text}\n".encode(errors="replace"))
    except ValueError as error:
        raise OptionError(f"devguard: {error}") from None
