"""Tries patches one cause at a time, as `cargo fix` does: apply, run again, drop what fails."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from _devguard.fix.reference import Reference
from _devguard.fix.runs import Program, Run
from _devguard.fix.sources import Sources, Version, real_path
from _devguard.reports.results import Finding, TextEdit

MAX_RUNS = 30
MAX_PATCHES_OF_CAUSE = 5
# A cure may uncover or make another fault. This many in a row are cured before it is judged.
MAX_FOLLOW_UPS = 2
# From this many causes, all of them are first tried in one run.
MIN_CAUSES_AT_ONCE = 4

Patch = Sequence[TextEdit]
Line = tuple[str, str, int]  # The rule, the file, and the line before any patch.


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
    program: Program
    sources: Sources
    progress: Callable[[str], None]
    runs: int = 0
    # For each cause that is left, why its first patch was dropped.
    reasons: dict[object, str] = field(default_factory=dict)

    def run(self, version: Version, purpose: str, mode: str = "migrate") -> Run:
        self.runs += 1
        self.progress(f"run {self.runs}: {purpose}")
        return self.program.run(version, mode)

    def line_of(self, run: Run, finding: Finding) -> Line:
        site = finding.site
        return (
            finding.rule,
            str(real_path(site.file)),
            self.sources.original_line(run.version, site.file, site.line),
        )

    def key_of(self, run: Run, finding: Finding) -> object:
        """Names a cause in a way that holds while other patches move its lines."""
        return (
            (finding.edits[0].file, finding.hint) if finding.edits else self.line_of(run, finding)
        )

    def improve(self, run: Run, reference: Reference) -> Run:
        """The run of the best version that could be verified."""
        tried_at_once = False
        while True:
            causes = [c for c in by_cause(run.faults) if self.key_of(run, c[0]) not in self.reasons]
            if not causes:
                return run
            # Only after a first cure, which often takes other findings with it.
            if run.version and len(causes) >= MIN_CAUSES_AT_ONCE and not tried_at_once:
                tried_at_once = True
                trial = self._attempt(run, [e for c in causes for e in c[0].edits], reference)
                if isinstance(trial, Run) and self._is_progress(run, trial, []):
                    run = trial
                    continue
            outcome = self._cure(run, causes[0], reference, MAX_FOLLOW_UPS)
            if isinstance(outcome, Run):
                run = outcome
            else:
                self.reasons[self.key_of(run, causes[0][0])] = outcome

    def _cure(
        self, run: Run, cause: list[Finding], reference: Reference, follow_ups: int
    ) -> Run | str:
        # A patch that several findings ask for is nearer to their cause.
        support = Counter(place for f in run.faults for place in {*map(_place, _patches(f))})
        patches = sorted(_patches(cause[0]), key=lambda patch: -support[_place(patch)])
        # One finding may show that the usual cure is in doubt, as a write to a host copy does.
        doubtful = any(
            f.action == "raised" and not any(e.safe for p in _patches(f) for e in p) for f in cause
        )
        reasons, detours = [], []
        for patch in patches[:MAX_PATCHES_OF_CAUSE]:
            runs = self.runs
            trial = self._attempt(run, patch, reference, doubtful)
            if isinstance(trial, Run) and self._is_progress(run, trial, cause):
                return trial
            if isinstance(trial, Run) and self.key_of(run, cause[0]) not in self._keys(trial):
                detours.append(trial)
            reasons.append(
                trial
                if isinstance(trial, str)
                else "with the edit, the program has no fewer faults"
            )
            if self.runs > runs:
                self.progress(f"  not kept: {reasons[-1]}")
        for trial in detours[:1] if follow_ups else ():
            while new := [
                c for c in by_cause(trial.faults) if self.key_of(trial, c[0]) not in self._keys(run)
            ]:
                if isinstance(outcome := self._cure(trial, new[0], reference, follow_ups - 1), str):
                    break
                trial = outcome
            if self._is_progress(run, trial, cause):
                return trial
        return reasons[0] if reasons else "no edit is known that cures it"

    def _keys(self, run: Run) -> set[object]:
        return {self.key_of(run, finding) for finding in run.faults}

    def _attempt(
        self, run: Run, patch: Patch, reference: Reference, doubtful: bool = False
    ) -> Run | str:
        """The patched run, or why it does not count."""
        unproved = "the edit might change the result, and the repaired run cannot rule that out"
        needs_proof = doubtful or not all(edit.safe for edit in patch)
        if self.runs >= MAX_RUNS:
            return f"the limit of {MAX_RUNS} runs was reached"
        if not patch:
            return "no edit is known that cures it"
        if needs_proof and not reference.can_vouch:
            return unproved
        try:
            version = self.sources.patched(run.version, patch)
        except ValueError as error:
            return str(error)
        line = self.sources.original_line(run.version, patch[0].file, patch[0].line)
        trial = self.run(version, f"with an edit at {os.path.relpath(patch[0].file)}:{line}")
        if trial.status is None:
            return f"with the edit, the program runs for more than {self.program.timeout:g} s"
        if not trial.completed and not trial.stopped_at_fault:
            return f"with the edit, the program fails: {trial.last_line}"
        if difference := reference.difference(trial):
            return f"with the edit, {difference}"
        return unproved if needs_proof and not reference.can_vouch else trial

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
