"""What the dynamic loader reads from a shared library."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile


class UnreadableError(Exception):
    """Its text names the file and what is wrong with it."""


@dataclass(frozen=True)
class Library:
    needed: list[str]
    rpath: list[Path]  # Searched before LD_LIBRARY_PATH, and inherited by dependencies.
    runpath: list[Path]  # Searched after it, and not inherited.


@functools.cache
def read(path: Path) -> Library:
    try:
        with path.open("rb") as file:
            elf: Any = ELFFile(file)
            segments = list(elf.iter_segments())
            if max(s["p_offset"] + s["p_filesz"] for s in segments) > path.stat().st_size:
                raise ELFError("it is cut short")
            tags = [t for s in segments if s["p_type"] == "PT_DYNAMIC" for t in s.iter_tags()]
    except OSError as error:
        raise UnreadableError(f"{path} cannot be read: {error.strerror}") from None
    except (ELFError, ValueError, OverflowError) as error:
        raise UnreadableError(f"{path} is cut short or is not a shared library") from error

    def values(name: str) -> list[str]:
        return [getattr(tag, name) for tag in tags if hasattr(tag, name)]

    def folders(name: str) -> list[Path]:
        # TensorFlow repeats a dozen entries thousands of times.
        entries = dict.fromkeys(filter(None, ":".join(values(name)).split(":")))
        origin = str(path.parent)
        expanded = (e.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for e in entries)
        return [Path(os.path.normpath(entry)) for entry in expanded]

    runpath = folders("runpath")
    return Library(values("needed"), [] if runpath else folders("rpath"), runpath)


def symbols(path: Path, prefix: str) -> set[str]:
    """The names with this prefix that a readable library imports or exports."""
    # Parsing the symbol table takes seconds, and searching its strings does not.
    with path.open("rb") as file:
        strings = ELFFile(file).get_section_by_name(".dynstr")
        text = strings.data().decode("latin-1") if strings else ""
    return set(re.findall(re.escape(prefix) + r"\w+", text))
