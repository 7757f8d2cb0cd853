"""What `memory()` returns."""

import os
import sys
from dataclasses import dataclass

from _devguard import _native
from _devguard.errors import printable
from _devguard.reports.results import Site

MAX_ROWS_SHOWN = 20


@dataclass(frozen=True)
class Holding:
    """The live tensors that one line has made and one holder keeps. Views count as one tensor."""

    site: Site | None  # None if no call from Python has made them, as for gradients.
    holder: str  # Empty if no variable leads to them.
    kind: str
    device: str
    bytes: int
    tensors: int


@dataclass(frozen=True, repr=False)
class Memory:
    """Live GPU memory. It prints as a table, and shows as HTML in a notebook."""

    rows: list[Holding]  # The largest first.
    # These two are torch's own figures, summed over the GPUs. A pluggable allocator has none.
    allocated: int | None
    reserved: int | None
    is_complete: bool  # False if the search for holders ran out of time.

    def _heading(self) -> str:
        size = _native.format_bytes
        if self.allocated is None or self.reserved is None:
            live = sum(row.bytes for row in self.rows)
            text = f"{size(live)} in live tensors. The allocator keeps no statistics"
        else:
            text = f"{size(self.allocated)} allocated on the GPU, {size(self.reserved)} reserved"
        return text + ". The search for holders ran out of time" * (not self.is_complete)

    def _table(self) -> list[list[str]]:
        size, short = _native.format_bytes, _native.Report.short_path
        table = [["bytes", "tensors", "line", "holder", "kind", "device"]]
        for row in self.rows[:MAX_ROWS_SHOWN]:
            line = f"{short(os.fsencode(row.site.file))}:{row.site.line}" if row.site else "-"
            table.append(
                [size(row.bytes), str(row.tensors), line, row.holder or "-", row.kind, row.device]
            )
        if rest := self.rows[MAX_ROWS_SHOWN:]:
            count = str(sum(row.tensors for row in rest))
            table.append(
                [size(sum(row.bytes for row in rest)), count, "", f"{len(rest)} more", "", ""]
            )
        # Workspaces of cuBLAS, and the rounding of each block.
        allocated = self.allocated or 0
        if (untraced := allocated - sum(row.bytes for row in self.rows)) > allocated / 100:
            table.append([size(untraced), "", "", "", "rounding or no known origin", ""])
        return table if table[1:] else []

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return printable("\n  ".join([f"devguard: {self._heading()}", *lines]))

    def _repr_html_(self) -> str:
        from _devguard.reports import page

        return page.render_table(self._heading(), self._table())


def memory() -> Memory:
    """Live GPU memory, by the line that made it and the variable that holds it."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return Memory([], 0, 0, True)
    found, is_complete = _native.survey_memory()
    rows = [
        Holding(Site(*site) if site else None, holder, kind, f"cuda:{gpu}", size, tensors)
        for site, holder, kind, gpu, size, tensors in found
    ]
    rows.sort(key=lambda row: -row.bytes)
    gpus = range(torch.cuda.device_count())
    try:
        allocated = sum(map(torch.cuda.memory_allocated, gpus))
        reserved = sum(map(torch.cuda.memory_reserved, gpus))
    except RuntimeError:
        return Memory(rows, None, None, is_complete)
    return Memory(rows, allocated, reserved, is_complete)
