"""What `report()` and `where()` return."""

import json
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from _devguard import _native

if TYPE_CHECKING:
    import torch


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
    count: int
    bytes: int


@dataclass(frozen=True)
class Transfer:
    site: Site
    kind: str
    count: int
    bytes: int
    blocked_seconds: float | None
    gpu_seconds: float | None


def _typed(row: dict[str, Any]) -> dict[str, Any]:
    nested = {"site": Site, "origin": Site, "edit": Edit}
    return {k: nested[k](**value) if k in nested and value else value for k, value in row.items()}


class Report:
    """The findings and transfers of this process so far. It prints as a table."""

    def __init__(self, json_text: str, table: str) -> None:
        self._json, self._table = json_text, table
        content = json.loads(json_text)
        self.findings = [Finding(**_typed(row)) for row in content["findings"]]
        self.transfers = [Transfer(**_typed(row)) for row in content["transfers"]]
        self.unavailable: list[dict[str, str]] = content["unavailable"]

    def to_json(self) -> str:
        return self._json

    def __repr__(self) -> str:
        return self._table


def report() -> Report:
    """A snapshot of what this process has found and transferred."""
    return Report(*_native.report())


@dataclass(frozen=True)
class Move:
    """A copy to another device. If it was `discarded`, the tensor stayed where it was."""

    site: Site
    source: str
    target: str
    discarded: bool

    @property
    def file(self) -> str:
        return self.site.file

    @property
    def line(self) -> int:
        return self.site.line


@dataclass(frozen=True)
class Location:
    device: "torch.device"
    origin: Site | None
    moves: list[Move]

    def __str__(self) -> str:
        lines = [f"on {self.device}, from {self.origin or 'a line that devguard did not see'}"]
        for move in self.moves:
            note = ", result thrown away" if move.discarded else ""
            lines.append(f"  {move.source} -> {move.target} at {move.site}{note}")
        return "\n".join(lines)


def where(tensor: "torch.Tensor") -> Location:
    """The tensor's device, the line that put it there, and its latest moves."""
    if not isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ())):
        raise TypeError(f"devguard.where() takes a torch.Tensor, not {type(tensor).__name__}.")
    origin, moves = _native.where(tensor)
    return Location(
        tensor.device,
        Site(*origin) if origin else None,
        [Move(Site(*site), source, target, discarded) for site, source, target, discarded in moves],
    )
