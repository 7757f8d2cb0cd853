"""The lines with transfers as the page's tables show them: the loop apart from set-up."""

from dataclasses import dataclass
from typing import Any

from _devguard import _native

_LARGEST_SIZE = 2**63 - 1


@dataclass(frozen=True)
class Line:
    """A LineCost of guard/report/grouping.h. The times are in seconds."""

    file: str
    line: int
    function: str
    kinds: str  # "3 h2d, 1 d2h"
    copies: float
    syncs: int
    bytes: int
    lost: float | None
    blocked: float | None
    kernel_wait: float | None
    copying: float | None
    idle: float | None
    in_loop: bool | None
    in_training: bool | None
    inside: "list[Line]"

    @property
    def is_per_step(self) -> bool:
        return self.in_loop is not False and self.in_training is not False


@dataclass(frozen=True)
class Column:
    field: str
    heading: str
    meaning: str

    def of(self, line: Line) -> float | None:
        value: float | None = getattr(line, self.field)
        return value

    def total(self, lines: list[Line]) -> float | None:
        values = [value for line in lines if (value := self.of(line)) is not None]
        return sum(values) if values else None

    def text(self, value: float | None, steps: int = 1) -> str:
        if value is None:
            return "-"
        value /= steps
        if self.field == "bytes":
            return _native.format_bytes(round(max(0, min(value, _LARGEST_SIZE))))
        if self.field in ("copies", "syncs"):
            return f"{value:.2g}" if value < 1 else f"{value:.1f}".removesuffix(".0")
        return _native.format_seconds(value)


COLUMNS = {
    column.field: column
    for column in [
        Column("lost", "lost", "An estimate of the time that these transfers added to the run"),
        Column("blocked", "blocked", "The host's wait, also for kernels that had to run anyway"),
        Column("bytes", "bytes", "The size of the copies"),
        Column("copies", "copies", "The number of copies"),
        Column("syncs", "syncs", "How often the host waited for the GPU"),
        Column("kernel_wait", "for kernels", "Waiting for queued kernels, which is not lost"),
        Column("copying", "copying", "The copies themselves"),
        Column("idle", "GPU idled", "What the syncs cost"),
    ]
}


@dataclass(frozen=True)
class Part:
    name: str  # Empty if the report does not tell set-up from the loop.
    lines: list[Line]
    steps: int  # 0 if figures per step would mean nothing.

    @property
    def is_set_up(self) -> bool:
        return self.lines[0].in_loop is False


def _line(row: dict[str, Any]) -> Line:
    inside = [_line(part) for part in row.pop("inside")]
    return Line(**row, inside=inside)


class Costs:
    def __init__(self, report: _native.Report, steps: int) -> None:
        self.steps = max(steps, 0)
        self.lines = [_line(row) for row in report.line_costs()]
        # What nobody measured gets no column. The first that is left is the cost to lead with.
        self.columns = [c for c in COLUMNS.values() if c.total(self.lines) is not None]
        self.lead = self.columns[0] if self.columns else COLUMNS["bytes"]
        self.not_per_step = {(line.file, line.line) for line in self.lines if not line.is_per_step}
        self._largest = {False: 0.0, True: 0.0}
        for line in self.lines:
            is_set_up = line.in_loop is False
            self._largest[is_set_up] = max(self._largest[is_set_up], self.lead.of(line) or 0)
        told_apart = any(line.in_loop is not None for line in self.lines)
        parts = [
            Part(
                name,
                [x for x in self.lines if (x.in_loop, x.is_per_step) == (in_loop, is_per_step)],
                self.steps * is_per_step,
            )
            for name, in_loop, is_per_step in [
                ("In the loop", True, True),
                ("Loop or set-up" if told_apart else "", None, True),
                ("Outside the training loop", True, False),
                ("Set-up", False, False),
            ]
        ]
        self.parts = [part for part in parts if part.lines]

    def percent(self, line: Line, is_set_up: bool) -> float:
        """A bar's length. Set-up has its own scale, or loading a model would dwarf the loop."""
        largest = self._largest[is_set_up]
        share = (self.lead.of(line) or 0) / largest if largest > 0 else 0
        return round(100 * max(0, min(share, 1)), 1)
