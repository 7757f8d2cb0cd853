"""What to try next: a cure for each cause of a run's faults, from its history or its findings."""

import contextlib
import dataclasses
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import decode_source

from _devguard.causes.network import Choice
from _devguard.cures.no_gpu import Port
from _devguard.fix.runs import Run
from _devguard.fix.sources import Sources, real_path
from _devguard.fix.trials import NO_GPU, Cure
from _devguard.reports.results import Finding, TextEdit
from _devguard.source.edits import Patch, without_device
from _devguard.source.index import Source


@dataclass(frozen=True)
class Proposal(Cure):
    choices: Sequence[Choice] = ()  # If the history has given it. They only work together.
    names: Sequence[object] = ()  # Of its edits, the most doubtful first.


def by_cause(findings: list[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.cause or (finding.rule, finding.site), []).append(finding)
    return sorted(groups.values(), key=len, reverse=True)


def _edits_of(patch: Patch) -> list[TextEdit]:
    rows = (change.as_edit() for change in patch)
    return [TextEdit(**{f.name: row[f.name] for f in dataclasses.fields(TextEdit)}) for row in rows]


def _places(edits: Sequence[TextEdit]) -> set[object]:
    """Several new lines can go to one place."""
    return {(e.file, e.line, e.column, e.text * e.text.endswith("\n")) for e in edits}


class Planner:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._loaded: set[str] = set()  # A patched run does not list its files again.
        self.dropped: set[object] = set()  # The names of edits that are not tried again.

    def _name(self, run: Run, edits: Sequence[TextEdit]) -> object:
        """It holds while other patches move the lines, however the edit spells the device."""
        return tuple(
            (
                self._sources.original(run.version, (str(real_path(e.file)), e.line)),
                e.column,
                without_device(e.text),
            )
            for e in edits
        )

    def propose(self, run: Run) -> list[Proposal]:
        proposals = self._from_history(run)
        covered = {id(finding) for proposal in proposals for finding in proposal.findings}
        if absent := [finding for finding in run.faults if finding.cause == NO_GPU]:
            proposals += self._port(run, absent)
            covered |= set(map(id, absent))
        for cause in by_cause([finding for finding in run.faults if id(finding) not in covered]):
            for patch in cause[0].edits, *cause[0].alternatives:
                if patch and (name := self._name(run, patch)) not in self.dropped:
                    # Two findings in one statement may each have a patch for both.
                    same = (
                        at for at, p in enumerate(proposals) if _places(patch) <= _places(p.edits)
                    )
                    if (at := next(same, None)) is None:
                        proposals.append(Proposal(patch, cause, names=[name]))
                    else:
                        findings = [*proposals[at].findings, *cause]
                        proposals[at] = dataclasses.replace(proposals[at], findings=findings)
                    break
        return proposals

    def _port(self, run: Run, faults: list[Finding]) -> list[Proposal]:
        """One patch for all the user's files that the run has loaded, with few copies at first."""
        self._loaded |= {file for log in run.logs for file in log.files}
        self._loaded |= {edit.file for fault in faults for edit in fault.edits}  # Also a notebook.
        files: list[tuple[Source, list[Finding]]] = []
        for path in sorted(set(map(real_path, self._loaded))):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                text = decode_source(run.version.get(path) or self._sources.content(path))
                if any(word in text for word in ("cuda", "cpu", "pin_memory", ".to(")):
                    own = [fault for fault in faults if real_path(fault.site.file) == path]
                    files.append((Source(str(path), io.StringIO(text).readlines()), own))
        for copies in False, True:
            ports = {
                file.file: Port(
                    file,
                    [fault.site.line for fault in own],
                    # A module's move fails inside torch, and takes no copy=.
                    [fault.site.line for fault in own if not fault.inside] if copies else None,
                )
                for file, own in files
            }
            patch = [change for port in ports.values() for change in port.patch()]
            patch = patch or [c for port in ports.values() for c in port.for_given_devices()]
            name = self._name(run, edits := _edits_of(patch)), tuple(edit.text for edit in edits)
            if edits and name not in self.dropped:
                left = frozenset((file, n) for file, port in ports.items() for n in port.undecided)
                return [Proposal(edits, faults, names=[name], undecided=left)]
        return []

    def _from_history(self, run: Run) -> list[Proposal]:
        strays = [finding for finding in run.faults if finding.rule == "mixed-devices"]
        repaired = sum(finding.bytes for finding in strays)
        groups: dict[object, list[Choice]] = {}
        known: set[object] = set()  # Each rank finds the same gates.
        for network in filter(None, (log.network for log in run.logs)):
            gates = {gate.key: gate for gate in network.all_gates()} if self.dropped else {}
            banned = {
                key
                for key, g in gates.items()
                if self._name(run, _edits_of(g.patch)) in self.dropped
            }
            for choice in network.choose(banned, max(run.copied_bytes - repaired, 0)):
                if choice.gate.key not in known:
                    known.add(choice.gate.key)
                    groups.setdefault(choice.group, []).append(choice)
        proposals = []
        for choices in groups.values():
            lines = {line for choice in choices for line in choice.faults}
            findings = [f for f in strays if (f.site.file, f.site.line) in lines]
            own = sorted((choice.gate for choice in choices), key=lambda gate: -gate.blemish)
            readers = frozenset((str(real_path(f)), n) for gate in own for f, n in gate.readers)
            edits = [edit for gate in own for edit in _edits_of(gate.patch)]
            names = [self._name(run, _edits_of(gate.patch)) for gate in own]
            # Without a fault, it only keeps part of the loss off the CPU.
            if findings or not lines:
                proposals.append(Proposal(edits, findings, readers, choices, names))
        return proposals
