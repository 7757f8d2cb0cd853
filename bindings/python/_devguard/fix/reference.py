"""The values of the program as devguard repairs it, which a patched program has to match."""

import functools
from collections.abc import Callable

from _devguard import _native
from _devguard.fix.runs import Digests, Run


def _agreeing(a: Digests, b: Digests, both_completed: bool, may_regroup: bool) -> int | None:
    """The position of the first difference, or None. A run that stopped early has fewer values."""
    count = _native.count_agreeing(a, b)
    if count == min(len(a), len(b)) and (len(a) == len(b) or not both_completed):
        return None
    return None if may_regroup and _native.agree_in_other_pieces(a, b) else count


def _differences(a: Run, b: Run) -> tuple[int | None, int | None]:
    both = a.completed and b.completed
    return _agreeing(a.losses, b.losses, both, False), _agreeing(a.reads, b.reads, both, both)


def _draws_differ(a: Run, b: Run) -> bool:
    return a.completed and b.completed and sorted(a.draws) != sorted(b.draws)


class Reference:
    def __init__(self, run: Run, repeat: Callable[[], Run], name: str = "repaired") -> None:
        self.run, self._repeat, self.name = run, functools.cache(repeat), name
        # Where two runs of the same code first differ. It takes a second run to know, so that is
        # only made when a patch seems to have changed a value.
        self._noise: tuple[int | None, int | None] | None = None

    @property
    def is_repeatable(self) -> bool:
        return self._noise in (None, (None, None))

    @property
    def counts(self) -> tuple[int, int]:
        """How many losses and host reads are compared."""
        noise = self._noise or (None, None)
        losses, reads = (
            len(values) if limit is None else limit
            for values, limit in zip((self.run.losses, self.run.reads), noise, strict=True)
        )
        return losses, reads

    @property
    def can_vouch(self) -> bool:
        """Whether agreeing with it says that an edit has kept the program's result."""
        return (
            self.run.completed and (self.is_repeatable or self.counts[0] > 1) and any(self.counts)
        )

    def difference(self, run: Run) -> str:
        if difference := self._difference_in_values(run):
            return difference
        # The cure for a generator on the wrong device is to draw elsewhere.
        if any(fault.rule == "cpu-argument" for fault in self.run.faults):
            return ""
        if _draws_differ(self.run, run) and not _draws_differ(self.run, self._repeat()):
            return "the program draws other random numbers"
        return ""

    def _difference_in_values(self, run: Run) -> str:
        found = _differences(self.run, run)
        if found == (None, None):
            return ""
        if self._noise is None:
            self._noise = _differences(self.run, self._repeat())
        for kind, position, noise in zip(("loss", "host value"), found, self._noise, strict=True):
            if position is not None and (noise is None or position < noise):
                return f"{kind} number {position + 1} differs from that of the {self.name} run"
        return ""
