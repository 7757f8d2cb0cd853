"""What `devguard fix` says about causes, and about what its runs have shown."""

import dataclasses
import json
import os
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from _devguard import _native
from _devguard.fix import speed
from _devguard.fix.plans import Proposal, by_cause
from _devguard.fix.protocol import Place, name_of
from _devguard.fix.reference import Comparison
from _devguard.fix.runs import Run
from _devguard.fix.sources import real_path
from _devguard.fix.trials import FAILS_ON_SIMULATOR, UNPROVED, Trial, Trials
from _devguard.reports.results import Finding
from _devguard.source.edits import Cure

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


def _card(findings: list[Finding], explanation: dict[str, Any]) -> str:
    """In the layout of `devguard run`."""
    first = findings[0]
    if others := [place(f.site.file, f.site.line) for f in findings[1:]]:
        explanation["outcome"] = f"It also fails at {_some_of(others)}."
    fields = json.dumps(explanation | {"source": first.source}, ensure_ascii=False)
    return _native.format_finding(
        first.rule, dataclasses.astuple(first.site), fields.encode(errors="replace")
    )


def causes(findings: list[Finding], proposals: Sequence[Proposal] = ()) -> str:
    """Each gate of the history is a cause, and so is each patch of the other findings."""
    cards, covered = [], set()
    shares = Counter(line for p in proposals for choice in p.choices for line in {*choice.faults})
    for proposal in proposals:
        for choice in proposal.choices:
            gate = choice.gate
            own = [f for f in proposal.findings if (f.site.file, f.site.line) in choice.faults]
            covered |= set(map(id, own))
            message = f"{gate.subject} {gate.cause}."
            if not choice.faults:
                message += " So part of the work stays on the CPU, and has to move too."
            elif own and shares[own[0].site.file, own[0].site.line] == 1:
                message = own[0].message.partition("\n")[0] + "\n" + message
            cure = Cure(message=message, patches=[gate.patch])
            cards.append(
                _card(own or list(proposal.findings) or findings[:1], json.loads(cure.to_json()))
            )
    for cause in by_cause([finding for finding in findings if id(finding) not in covered]):
        first = dataclasses.asdict(cause[0])
        explanation = {key: first[key] for key in ("message", "hint", "edit", "further_fixes")}
        explanation["edits"] = [edit | {"proved": edit["safe"]} for edit in first["edits"]]
        cards.append(_card(cause, explanation))
    return "\n".join([f"{count(len(cards), 'cause')}, {count(len(findings), 'finding')}", *cards])


def edits_as_lines(trials: Trials, run: Run, proposal: Proposal) -> str:
    """The lines that a proposal has changed or added."""
    try:
        version = trials.sources.patched(run.version, proposal.edits)
    except ValueError:
        return "    (it does not apply)"
    return "\n".join(
        f"    {name_of(trials.sources.original(version, (file, line)))}:  "
        + version[Path(file)].splitlines()[line - 1].decode(errors="replace").strip()
        for file, line in sorted(trials.sources.changed(run.version, version))
    )


def what_remains(trials: Trials, first: Run, run: Run) -> list[str]:
    """What the patched program still copies or computes on the CPU, and what its run has missed."""

    def named(places: Iterable[Place]) -> str:
        lines = {trials.sources.original(run.version, (str(real_path(f)), n)) for f, n in places}
        return _some_of([*map(name_of, sorted(lines))]) if lines else ""

    unit = " per step" * (run.bytes_per_step is not None)
    now, before = (
        _native.format_bytes((r.bytes_per_step or 0) if unit else r.copied_bytes)
        for r in (run, first)
    )
    remarks = [f"patched, it copies {now}{unit} between host and GPU, and with repairs {before}."]
    if lines := named(place for log in run.logs for place in log.model_on_cpu):
        remarks.append(f"part of the model still runs on the CPU, at {lines}.")
    if lines := named(place for log in run.logs for place in log.losses_on_cpu):
        remarks.append(f"the loss at {lines} is still computed on the CPU.")
    if unreached := trials.unreached(run):
        remarks.append(
            f"not checked: {_some_of([*map(name_of, unreached)])}, which did not run, and "
            "would get a moved tensor."
        )
    return remarks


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


def _extent(run: Run, device: str = "") -> str:
    return (device or _device(run)) + f", up to step {run.setup.steps}" * bool(run.setup.steps)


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


def verdict(best: Trial, passes_strict_mode: bool, lacks_gpu: bool) -> str:
    """Only a patch that leaves no fault, difference or uncompared result is called verified."""
    agreement, gaps = _agreement(best.comparison, "repaired"), _gaps(best.comparison)
    was_simulated = not best.comparison.gaps.get(FAILS_ON_SIMULATOR)
    where = _extent(best.run, ("the CPU" + " and the simulated GPU" * was_simulated) * lacks_gpu)
    if difference := best.comparison.difference:
        gaps = f" But the CPU's results differ from the GPU's: {difference}.{gaps}"
    if not passes_strict_mode:
        return f"on {where}, each edit removes its fault, and {agreement}.{gaps}"
    if gaps or not best.comparison.agreeing.total():
        return f"on {where}, strict mode passes, and {agreement}.{gaps}"
    return f"verified on {where}: strict mode passes, and {agreement}."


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
