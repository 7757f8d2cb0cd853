"""The records that guard/policy/evidence.h declares and documents."""

import enum
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Piece:
    begin: int
    end: int
    primary: bool


NO_PIECE = Piece(0, 0, True)


@dataclass
class Excerpt:
    file: str
    line: int
    last_line: int
    text: str


@dataclass
class SourceCall:
    excerpt: Excerpt
    whole: Piece
    callee: Piece
    function: str
    receiver: Piece | None
    arguments: list[Piece]
    keywords: list[str]
    device: str


@dataclass
class SourceAssignment:
    excerpt: Excerpt
    target: str
    value: Piece
    in_constructor: bool
    device: str


class Holder(enum.IntEnum):
    UNKNOWN = 0
    VARIABLE = enum.auto()
    TENSOR_LIST = enum.auto()
    TENSOR_TUPLE = enum.auto()
    NAMED_TUPLE = enum.auto()
    MIXED_DICT = enum.auto()
    TENSOR_DICT = enum.auto()
    MODULE_STATE = enum.auto()
    LOOSE_PARAMETER = enum.auto()
    PLAIN_ATTRIBUTE = enum.auto()
    PLAIN_LIST = enum.auto()
    PLAIN_DICT = enum.auto()
    PARAMETER_LIST = enum.auto()
    PARAMETER_DICT = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    LIST_OF_LISTS = enum.auto()
    NESTED_CONTAINER = enum.auto()
    DERIVED_ATTRIBUTE = enum.auto()


class EntryKind(enum.IntEnum):
    VALUES = 0
    WRONG_MOVE = enum.auto()
    VARIABLE = enum.auto()
    ARGUMENT = enum.auto()
    STALE_CACHE = enum.auto()
    TRACE = enum.auto()


@dataclass
class Entry:
    kind: EntryKind
    excerpt: Excerpt
    name: str
    device: str
    line: int
    values: list[Piece] = field(default_factory=list)
    replaced: Piece | None = None
    call: SourceCall | None = None
    holder: Holder = Holder.VARIABLE
    leads: bool = False


@dataclass
class StrayEvidence:
    statement: Excerpt | None = None
    before: Excerpt | None = None
    operand: Piece | None = None
    holder: Holder = Holder.UNKNOWN
    name: str = ""
    description: str = ""
    reference: str = ""
    anchor: str = ""
    device: str = ""
    nn: str = "torch.nn"
    assignment: SourceAssignment | None = None
    placed: SourceCall | None = None
    discarded: SourceCall | None = None
    entries: list[Entry] = field(default_factory=list)
    is_training: bool = False
    buffer_would_be_overwritten: bool = False
    is_forked: bool = False
    torch: str = ""


@dataclass
class CallEvidence:
    statement: Excerpt | None = None
    call: SourceCall | None = None
    earlier: SourceCall | None = None
    literal: Excerpt | None = None
    literal_piece: Piece = NO_PIECE
    default_device: SourceCall | None = None
    calls_torch: bool = False


@dataclass
class CopyEvidence:
    statement: Excerpt | None = None
    call: SourceCall | None = None
    receiver_call: SourceCall | None = None
    rebound: bool = False


@dataclass
class HostValue:
    whole: Piece
    tensor: Piece
    sequence: bool
    detach: bool
    dtype: str


@dataclass
class HostReadEvidence:
    statement: Excerpt | None = None
    name: str = ""
    returned: Excerpt | None = None
    values: list[HostValue] = field(default_factory=list)
    goes_back_to_torch: bool = False
