"""What `report()` and `record()` return."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from _devguard import _native


@dataclass(frozen=True)
class Site:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Edit:
    """Where a hint goes: in place of `line` to `last_line`, or inserted before `line`."""

    file: str
    line: int
    last_line: int
    insert: bool


@dataclass(frozen=True)
class Fix:
    hint: str
    edit: Edit | None


@dataclass(frozen=True)
class TextEdit:
    """New text for an exact range. Columns count UTF-8 bytes from 0, and the end is excluded."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    text: str
    source: str
    safe: bool


@dataclass(frozen=True)
class Witness:
    """A process in which a finding occurred."""

    process: str
    rank: int | None
    gpu: str
    task: str
    count: int


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: str
    action: str
    site: Site
    origin: Site | None
    source: str
    message: str
    hint: str
    edit: Edit | None
    outcome: str
    known: bool
    count: int
    bytes: int
    cost_seconds: float | None
    saving_seconds: float | None
    ranks: list[int]
    witnesses: list[Witness]
    inside: Site | None = None
    cause: str = ""
    further_fixes: list[Fix] = field(default_factory=list)
    edits: list[TextEdit] = field(default_factory=list)
    alternatives: list[list[TextEdit]] = field(default_factory=list)
    lost_seconds: float | None = None
    other_site: Site | None = None


@dataclass(frozen=True)
class LibraryLine:
    """The share of a transfer that one line of torch or of another library has made."""

    site: Site
    count: int
    bytes: int
    blocked_seconds: float | None
    lost_seconds: float | None


@dataclass(frozen=True)
class Transfer:
    site: Site
    kind: str
    count: int
    bytes: int
    blocked_seconds: float | None
    gpu_seconds: float | None
    kernel_wait_seconds: float | None
    copy_seconds: float | None
    idle_seconds: float | None
    lost_seconds: float | None = None
    in_loop: bool | None = None
    inside: tuple[LibraryLine, ...] = ()
    in_training: bool | None = None


def _text_edit(proved: bool, safe: bool, **place: Any) -> TextEdit:
    """Older reports call edits safe that nothing has proved."""
    return TextEdit(**place, safe=safe and proved)


def _typed(row: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = dict.fromkeys(["site", "origin", "inside", "other_site"], Site)
    nested["edit"] = Edit
    typed = {k: nested[k](**value) if k in nested and value else value for k, value in row.items()}
    if "witnesses" in typed:
        typed["witnesses"] = [Witness(**witness) for witness in typed["witnesses"]]
        typed["further_fixes"] = [Fix(**_typed(fix)) for fix in typed["further_fixes"]]
        patches = [typed["edits"], *typed["alternatives"]]
        typed["edits"], *typed["alternatives"] = ([_text_edit(**e) for e in p] for p in patches)
    return typed


def _transfer(row: dict[str, Any]) -> Transfer:
    inside = tuple(LibraryLine(**_typed(line)) for line in row.pop("inside"))
    return Transfer(**_typed(row), inside=inside)


@functools.lru_cache(maxsize=4)
def _content(native: _native.Report) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(native.json())
    content["findings"] = [Finding(**_typed(row)) for row in content["findings"]]
    content["transfers"] = [_transfer(row) for row in content["transfers"]]
    return content


class Report:
    """Findings and transfers. It prints as a table, and shows as HTML in a notebook."""

    def __init__(self, source: _native.Report | _native.Bookmark) -> None:
        self._source = source

    @property
    def native(self) -> _native.Report:
        if isinstance(self._source, _native.Bookmark):
            return _native.report_with_workers(self._source)
        return self._source

    @property
    def findings(self) -> list[Finding]:
        return list(_content(self.native)["findings"])

    @property
    def transfers(self) -> list[Transfer]:
        return list(_content(self.native)["transfers"])

    @property
    def steps(self) -> int:
        """The number of backward passes."""
        return int(_content(self.native)["steps"])

    @property
    def unavailable(self) -> list[dict[str, str]]:
        """What was lost or could not be measured."""
        return list(_content(self.native)["unavailable"])

    def to_json(self) -> str:
        return self.native.json()

    def to_html(self) -> str:
        """One page that needs nothing else."""
        from _devguard.reports import page

        return page.render(self.native, whole_page=True)

    def __repr__(self) -> str:
        return self.native.text()

    def _repr_html_(self) -> str:
        from _devguard.reports import page

        return page.render(self.native, whole_page=False)


# Each gives the reports of an attached cluster.
other_processes: list[Callable[[], list[_native.Report]]] = []


def report() -> Report:
    """What this process, its workers and any attached cluster have found and transferred so far."""
    others = [report for gather in other_processes for report in gather()]
    own = _native.report_with_workers(None)
    return Report(_native.merge_reports([*others, own]) if others else own)


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """A report on what the process does inside the block. It is final once the block has ended."""
    recording = Report(_native.Bookmark())
    try:
        yield recording
    finally:
        recording._source = recording.native
