"""A finding's fix as the rows of a diff."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from _devguard import _native
from _devguard.reports.content import Finding, Fix, TextEdit
from _devguard.reports.source_files import SourceFile


@dataclass(frozen=True)
class Row:
    sign: str  # "-", "+", or empty for a line that stays.
    number: int | None
    head: str
    changed: str = ""
    tail: str = ""


@dataclass(frozen=True)
class Hunk:
    file: str  # Empty for a hint that has no place in a file, such as a command.
    line: int
    rows: list[Row]
    safe: bool | None = None  # None for a hint that is no edit.
    inserts: bool = False


def _words(line: str) -> list[str]:
    return re.findall(r"\w+|\W", line)


def _shared(old: Iterable[str], new: Iterable[str]) -> list[str]:
    """The items that both start with."""
    return [a for a, _ in itertools.takewhile(lambda p: p[0] == p[1], zip(old, new, strict=False))]


def _pair(number: int, old: str, new: str) -> list[Row]:
    head = len("".join(_shared(_words(old), _words(new))))
    tail = len("".join(_shared(reversed(_words(old[head:])), reversed(_words(new[head:])))))
    return [
        Row(sign, at, text[:head], text[head : len(text) - tail], text[len(text) - tail :])
        for sign, at, text in [("-", number, old), ("+", None, new)]
    ]


def _rows(first: int, old: list[str], new: list[str]) -> list[Row]:
    kept = len(_shared(reversed(old), reversed(new)))
    removed, added = old[: len(old) - kept], new[: len(new) - kept]
    if len(removed) == len(added) == 1:
        rows = _pair(first, removed[0], added[0])
    else:
        rows = [Row("-", number, text) for number, text in enumerate(removed, first)]
        rows += [Row("+", None, text) for text in added]
    return rows + [Row("", first + i, old[i]) for i in range(len(removed), len(old))]


def _are_safe(edits: list[TextEdit]) -> bool:
    """As IsSafe() in guard/policy/findings.h."""
    return bool(edits) and all(edit.safe and edit.proved for edit in edits)


def _exact(edits: list[TextEdit], source: SourceFile | None) -> Hunk:
    """Raises ValueError if the edits do not fit. Without its file, only one line is known."""
    first, last = edits[0].line, max(edit.end_line for edit in edits)
    old = source.lines[first - 1 : last] if source else [edits[0].source]
    above = first - 1
    moved = [
        TextEdit(**vars(edit) | {"line": edit.line - above, "end_line": edit.end_line - above})
        for edit in edits
        if 0 < first <= edit.end_line
    ]
    if len(moved) < len(edits):
        raise ValueError("an edit has no range")
    new = _native.apply_edits("\n".join(old) + "\n", moved).split("\n")[:-1]
    rows = _rows(first, old, new)
    inserts = all(row.sign != "-" for row in rows)
    return Hunk(edits[0].file, first, rows, _are_safe(edits), inserts)


def _overlapping(edits: list[TextEdit]) -> list[list[TextEdit]]:
    groups: list[list[TextEdit]] = []
    for edit in sorted(edits, key=lambda edit: (edit.file, edit.line)):
        if groups and any(e.file == edit.file and edit.line <= e.end_line for e in groups[-1]):
            groups[-1].append(edit)
        else:
            groups.append([edit])
    return groups


def _of_hint(finding: Finding, fix: Fix) -> Hunk:
    new, edit, site = fix.hint.split("\n"), fix.edit, finding.site
    if edit is None:
        return Hunk("", 0, [Row("", None, text) for text in new])
    old = finding.source.split("\n") if finding.source and not edit.insert else []
    at_site = edit.file == site.file and edit.line <= site.line <= edit.last_line
    quoted = at_site and len(old) == edit.last_line - edit.line + 1
    safe = _are_safe(finding.edits)
    return Hunk(
        edit.file, edit.line, _rows(edit.line, old if quoted else [], new), safe, edit.insert
    )


def hunks(finding: Finding, sources: Mapping[str, SourceFile]) -> list[Hunk]:
    fixes = [fix for fix in [finding, *finding.further_fixes] if fix.hint]
    try:
        exact = [_exact(group, sources.get(group[0].file)) for group in _overlapping(finding.edits)]
    except ValueError:
        exact = []  # The hints say the same, only less exactly. Older reports have nothing else.
    return exact + [_of_hint(finding, fix) for fix in fixes if not exact or fix.edit is None]
