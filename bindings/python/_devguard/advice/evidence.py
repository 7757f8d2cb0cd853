"""The records that guard/advice/evidence.h declares and documents."""

import enum
from dataclasses import dataclass, field

from _devguard.analysis.evidence import NO_PIECE, Excerpt, Piece, SourceAssignment, SourceCall


class Use(enum.IntEnum):
    UNKNOWN = 0
    NEEDED = enum.auto()
    UNUSED = enum.auto()
    LOGGED = enum.auto()
    SUMMED = enum.auto()
    COLLECTED = enum.auto()
    MASKED = enum.auto()
    MASKED_SUM = enum.auto()
    ELEMENT = enum.auto()
    LOOP_VARIABLE = enum.auto()
    IDLE_WAIT = enum.auto()
    DOUBTFUL_WAIT = enum.auto()


@dataclass
class Accumulator:
    name: str
    readers: list[Excerpt]
    is_float: bool = False
    is_scaled: bool = False


@dataclass
class SyncEvidence:
    use: Use = Use.UNKNOWN
    whole: Piece = NO_PIECE
    tensor: Piece = NO_PIECE
    mask: Piece = NO_PIECE
    accumulator: Accumulator | None = None
    iterated: Piece = NO_PIECE


@dataclass
class LibraryEvidence:
    constructor: SourceCall | None = None
    named_call: SourceCall | None = None
    after_imports: Excerpt | None = None
    imports_torch: bool = False
    before: Excerpt | None = None
    has_causal_mask: bool = False
    spare_name: str = ""


class WayBack(enum.IntEnum):
    UNSEEN = 0
    NUMERIC = enum.auto()
    CHAIN = enum.auto()


@dataclass
class UploadEvidence:
    depends_on_step: bool = False
    hoist_name: str = ""
    only_read: bool = False
    rebindable: bool = False
    assignment: SourceAssignment | None = None
    cause: SourceCall | None = None
    chained: bool = False
    feeds_only_upload: bool = False
    way_back: WayBack = WayBack.UNSEEN
    only_views_between: bool = False
    loader: SourceCall | None = None


@dataclass
class IndexEvidence:
    name: str = ""
    device: str = ""
    is_reused: bool = False
    before: Excerpt | None = None
    arange: SourceCall | None = None


@dataclass
class AdviceEvidence:
    statement: Excerpt | None = None
    call: SourceCall | None = None
    loop: Excerpt | None = None
    torch: str = ""
    sync: SyncEvidence = field(default_factory=SyncEvidence)
    library: LibraryEvidence = field(default_factory=LibraryEvidence)
    upload: UploadEvidence = field(default_factory=UploadEvidence)
    index: IndexEvidence | None = None
