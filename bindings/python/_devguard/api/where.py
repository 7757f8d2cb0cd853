"""What `where()` returns."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from _devguard import _native
from _devguard.errors import printable
from _devguard.reports.results import Site

if TYPE_CHECKING:
    import torch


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
        return printable("\n".join(lines))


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
