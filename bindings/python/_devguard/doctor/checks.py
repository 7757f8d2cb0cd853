"""One line of the doctor's verdict."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

# A fault surely fails. A warning may, or would on a machine with a GPU.
Status = Literal["ok", "note", "warning", "fault"]
Version = tuple[int, ...]


@dataclass(frozen=True)
class Check:
    subject: str
    status: Status
    message: str  # One sentence a line.
    hint: str = ""  # The command that cures it.


def parse_version(text: str) -> Version:
    """The first dotted number in the text, or () if it has none."""
    found = re.search(r"\d+(\.\d+)*", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last
