"""Tries the cures of all causes in one run, and parts them only to find one that fails."""

import os
from collections import Counter
from dataclasses import dataclass, field

from _devguard.fix.plans import Planner, Proposal
from _devguard.fix.protocol import Place
from _devguard.fix.reference import Comparison, Reference
from _devguard.fix.runs import Run
from _devguard.fix.trials import MAX_CURES_AT_ONCE, Rejection, Trial, Trials
from _devguard.fix.wording import count, edits_as_lines
from _devguard.reports.results import Finding

MAX_RUNS = 40  # No further edit is tried after this many.
MAX_TRIES_OF_FAULT = 4
# A cure may uncover or make another fault. This many rounds follow before it is judged.
MAX_FOLLOW_UPS = 2

Line = tuple[str, Place]  # The rule, and the line before any patch.

_NO_EDIT = "no edit is known that cures it"
_NO_PROGRESS = "with the edit, the program has no fewer faults"


@dataclass
class Search:
    trials: Trials
    planner: Planner
    reference: Reference
    _reasons: dict[Line, list[str]] = field(default_factory=dict)  # Why its edits were dropped.

    def _line_of(self, run: Run, finding: Finding) -> Line:
        return finding.rule, self.trials.line_of(run, finding)

    def reason(self, run: Run, finding: Finding) -> str:
        """Why a fault is left."""
        limit = f"the limit of {MAX_RUNS} runs was reached"
        unknown = f"its cause was not traced: {run.hint_failure}" if run.hint_failure else _NO_EDIT
        default = limit if self.trials.runs >= MAX_RUNS else unknown
        return self._reasons.get(self._line_of(run, finding), [default])[0]

    def _proposals(self, run: Run) -> list[Proposal]:
        def has_tries_left(finding: Finding) -> bool:
            return len(self._reasons.get(self._line_of(run, finding), ())) < MAX_TRIES_OF_FAULT

        proposals = self.planner.propose(run) if run.faults else []
        proposals = [p for p in proposals if all(map(has_tries_left, p.findings))]
        # The others go first, so that they are still compared.
        return ([p for p in proposals if not p.changes_results] or proposals)[:MAX_CURES_AT_ONCE]

    def improve(self) -> Trial:
        """The best version that has passed its trial."""
        best, at_once = Trial(self.reference.run, Comparison()), MAX_CURES_AT_ONCE
        gaps: dict[str, dict[str, None]] = {}
        while self.trials.runs < MAX_RUNS and (proposals := self._proposals(best.run)[:at_once]):
            outcome = self._attempt(best.run, proposals)
            if isinstance(outcome, Trial):
                best = outcome
                # Now that the program gets further, later edits have something to be compared with.
                is_outdated = any(proposal.changes_results for proposal in proposals)
                if is_outdated or not self.reference.run.completed:
                    self.reference = self.trials.reference(best.run, self.reference.name)
                gaps |= best.comparison.gaps if is_outdated else {}
            elif outcome.culprits or len(proposals) == 1:
                for proposal in proposals:
                    if proposal in (outcome.culprits or proposals):
                        self._drop(best.run, proposal, outcome.reason)
                at_once = MAX_CURES_AT_ONCE
            else:
                self.trials.progress(f"  not kept together: {outcome.reason}")
                at_once = len(proposals) // 2
        best.comparison.gaps |= gaps
        return best

    def _drop(self, run: Run, proposal: Proposal, reason: str) -> None:
        self.planner.dropped.add(proposal.names[0])
        for line in {self._line_of(run, finding) for finding in proposal.findings}:
            self._reasons.setdefault(line, []).append(reason)
        self.trials.progress(f"  not kept: {reason}\n{edits_as_lines(self.trials, run, proposal)}")

    def _run(self, base: Run, proposals: list[Proposal]) -> Trial | Rejection:
        number = sum(len(proposal.names) for proposal in proposals)
        files = sorted({os.path.relpath(edit.file) for p in proposals for edit in p.edits})
        purpose = f"with {count(number, 'edit')} in {', '.join(files)}"
        return self.trials.attempt(base, proposals, self.reference, purpose)

    def _attempt(self, before: Run, proposals: list[Proposal]) -> Trial | Rejection:
        trial = self._run(before, proposals)
        aims = {self._line_of(before, f) for proposal in proposals for f in proposal.findings}
        for _ in range(MAX_FOLLOW_UPS):
            if not isinstance(trial, Trial) or self._is_progress(before, trial.run, aims):
                break
            old, run = self._counts(before), trial.run
            new = [
                p
                for p in self._proposals(run)
                if any(self._line_of(run, f) not in old for f in p.findings)
            ]
            if not new:
                break
            trial = self._run(run, new)
            trial = Rejection(trial.reason) if isinstance(trial, Rejection) else trial
        if isinstance(trial, Rejection):
            return trial
        if not self._is_progress(before, trial.run, aims):
            return Rejection(_NO_PROGRESS)
        check = self.trials.breaks_on_gpu if self.trials.lacks_gpu else self.trials.needs_gpu
        return Rejection(reason) if (reason := check(trial)) else trial

    def _counts(self, run: Run) -> Counter[Line]:
        counts: Counter[Line] = Counter()
        for finding in run.faults:
            counts[self._line_of(run, finding)] += finding.count
        return counts

    def _is_progress(self, before: Run, after: Run, aims: set[Line]) -> bool:
        old, new = self._counts(before), self._counts(after)
        if before.completed:
            return after.completed and new < old
        # Past the fault that stopped it, the program may meet others.
        stops = aims & {self._line_of(before, f) for f in before.faults if f.action == "raised"}
        return not stops & new.keys() if stops else new < old
