"""One card for each cause, in the terminal's order."""

from collections.abc import Mapping
from dataclasses import dataclass

from _devguard import _native
from _devguard.reports import diffs
from _devguard.reports.content import Finding
from _devguard.reports.source_files import SourceFile


@dataclass(frozen=True)
class Card:
    number: int
    findings: list[Finding]
    hunks: list[diffs.Hunk]
    title: str = ""
    notable: bool = True
    seconds: float | None = None  # What advice would save.
    cost: str = ""
    other_sites: str = ""
    witnesses: str = ""

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def is_advice(self) -> bool:
        return bool(self.lead.severity == "advice")

    @property
    def counts(self) -> dict[str, int]:
        """By action, since one cause can be repaired on one line and raised on another."""
        counts: dict[str, int] = {}
        for finding in self.findings:
            counts[finding.action] = counts.get(finding.action, 0) + finding.count
        return counts

    @property
    def diff_shows_site(self) -> bool:
        site = self.lead.site
        shown = ((hunk.file, row.number) for hunk in self.hunks for row in hunk.rows)
        return "\n" not in self.lead.source and (site.file, site.line) in shown


def cards(
    report: _native.Report, findings: list[Finding], sources: Mapping[str, SourceFile]
) -> list[Card]:
    result = []
    for number, cause in enumerate(report.causes(), 1):
        members = [findings[position] for position in cause.pop("members")]
        result.append(Card(number, members, diffs.hunks(members[0], sources), **cause))
    return result
