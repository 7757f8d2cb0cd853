"""Tries patches one cause at a time, as `cargo fix` does: apply, run again, drop what fails."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from _devguard.fix.protocol import Place, name_of
from _devguard.fix.reference import Comparison, Reference
from _devguard.fix.runs import Run
from _devguard.fix.sources import real_path
from _devguard.fix.trials import MAX_CURES_AT_ONCE, Cure, Trial, Trials
from _devguard.reports.results import Finding, TextEdit

MAX_RUNS = 40  # No further edit is tried after this many.
MAX_PATCHES_OF_CAUSE = 5
# A cure may uncover or make another fault. This many in a row are cured before it is judged.
MAX_FOLLOW_UPS = 2
# From this many causes, all of them are first tried in one run.
MIN_CAUSES_AT_ONCE = 4

Patch = Sequence[TextEdit]
Line = tuple[str, Place]  # The rule, and the line before any patch.

_NO_EDIT = "no edit is known that cures it"
_NO_PROGRESS = "with the edit, the program has no fewer faults"


def by_cause(findings: list[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.cause or (finding.rule, finding.site), []).append(finding)
    return sorted(groups.values(), key=len, reverse=True)


def _place(patch: Patch) -> tuple[object, ...]:
    """The same for patches that differ only in how they spell the device."""
    return tuple(
        (e.file, e.line, e.column, e.text.partition("(")[0].partition("=")[0]) for e in patch
    )


def _patches(finding: Finding) -> list[Patch]:
    return [patch for patch in (finding.edits, *finding.alternatives) if patch]


@dataclass
class Search:
    trials: Trials
    reference: Reference
    # For each cause that is left, why its first patch was dropped.
    reasons: dict[object, str] = field(default_factory=dict)

    def line_of(self, run: Run, finding: Finding) -> Line:
        return finding.rule, self.trials.line_of(run, finding)

    def key_of(self, run: Run, finding: Finding) -> object:
        """Names a cause in a way that holds while other patches move its lines."""
        return (
            (finding.edits[0].file, finding.hint) if finding.edits else self.line_of(run, finding)
        )

    def improve(self) -> Trial:
        """The best version that has passed its trial."""
        best, tried_at_once = Trial(self.reference.run, Comparison()), False
        while True:
            run = best.run
            causes = [c for c in by_cause(run.faults) if self.key_of(run, c[0]) not in self.reasons]
            if not causes:
                return best
            # Only after a first cure, which often takes other findings with it.
            if run.version and len(causes) >= MIN_CAUSES_AT_ONCE and not tried_at_once:
                tried_at_once = True
                cures = [Cure(cause[0].edits, cause) for cause in causes if cause[0].edits]
                outcome = self._attempt(run, cures[:MAX_CURES_AT_ONCE])
                if isinstance(outcome, Trial) and self._objection(run, outcome, []):
                    continue
            else:
                outcome = self._cure(run, causes[0], MAX_FOLLOW_UPS)
                if isinstance(outcome, str):
                    self.reasons[self.key_of(run, causes[0][0])] = outcome
            if isinstance(outcome, Trial):
                best = outcome
                # Now that the program gets further, later edits have something to be compared with.
                if not self.reference.run.completed:
                    self.reference = self.trials.reference(best.run, self.reference.name)

    def _cure(self, run: Run, cause: list[Finding], follow_ups: int) -> Trial | str:
        # A patch that several findings ask for is nearer to their cause.
        support = Counter(place for f in run.faults for place in {*map(_place, _patches(f))})
        patches = sorted(_patches(cause[0]), key=lambda patch: -support[_place(patch)])
        reasons, detours = [], []
        for patch in patches[:MAX_PATCHES_OF_CAUSE]:
            runs = self.trials.runs
            trial = self._attempt(run, [Cure(patch, cause)])
            reason = trial if isinstance(trial, str) else self._objection(run, trial, cause)
            if isinstance(trial, Trial):
                if not reason:
                    return trial
                if reason == _NO_PROGRESS and self.key_of(run, cause[0]) not in self._keys(
                    trial.run
                ):
                    detours.append(trial)
            reasons.append(reason)
            if self.trials.runs > runs:
                self.trials.progress(f"  not kept: {reason}")
        for trial in detours[:1] if follow_ups else ():
            while new := [
                c
                for c in by_cause(trial.run.faults)
                if self.key_of(trial.run, c[0]) not in self._keys(run)
            ]:
                if isinstance(outcome := self._cure(trial.run, new[0], follow_ups - 1), str):
                    break
                trial = outcome
            if not self._objection(run, trial, cause):
                return trial
        return reasons[0] if reasons else _NO_EDIT

    def _keys(self, run: Run) -> set[object]:
        return {self.key_of(run, finding) for finding in run.faults}

    def _attempt(self, run: Run, cures: list[Cure]) -> Trial | str:
        if self.trials.runs >= MAX_RUNS:
            return f"the limit of {MAX_RUNS} runs was reached"
        if not cures:
            return _NO_EDIT
        first = cures[0].edits[0]
        place = self.trials.sources.original(run.version, (str(real_path(first.file)), first.line))
        return self.trials.attempt(run, cures, self.reference, f"with an edit at {name_of(place)}")

    def _objection(self, before: Run, trial: Trial, cause: list[Finding]) -> str:
        if not self._is_progress(before, trial.run, cause):
            return _NO_PROGRESS
        return self.trials.needs_gpu(trial)

    def _counts(self, run: Run) -> Counter[Line]:
        counts: Counter[Line] = Counter()
        for finding in run.faults:
            counts[self.line_of(run, finding)] += finding.count
        return counts

    def _is_progress(self, before: Run, after: Run, cause: list[Finding]) -> bool:
        old, new = self._counts(before), self._counts(after)
        if before.completed:
            return after.completed and new < old
        # Past the fault that stopped it, the program may meet others.
        stops = {self.line_of(before, f) for f in cause if f.action == "raised"}
        return not stops & new.keys() if stops else new < old
