"""Finds the files that the processes of a run write for an option such as `report`."""

import contextlib
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from _devguard import _native
from _devguard.config import settings


def pattern_in(folder: str, name: str) -> str:
    return os.path.normpath(os.path.join(folder.replace("%", "%%"), name))


def pattern_of(option: str) -> str:
    """The name that the user has set, made absolute. Empty if there is none."""
    report, timeline = _native.output_patterns(settings.resolve(settings.ambient()))
    return {"report": report, "timeline": timeline}[option]


def _translate(pattern: str, escape: Callable[[str], str], pid: str, rank: str) -> str:
    fields = {"%%": "%", "%p": pid, "%r": rank}
    return "".join(fields.get(part) or escape(part) for part in re.split("(%[%pr])", pattern))


def covers(pattern: str, file: str) -> bool:
    """As ReportPath in guard/report/file.cc names them: a child adds its id before the suffix."""
    stem, suffix = (
        _translate(part, re.escape, r"\d+", r"(main|\d+)") for part in os.path.splitext(pattern)
    )
    return re.fullmatch(rf"{stem}(\.\d+)?{suffix}", file) is not None


def versions(pattern: str) -> set[tuple[Path, int, int]]:
    """Each file with its inode and time of change, which tell this run's from an earlier one's."""
    parts = (_translate(part, glob.escape, "*", "*") for part in os.path.splitext(pattern))
    found = set()
    for file in glob.glob("*".join(parts), include_hidden=True):
        with contextlib.suppress(OSError):
            if covers(pattern, file) and os.path.isfile(file):
                status = os.stat(file)
                found.add((Path(file), status.st_ino, status.st_mtime_ns))
    return found
