"""What `devguard fix` tells the processes of a run, and what they tell it."""

import os
from dataclasses import dataclass, field

from _devguard.causes.network import Network
from _devguard.fix.samples import Sample

Place = tuple[str, int]  # A real path, and a line of the version that runs.
# "loss", "read" or "saved", its line, and a bit for each edit on trial that it depends on.
Record = tuple[str, Place, int, Sample]


def name_of(place: Place) -> str:
    return f"{os.path.relpath(place[0])}:{place[1]}"


@dataclass(frozen=True)
class Setup:
    mode: str = "migrate"
    is_timed: bool = False
    without_gpu: bool = False
    simulates: bool = False
    surveys: bool = True  # It reads the source for the gates along its history.
    # Clocks and memory counters give other readings, which shows the outputs that follow them.
    skews_meters: bool = False
    watched: frozenset[Place] = frozenset()  # It is noted whether these run.
    edited: frozenset[Place] = frozenset()
    marks: dict[Place, int] = field(default_factory=dict)  # See bindings/rules/value_log.cc.
    draws: dict[int, bytes] = field(default_factory=dict)  # Those of the reference, by rank.
    steps: int = 0
    folder: str = ""


@dataclass
class Log:
    """Of one process."""

    rank: int
    records: list[Record] = field(default_factory=list)
    # What is left at the end in the last array that each line has made a tensor of.
    arrays: dict[Place, Sample] = field(default_factory=dict)
    gaps: set[str] = field(default_factory=set)  # What it could not log.
    draws: bytes = b""  # For each call that may draw random numbers, whether it ran on the CPU.
    held_draws: set[Place] = field(default_factory=set)
    random_state: Sample | None = None  # Where the CPU's stream has ended.
    has_compiled: bool = False
    files: set[str] = field(default_factory=set)  # Of the user's modules that it has loaded.
    network: Network | None = None  # If a tensor has been on the wrong device.
    model_on_cpu: set[Place] = field(default_factory=set)
    losses_on_cpu: set[Place] = field(default_factory=set)
