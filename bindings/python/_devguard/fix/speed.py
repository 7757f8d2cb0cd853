"""Tries the edits that advice offers, and keeps those that change no result and save time."""

import dataclasses
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from _devguard import _native
from _devguard.fix.reference import Reference
from _devguard.fix.runs import Run
from _devguard.fix.search import Search, by_cause
from _devguard.fix.sources import Version, real_path
from _devguard.reports.results import Finding

# Each one adds a run to every round of timing.
MAX_EDITS = 5


class TimingError(Exception):
    pass


@dataclass(eq=False)
class Candidate:
    findings: list[Finding]  # Of one cause.
    verdict: str = ""  # Why it was kept or dropped.


@dataclass
class Outcome:
    version: Version
    candidates: list[Candidate]
    kept: list[Candidate] = field(default_factory=list)
    speedup: _native.Speedup | None = None
    pairs: int = 0
    timed_from_step: bool = False
    compared: tuple[Reference, Run] | None = None


def describe(speedup: _native.Speedup) -> str:
    return f"{speedup.median:.2f}x ({speedup.lowest:.2f} to {speedup.highest:.2f})"


class SpeedSearch:
    def __init__(self, search: Search, start: Run) -> None:
        self._search, self._start = search, start
        self._repeat: Callable[[], Run] = functools.cache(
            lambda: search.run(start.version, "without advice again, to see whether it repeats")
        )
        about_time = [advice for advice in start.advice if advice.rule != "memory-growth"]
        causes = [cause for cause in by_cause(about_time) if cause[0].edits]
        causes.sort(key=lambda cause: -sum(finding.lost_seconds or 0 for finding in cause))
        self.outcome = Outcome(start.version, [Candidate(cause) for cause in causes])

    def improve(self) -> Outcome:
        outcome = self.outcome
        for candidate in outcome.candidates[MAX_EDITS:]:
            candidate.verdict = f"only the {MAX_EDITS} edits that promise most are tried at a time"
        if not (valid := self._keeping_results(outcome.candidates[:MAX_EDITS])):
            return outcome
        # Each version has one edit more than the one before it.
        times = self._time([valid[:count] for count in range(len(valid) + 1)])
        gains = _native.measure_edits(times)
        winners, with_group = [], []
        for index, (candidate, alone) in enumerate(zip(valid, gains.alone, strict=True)):
            if alone.wins:
                candidate.verdict = describe(alone)
                winners.append(candidate)
            elif index in gains.group:
                candidate.verdict = (
                    f"{describe(alone)} is within the noise, but {len(gains.group)} such edits "
                    f"together give {describe(gains.together)}"
                )
            else:
                candidate.verdict = f"no measurable gain, at {describe(alone)}"
                continue
            with_group.append(candidate)
        # A group that fails here must not take the clear winners with it.
        if gains.group and (objection := self._keep(with_group, valid, times)):
            for index in gains.group:
                valid[index].verdict = objection
        if winners and not outcome.kept and (objection := self._keep(winners, valid, times)):
            for candidate in winners:
                candidate.verdict = objection
        return outcome

    def _keep(
        self, chosen: list[Candidate], timed: list[Candidate], times: list[list[float]]
    ) -> str:
        """Makes these edits the outcome if they win as a whole, or says why not."""
        if chosen != timed and (objection := self._objection(chosen)):
            return objection
        is_timed = chosen == timed[: len(chosen)]
        before, after = (times[0], times[len(chosen)]) if is_timed else self._time([[], chosen])
        speedup = _native.compare_times(before, after)
        if not speedup.wins:
            return f"no measurable gain in the end, at {describe(speedup)}"
        outcome = self.outcome
        outcome.kept, outcome.version = chosen, self._version(chosen)
        outcome.speedup, outcome.pairs = speedup, len(before)
        return ""

    def _version(self, chosen: list[Candidate]) -> Version:
        edits = [edit for one in chosen for finding in one.findings for edit in finding.edits]
        return self._search.sources.patched(self._start.version, edits)

    def _keeping_results(self, candidates: list[Candidate]) -> list[Candidate]:
        if len(candidates) > 1 and not self._objection(candidates):
            return candidates
        valid: list[Candidate] = []
        for candidate in candidates:
            candidate.verdict = self._objection([*valid, candidate])
            valid += [candidate] * (not candidate.verdict)
        return valid

    def _objection(self, chosen: list[Candidate]) -> str:
        """Why these edits may not be kept, or nothing."""
        try:
            version = self._version(chosen)
        except ValueError as error:
            return str(error)
        edits = [edit for one in chosen for finding in one.findings for edit in finding.edits]
        edited = {self._line(self._start, edit.file, edit.line) for edit in edits}

        def comparable(run: Run) -> Run:
            """Without the reads of the edited lines, which are meant to go."""
            line_of = functools.cache(lambda place: self._line(run, *place))
            pairs = zip(run.reads, run.places, strict=True)
            return dataclasses.replace(
                run, reads=[r for r, at in pairs if line_of(at) not in edited]
            )

        first = edits[-1]
        which = (
            f"{len(chosen)} edits" if chosen[1:] else f"an edit in {os.path.relpath(first.file)}"
        )
        trial = self._search.run(version, f"with {which}, to compare the results")
        if not trial.completed:
            return f"with the edit, the program fails: {trial.last_line}"
        if trial.faults:
            return f"with the edit, the program has a {trial.faults[0].rule} fault"
        reference = Reference(
            comparable(self._start), lambda: comparable(self._repeat()), "original"
        )
        if difference := reference.difference(comparable(trial)):
            return f"with the edit, {difference}"
        if not reference.can_vouch and not all(edit.safe for edit in edits):
            return "the edit might change the result, and the original run cannot rule that out"
        self.outcome.compared = reference, comparable(trial)
        return ""

    def _line(self, run: Run, file: str, line: int) -> tuple[object, int]:
        return real_path(file), self._search.sources.original_line(run.version, file, line)

    def _time(self, choices: list[list[Candidate]]) -> list[list[float]]:
        """Runs them in turn, forwards and backwards, until the gain of each is settled."""
        times: list[list[float]] = [[] for _ in choices]
        order = list(zip(choices, times, strict=True))
        while not _native.measure_edits(times).is_settled:
            for chosen, own in order:
                count = f"{len(chosen) or 'no'} edit{'s' * (len(chosen) != 1)}"
                run = self._search.run(self._version(chosen), f"timed, with {count}", "off")
                if not run.completed or run.seconds is None:
                    raise TimingError(f"a timed run has failed: {run.last_line}")
                own.append(run.seconds)
                self.outcome.timed_from_step = run.timed_from_step
            order.reverse()
        return times
