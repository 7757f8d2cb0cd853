"""The places at which an edit can move a tensor. These records outlive the run that made them."""

import enum
from dataclasses import dataclass, field

from _devguard.source.edits import Patch

Line = tuple[str, int]

NEVER_MOVED = "is never moved"
NOT_GIVEN = "is not given the GPU as its device"


class Runs(enum.Enum):
    """How often a gate copies."""

    NEVER = enum.auto()  # The tensor is made on the GPU, or moves with its module.
    ONCE = enum.auto()
    WHEN_MADE = enum.auto()
    AT_MOST_WHEN_MADE = enum.auto()
    WHEN_USED = enum.auto()


@dataclass
class Gate:
    patch: Patch
    subject: str  # What the user calls the tensor there.
    blemish: int  # How far it is from what an author would write, in tenths of an edit.
    runs: Runs = Runs.NEVER
    size: int = 0  # The bytes of one copy, if they are not those of the use.
    cause: str = NEVER_MOVED  # Continues a sentence about the subject.
    line: int = 0  # Where the subject gets its value, if not at the patch.
    is_state: bool = False  # The subject belongs to a module.
    is_in_layer: bool = False
    has_gradient: bool = False  # Which is then copied back.
    readers: set[Line] = field(default_factory=set)  # The lines that get the moved tensor.

    @property
    def key(self) -> tuple[object, ...]:
        """The same for gates that differ only in how they spell the device."""
        return tuple(change.key for change in self.patch)


@dataclass
class Route:
    """The way of a tensor from the step that made it to one use."""

    step: int  # 0 if the program puts it on the CPU on the way, wherever it was made.
    gates: list[Gate] = field(default_factory=list)  # The last is the nearest to its maker.
    host_uses: set[Line] = field(default_factory=set)  # Lines that would need it on the CPU.
    enters_layer: bool = False  # As an argument of its call.
    is_table: bool = False  # An object has held it since its construction.
    note: str = ""  # What there is to say if no gate is left.


@dataclass
class Maker:
    """What the source shows of the expression behind a step."""

    gates: list[Gate] = field(default_factory=list)  # In the order in which its result meets them.
    leaders: list[Route] = field(default_factory=list)  # It runs where these tensors are.
    stays_on_cpu: bool = False  # Wherever its inputs are.
    ignores_inputs: bool = False
    is_in_layer: bool = False
    is_fed_by_gpu: bool = False  # It assigns GPU data to elements.
    download: Gate | None = None  # Lets it stay on the CPU although an operand is on the GPU.
    # The same for a fault whose only operand on the GPU is an index.
    index_download: Gate | None = None
