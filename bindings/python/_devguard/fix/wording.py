"""What `devguard fix` says about causes, and about what its runs have shown."""

import os
import textwrap

from _devguard.fix import speed
from _devguard.fix.protocol import name_of
from _devguard.fix.reference import Comparison
from _devguard.fix.runs import Run
from _devguard.fix.search import by_cause
from _devguard.fix.trials import UNPROVED, Trial, Trials
from _devguard.reports.results import Finding

_MAX_NAMED = 4


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{('es' if noun.endswith('s') else 's') * (number != 1)}"


def listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _some_of(items: list[str]) -> str:
    return listed(
        items[:_MAX_NAMED] + [f"{len(items) - _MAX_NAMED} more"] * bool(items[_MAX_NAMED:])
    )


def place(file: str, line: int) -> str:
    return f"{os.path.relpath(file) if os.path.isabs(file) else file}:{line}"


def causes(findings: list[Finding]) -> str:
    groups = by_cause(findings)
    lines = [f"{count(len(groups), 'cause')}, {count(len(findings), 'finding')}"]
    for cause in groups:
        first, where = cause[0], cause[0].edit or cause[0].site
        sites = [place(f.site.file, f.site.line) for f in cause]
        text = " ".join(first.message.splitlines())
        lines.append(f"  {place(where.file, where.line)}  {text} It fails at {listed(sites)}.")
        if first.hint and not first.edits:
            lines.append(textwrap.indent(first.hint, "    "))
    return "\n".join(lines)


def _agreement(comparison: Comparison, reference: str) -> str:
    parts = [count(number, noun) for noun, number in comparison.agreeing.items() if number]
    if not parts:
        return "no result was compared"
    verb = "equals that" if comparison.agreeing.total() == 1 else "equal those"
    return f"{listed(parts)} {verb} of the {reference} run"


def _gaps(comparison: Comparison) -> str:
    gaps = [f"{_some_of([*what])}, since {why}" for why, what in comparison.gaps.items() if what]
    return f" Not compared: {'; '.join(gaps)}." if gaps else ""


def _device(run: Run) -> str:
    return "the simulated GPU" if run.simulated else "the GPU"


def _extent(run: Run) -> str:
    return _device(run) + f", up to step {run.setup.steps}" * bool(run.setup.steps)


def held_draws(trials: Trials, run: Run) -> list[str]:
    places = {trials.sources.original(run.version, p) for log in run.logs for p in log.held_draws}
    if not places:
        return []
    return [
        f"with the patch, the GPU draws the numbers at {_some_of([*map(name_of, sorted(places))])}."
        " They will be other ones, and as random. The comparison used the CPU's."
    ]


def left(finding: Finding, line: str, reason: str) -> str:
    untried = f"\n  Check this edit yourself:\n{textwrap.indent(finding.hint, '    ')}"
    # Without a repair, there is no right result to judge the edit by.
    is_unjudged = bool(finding.edits) and (finding.action == "raised" or UNPROVED in reason)
    return f"left {finding.rule} at {line}: {reason}.{untried * is_unjudged}"


def verdict(best: Trial, passes_strict_mode: bool) -> str:
    """Only a patch that leaves no fault and no result uncompared is called verified."""
    agreement, gaps = _agreement(best.comparison, "repaired"), _gaps(best.comparison)
    if not passes_strict_mode:
        return f"on {_extent(best.run)}, each edit removes its fault, and {agreement}.{gaps}"
    if gaps or not best.comparison.agreeing.total():
        return f"on {_extent(best.run)}, strict mode passes, and {agreement}.{gaps}"
    return f"verified on {_extent(best.run)}: strict mode passes, and {agreement}."


def speed_outcome(trials: Trials, start: Run, outcome: speed.Outcome) -> list[str]:
    remarks = []
    for candidate in outcome.candidates:
        first = candidate.findings[0]
        decision = "kept" if candidate in outcome.kept else "dropped"
        line = name_of(trials.line_of(start, first))
        remarks.append(f"{decision} the edit for {first.rule} at {line}: {candidate.verdict}.")
    if not (outcome.kept and outcome.speedup and outcome.trial):
        return [*remarks, "no edit made the program measurably faster."]
    device = _device(start) + ", which says little about a real one" * start.simulated
    begin = "the first optimizer step" if outcome.timed_from_step else "`import torch`"
    comparison = outcome.trial.comparison
    return [
        *remarks,
        f"speed-up {speed.describe(outcome.speedup)} on {device}: the median and range of "
        f"{outcome.pairs} alternating pairs of runs, timed from {begin} to the end.",
        f"with these edits, {_agreement(comparison, 'original')}.{_gaps(comparison)}",
    ]
