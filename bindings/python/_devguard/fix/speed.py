"""Tries the edits that advice offers, and keeps those that change no result and save time."""

import os
from dataclasses import dataclass, field

from _devguard import _native
from _devguard.fix.plans import by_cause
from _devguard.fix.protocol import Setup
from _devguard.fix.runs import Run
from _devguard.fix.sources import Version
from _devguard.fix.trials import Cure, Trial, Trials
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
    trial: Trial | None = None  # Of the edits that were compared last.


def describe(speedup: _native.Speedup) -> str:
    return f"{speedup.median:.2f}x ({speedup.lowest:.2f} to {speedup.highest:.2f})"


class SpeedSearch:
    def __init__(self, trials: Trials, start: Run) -> None:
        self._trials, self._start = trials, start
        self._reference = trials.reference(start, "original")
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
        winners = [one for one, alone in zip(valid, gains.alone, strict=True) if alone.wins]
        for candidate, alone in zip(valid, gains.alone, strict=True):
            candidate.verdict = "no measurable gain, at " * (not alone.wins) + describe(alone)
        if gains.group:
            self._try_group({valid[i]: gains.alone[i] for i in gains.group}, winners, valid, times)
        if winners and not outcome.kept and (objection := self._keep(winners, valid, times)):
            for candidate in winners:
                candidate.verdict = objection
        return outcome

    def _try_group(
        self,
        group: dict[Candidate, _native.Speedup],
        winners: list[Candidate],
        valid: list[Candidate],
        times: list[list[float]],
    ) -> None:
        chosen = [one for one in valid if one in group or one in winners]
        # They were picked for how they did in the earlier runs, so only new runs can test them.
        together = _native.compare_times(*self._time([winners, chosen]))
        objection = f"no measurable gain, also not in a group, at {describe(together)}"
        if together.wins:
            objection = self._keep(chosen, valid, times)
        for candidate, alone in group.items():
            candidate.verdict = objection or (
                f"{describe(alone)} is within the noise, but {len(group)} such edits "
                f"together give {describe(together)}"
            )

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
        return self._trials.sources.patched(self._start.version, edits)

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
        cures = [Cure([e for f in one.findings for e in f.edits], one.findings) for one in chosen]
        file = os.path.relpath(cures[0].edits[0].file)
        which = f"{len(chosen)} edits" if chosen[1:] else f"an edit in {file}"
        purpose = f"with {which}, to compare the results"
        trial = self._trials.attempt(self._start, cures, self._reference, purpose)
        if not isinstance(trial, Trial):
            return trial.reason
        if trial.run.faults:
            return f"with the edit, the program has a {trial.run.faults[0].rule} fault"
        if objection := self._trials.needs_gpu(trial):
            return objection
        self.outcome.trial = trial
        return ""

    def _time(self, choices: list[list[Candidate]]) -> list[list[float]]:
        """Runs them in turn, forwards and backwards, until the gain of each is settled."""
        times: list[list[float]] = [[] for _ in choices]
        order = list(zip(choices, times, strict=True))
        while not _native.measure_edits(times).is_settled:
            for chosen, own in order:
                count = f"{len(chosen) or 'no'} edit{'s' * (len(chosen) != 1)}"
                setup = Setup("off", is_timed=True)
                run = self._trials.run(self._version(chosen), f"timed, with {count}", setup)
                if not run.completed or run.seconds is None:
                    raise TimingError(f"a timed run has failed: {run.last_line}")
                own.append(run.seconds)
                self.outcome.timed_from_step = run.timed_from_step
            order.reverse()
        return times
