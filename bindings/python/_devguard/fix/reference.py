"""The run of the program as devguard repairs it, which a patched program has to match."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from _devguard import _native
from _devguard.fix import outputs
from _devguard.fix.outputs import Pair
from _devguard.fix.protocol import Place, Record, name_of
from _devguard.fix.runs import Run
from _devguard.fix.sources import Sources

MAX_REPEATS = 3
# Noise grows as training goes on. Where two runs of the same code differ by this share of the
# tolerance, a third may well be past it.
_NOISE_LEEWAY = 0.05

_NOUNS = {"loss": "loss", "read": "host value", "saved": "saved value"}
_RANDOM = "the CPU's random stream"
_NOT_REPEATABLE = "two runs of the same code differ there"


@dataclass
class Comparison:
    difference: str = ""  # The first that the patch is to blame for.
    agreeing: Counter[str] = field(default_factory=lambda: Counter(loss=0))  # By their noun.
    proved: int = 0  # The marks of the edits on which an agreeing value depends.
    # What was not compared, by the reason.
    gaps: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class _Values(Pair):
    """Those of one kind that one line has logged."""

    noun: str = ""
    marks: tuple[int, ...] = ()
    is_patched: bool = False


def _first_difference(pair: Pair, is_whole: bool, leeway: float = 1) -> int | None:
    """A run that has stopped early is not whole, and has fewer values."""
    if pair.expected == pair.found:
        return None
    if mismatch := _native.find_mismatch(pair.expected, pair.found, leeway):
        return mismatch.index
    lengths = len(pair.expected), len(pair.found)
    return min(lengths) if is_whole and lengths[0] != lengths[1] else None


def _describe(pair: Pair, index: int, name: str) -> str:
    if pair.subject == _RANDOM:
        return "the program draws other random numbers"
    subject = pair.subject
    if isinstance(pair, _Values):
        subject = f"{pair.noun} number {index + 1} at {pair.subject}"
    elif pair.rows or pair.part == "lines":
        subject = f"line {index + 1} of {pair.subject}"
        if pair.rows:
            row = pair.rows[min(index, len(pair.rows) - 1)]
            subject = f"a number in line {row} of {pair.subject}"
    mismatch = _native.find_mismatch(pair.expected, pair.found, 1)
    if mismatch is None and isinstance(pair, _Values):
        return (
            f"{pair.subject} gives {len(pair.found)} values, and {len(pair.expected)} "
            f"in the {name} run"
        )
    if mismatch is None or not mismatch.found:
        return f"{subject} differs from that of the {name} run"
    element = f"element {mismatch.position} of " * (mismatch.position >= 0)
    return f"{element}{subject} is {mismatch.found}, and {mismatch.expected} in the {name} run"


class Reference:
    def __init__(self, run: Run, sources: Sources, repeat: Callable[[], Run], name: str) -> None:
        self.run, self.name = run, name
        self._sources, self._repeat = sources, repeat
        # Where each series first differs between two runs of the same code. It takes another run to
        # know, so that is only made when a patch seems to have changed something.
        self._noise: dict[tuple[str, object], int] = {}
        self._repeats = 0

    def _logged(self, run: Run) -> dict[tuple[str, Place, int], list[Record]]:
        series = defaultdict(list)
        for log in run.logs:
            places = {record[1] for record in log.records}
            lines = {place: self._sources.original(run.version, place) for place in places}
            for record in log.records:
                series[record[0], lines[record[1]], log.rank].append(record)
        return series

    def _pairs(self, run: Run, patched: set[Place]) -> Iterator[Pair]:
        expected, found = self._logged(self.run), self._logged(run)
        # An edit may move a read to another of the lines that it concerns.
        moved = [
            key
            for key in sorted(expected.keys() | found.keys())
            if key[0] == "read" and key[1] in patched and len(expected[key]) != len(found[key])
        ]
        alone = [[key] for key in {**expected, **found} if key not in moved]
        for keys in [*alone, moved] if moved else alone:
            a, b = ([r for key in keys for r in side[key]] for side in (expected, found))
            kind, place, _ = keys[0]
            yield _Values(
                name_of(place),
                keys[0],
                [record[3] for record in a],
                [record[3] for record in b],
                noun=_NOUNS[kind],
                marks=tuple(record[2] for record in b),
                is_patched=keys is moved,
            )
        if not (self.run.completed and run.completed):
            return
        has_saved = any(kind == "saved" for kind, *_ in expected)
        yield from outputs.pairs(self.run.execution, run.execution, has_saved)
        # The cure for a generator on the wrong device is to draw elsewhere.
        if all(fault.rule != "cpu-argument" for fault in self.run.faults):
            yield Pair(_RANDOM, "", self.run.random_states, run.random_states)

    def _arrays(self, run: Run) -> Iterator[Pair]:
        expected, found = (
            {
                (self._sources.original(one.version, place), log.rank): sample
                for log in one.logs
                for place, sample in log.arrays.items()
            }
            for one in (self.run, run)
        )
        for key in sorted(expected.keys() & found.keys()):
            yield Pair(f"the array at {name_of(key[0])}", key, [expected[key]], [found[key]])

    def _learn_noise(self) -> None:
        self._repeats += 1
        again = self._repeat()
        for pair in (*self._pairs(again, set()), *self._arrays(again)):
            index = _first_difference(pair, again.completed, _NOISE_LEEWAY)
            if index is not None:
                key, start = (pair.subject, pair.part), 0 if pair.rows else index
                self._noise[key] = min(start, self._noise.get(key, start))

    def _is_noise(self, pair: Pair, index: int) -> bool:
        return self._noise.get((pair.subject, pair.part), index + 1) <= index

    def _is_blamed(self, pair: Pair, index: int, repeats_again: bool) -> bool:
        """Whether the patch has made this difference, and not chance."""
        if not self._is_noise(pair, index) and (repeats_again or not self._repeats):
            self._learn_noise()
        return not self._is_noise(pair, index)

    def _differences(self, run: Run, patched: set[Place]) -> Iterator[tuple[Pair, int | None]]:
        is_whole = self.run.completed and run.completed
        for pair in self._pairs(run, patched):
            yield pair, _first_difference(pair, is_whole)

    def compare(self, run: Run, patched: set[Place]) -> Comparison:
        """`patched` has the lines that were edited or had a fault, by their first numbers."""
        comparison, repeats = Comparison(), self._repeats
        for pair, index in self._differences(run, patched):
            if isinstance(pair, _Values) and pair.is_patched:
                self._count_moved_reads(pair, comparison)
                continue
            # A later run may print another time of day than the earlier repeats did.
            is_text = not isinstance(pair, _Values)
            again = is_text and self._repeats == repeats < MAX_REPEATS
            if index is not None and self._is_blamed(pair, index, again):
                return Comparison(_describe(pair, index, self.name))
            self._count(pair, index, comparison)
        self._count_outputs(run, comparison)
        for log in (*self.run.logs, *run.logs):
            comparison.gaps["that could not be logged"] |= dict.fromkeys(sorted(log.gaps))
        # The write may have been meant for a result that was not compared, or not reached.
        if run.setup.steps or any(comparison.gaps.values()):
            for pair in self._arrays(run):
                if _first_difference(pair, False) is not None and self._is_blamed(pair, 0, False):
                    return Comparison(f"writes no longer reach {pair.subject}")
        return comparison

    def _count(self, pair: Pair, index: int | None, comparison: Comparison) -> None:
        agreeing = min(len(pair.expected), len(pair.found))
        if index is not None:
            agreeing = self._noise[pair.subject, pair.part]
            subject = f"the values at {pair.subject}" if isinstance(pair, _Values) else pair.subject
            comparison.gaps[_NOT_REPEATABLE][f"part of {subject}" if pair.rows else subject] = None
        if isinstance(pair, _Values):
            comparison.agreeing[pair.noun] += agreeing
            for marks in set(pair.marks[:agreeing]):
                comparison.proved |= marks

    def _count_moved_reads(self, pair: _Values, comparison: Comparison) -> None:
        if _native.agree_in_other_pieces(pair.expected, pair.found):
            comparison.agreeing[pair.noun] += min(len(pair.expected), len(pair.found))
            for marks in set(pair.marks):
                comparison.proved |= marks
        elif pair.expected:
            comparison.gaps["the patch reads them in another way"][
                f"the values at {pair.subject}"
            ] = None

    def _count_outputs(self, run: Run, comparison: Comparison) -> None:
        if not (self.run.completed and run.completed):
            comparison.gaps["the program stopped at a fault"]["the later results"] = None
            return
        if run.wrote_real_files:
            comparison.gaps["each run overwrites them"]["the files below a writable path"] = None
        if outputs.is_too_long(run.execution):
            comparison.gaps["it is too long"][f"the end of {outputs.PRINTED}"] = None
        in_doubt = " ".join(comparison.gaps.get(_NOT_REPEATABLE, ()))
        if outputs.WRITTEN not in in_doubt:
            written = [path for path, copy in self.run.execution.written.items() if copy]
            comparison.agreeing["file"] = sum(path.name not in in_doubt for path in written)
        if outputs.PRINTED not in in_doubt:
            comparison.agreeing["printed line"] = outputs.count_lines(run.execution)

    def has_changed(self, trial: Run, other: Run) -> bool:
        """Whether a result of `other` differs, which `trial` had in common with the reference."""
        if not other.completed:
            return False
        if not self._repeats:
            self._learn_noise()
        unequal = {
            (p.subject, p.part) for p, at in self._differences(trial, set()) if at is not None
        }
        return any(
            index is not None
            and (pair.subject, pair.part) not in unequal
            and not self._is_noise(pair, index)
            for pair, index in self._differences(other, set())
        )
