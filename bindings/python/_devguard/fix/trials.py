"""Runs the program with a patch, and judges by what the run shows whether the patch may stay."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from _devguard.fix.distortion import distorted
from _devguard.fix.protocol import Place, Setup, name_of
from _devguard.fix.reference import Comparison, Reference
from _devguard.fix.runs import Program, Run
from _devguard.fix.sources import Sources, Version, real_path
from _devguard.reports.results import Finding, TextEdit
from _devguard.source.edits import KEEPS_MEMORY

MAX_CURES_AT_ONCE = 32  # Each takes one bit of a mark.

NO_GPU = "no GPU"  # The cause of the findings of bindings/rules/no_gpu.cc.
FAILS_ON_SIMULATOR = "the original fails there"
_OTHER_NUMBERS = "the GPU's generator draws other numbers"
UNPROVED = "the edit might change the result, and "


@dataclass(frozen=True)
class Cure:
    edits: Sequence[TextEdit]
    findings: Sequence[Finding]
    readers: frozenset[Place] = frozenset()  # The lines that get a tensor which it moves.
    # The lines that it leaves alone, although they may need a GPU.
    undecided: frozenset[Place] = field(default=frozenset(), kw_only=True)

    @property
    def needs_proof(self) -> bool:
        is_exempt = self.changes_results or self.ports or self.only_keeps_memory
        return not (is_exempt or all(edit.safe for edit in self.edits))

    @property
    def only_keeps_memory(self) -> bool:
        """It only adds a reference to a graph's input, as the repair has done."""
        kinds = {(f.cause.partition(":")[0], f.action) for f in self.findings}
        return kinds == {(KEEPS_MEMORY, "migrated")}

    @property
    def ports(self) -> bool:
        """It makes GPU code run without one. That code had no results here that it could change."""
        return any(finding.cause == NO_GPU for finding in self.findings)

    @property
    def changes_results(self) -> bool:
        """A stale graph that has no repair gives wrong results, which its cure must not keep."""
        return any(f.rule == "stale-graph" and f.action == "observed" for f in self.findings)


@dataclass(frozen=True)
class Trial:
    run: Run
    comparison: Comparison  # Only a port's may have a difference: that from the simulated GPU.


@dataclass(frozen=True)
class Rejection:
    reason: str
    culprits: Sequence[Cure] = ()  # Empty if any of the cures may be to blame.


def without_reference() -> Comparison:
    comparison = Comparison()
    comparison.gaps["those of a stale graph are wrong"]["the results before the patch"] = None
    return comparison


class Trials:
    def __init__(self, program: Program, sources: Sources, progress: Callable[[str], None]) -> None:
        self.program, self.sources, self.progress = program, sources, progress
        self.runs = 0
        self.lacks_gpu = False  # The program has asked for one, and the CPU has stood in.
        self._fault_lines: set[Place] = set()  # As they were numbered at first.
        self._readers: set[Place] = set()
        # With no line to watch it does not stop early, and so gets as far as any patched run.
        self._original_runs_without_gpu = functools.cache(
            lambda: self._run_without_gpu({}, "as it is", frozenset()).completed
        )
        self._on_simulator: dict[bool, Reference] = {}

    def run(self, version: Version, purpose: str, setup: Setup) -> Run:
        self.runs += 1
        self.progress(f"run {self.runs}: {purpose}")
        return self.program.run(version, self.sources.files(version), setup)

    def reference(self, run: Run, name: str) -> Reference:
        again = dataclasses.replace(
            run.setup, skews_meters=True, surveys=False, watched=frozenset(), marks={}
        )
        purpose = f"the {name} program again, to see what repeats"
        return Reference(run, self.sources, lambda: self.run(run.version, purpose, again), name)

    def line_of(self, run: Run, finding: Finding) -> Place:
        """As it was numbered before any patch."""
        site = str(real_path(finding.site.file)), finding.site.line
        return self.sources.original(run.version, site)

    def attempt(
        self, base: Run, cures: Sequence[Cure], reference: Reference, purpose: str
    ) -> Trial | Rejection:
        """The patched run, or why the patch may not stay."""
        if (unsafe := [cure for cure in cures if cure.needs_proof]) and not reference.run.completed:
            return Rejection(
                UNPROVED + "the program stops before the patch, so no run can rule that out", unsafe
            )
        try:
            version = self._patched(base, cures)
            without_each = [self._patched(base, [c for c in cures if c is not x]) for x in cures]
        except ValueError as error:
            return Rejection(str(error))
        marks: dict[Place, int] = {}
        for bit, (cure, before) in enumerate(zip(cures, without_each, strict=True)):
            sites = self.sources.current(version, {self.line_of(base, f) for f in cure.findings})
            for place in sites | self.sources.changed(before, version):
                marks[place] = marks.get(place, 0) | 1 << bit
        # A file that a library has generated is gone, and has another name in the next run.
        lines = (self.line_of(base, fault) for fault in base.faults)
        self._fault_lines |= {line for line in lines if os.path.exists(line[0])}
        self._readers |= {self.sources.original(base.version, p) for c in cures for p in c.readers}
        undecided = {self.sources.original(base.version, p) for c in cures for p in c.undecided}
        watched = self.sources.current(version, self._fault_lines | self._readers | undecided)
        edited = self.sources.changed({}, version)
        setup = Setup(watched=watched, edited=edited, marks=marks, draws=reference.run.draws)
        run = self.run(version, purpose, setup)
        if run.status is None:
            return Rejection(
                f"with the edit, the program runs for more than {self.program.timeout:g} s"
            )
        if not run.completed and not run.stopped_at_fault:
            return Rejection(f"with the edit, the program fails: {run.last_line}")
        # A port puts a call such as synchronize() under a test for the GPU.
        must_run = set() if any(cure.ports for cure in cures) else self._fault_lines
        if run.completed and (skipped := [p for p in self.unreached(run) if p in must_run]):
            return Rejection(
                f"with the edit, {name_of(skipped[0])} no longer runs, so its fault may remain"
            )
        if any(cure.changes_results for cure in cures):
            return Trial(run, without_reference())
        patched = {self.sources.original(version, place) for place in edited | marks.keys()}
        comparison = reference.compare(run, patched | self._fault_lines)
        if comparison.difference:
            return Rejection(f"with the edit, {comparison.difference}")
        for place in undecided.intersection(self.unreached(run)):
            comparison.gaps["code that did not run may still need a GPU"][name_of(place)] = None
        for bit, (cure, before) in enumerate(zip(cures, without_each, strict=True)):
            is_proved = not cure.needs_proof or comparison.proved >> bit & 1
            if not is_proved and not self._results_follow(before, run, reference):
                return Rejection(
                    UNPROVED + "no result that could be compared depends on it", [cure]
                )
        return Trial(run, comparison)

    def _patched(self, base: Run, cures: Sequence[Cure]) -> Version:
        return self.sources.patched(base.version, [edit for cure in cures for edit in cure.edits])

    def unreached(self, run: Run) -> list[Place]:
        """The watched lines that have not run, as they were numbered at first."""
        watched, reached = (
            {self.sources.original(run.version, place) for place in places}
            for places in (run.setup.watched, run.lines_run)
        )
        return sorted(watched - reached)

    def _results_follow(self, before: Version, run: Run, reference: Reference) -> bool:
        """Whether the results change if the edit gives other numbers.

        The marks only follow torch's tensors, and not a number on the host or a CuPy array.
        """
        version, changed = dict(run.version), self.sources.changed(before, run.version)
        for path, content in run.version.items():
            if lines := {line for file, line in changed if file == str(path)}:
                version[path] = distorted(
                    before.get(path, self.sources.content(path)), content, lines
                )
        if version == run.version:
            return False
        purpose = "with other numbers from that edit, to see whether the results depend on it"
        setup = dataclasses.replace(run.setup, surveys=False)
        return reference.has_changed(run, self.run(version, purpose, setup))

    def _run_without_gpu(self, version: Version, name: str, watched: frozenset[Place]) -> Run:
        setup = Setup("off", without_gpu=True, watched=watched)
        return self.run(version, f"{name}, for a few steps without a GPU", setup)

    def _original_on_simulator(self, draws: dict[int, bytes]) -> Reference:
        """With `draws`, it takes its random numbers from the CPU. Each kind runs once."""
        if (holds := bool(draws)) not in self._on_simulator:
            purpose = "as it is, on the simulated GPU" + ", with the CPU's random numbers" * holds
            run = self.run({}, purpose, Setup(simulates=True, surveys=False, draws=draws))
            self._on_simulator[holds] = self.reference(run, "simulated")
        return self._on_simulator[holds]

    def breaks_on_gpu(self, trial: Trial) -> str:
        """Why the patch changes what the program does on the simulated GPU, or nothing."""
        original = self._original_on_simulator({})
        if not original.run.completed:
            trial.comparison.gaps[FAILS_ON_SIMULATOR]["the simulated GPU's results"] = None
            return ""
        run = self.run(trial.run.version, "patched, on the simulated GPU", original.run.setup)
        if not run.completed:
            return f"with the edit, the program fails on the simulated GPU: {run.last_line}"
        if len(run.faults) > len(original.run.faults):
            return "with the edit, the program has more faults on the simulated GPU"
        if difference := self._compare(original, run, trial):
            return f"with the edit, on the simulated GPU, {difference}"
        self._compare_cpu_with_gpu(original, trial)
        return ""

    def _compare(self, original: Reference, run: Run, trial: Trial) -> str:
        """Returns the first difference, and adds what was not compared to the trial."""
        lines = self.sources.changed({}, run.version)
        comparison = original.compare(run, {self.sources.original(run.version, p) for p in lines})
        for reason, subjects in comparison.gaps.items():
            trial.comparison.gaps[reason] |= subjects
        return comparison.difference

    def _compare_cpu_with_gpu(self, original: Reference, trial: Trial) -> None:
        """The patch may stay if they differ, as a program may mean to do less on a CPU."""
        if original.run.has_drawn_on_gpu:
            held = self._original_on_simulator(trial.run.draws)
            original = held if held.run.completed else original
        difference = self._compare(original, trial.run, trial)
        if difference and original.run.has_drawn_on_gpu:
            trial.comparison.gaps[_OTHER_NUMBERS]["the CPU's results with the GPU's"] = None
        else:
            trial.comparison.difference = difference

    def needs_gpu(self, trial: Trial) -> str:
        """Why the patch breaks a program that ran without a GPU, or nothing."""
        version = trial.run.version
        edited = self.sources.changed({}, version)
        watched = edited | self.sources.current(version, self._fault_lines)
        run = self._run_without_gpu(version, "patched", watched)
        # If it fails before any edit has run, so does the original.
        has_met_edit = not run.lines_run.isdisjoint(edited)
        if not run.completed and has_met_edit and self._original_runs_without_gpu():
            return f"with the edit, the program no longer runs without a GPU: {run.last_line}"
        if run.was_cut_short and (unreached := self.unreached(run)):
            reason = "the CPU did not get that far in time"
            trial.comparison.gaps[reason][f"{name_of(unreached[0])} without a GPU"] = None
        return ""
