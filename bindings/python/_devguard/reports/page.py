"""A report as HTML. The templates escape everything that they are given."""

import base64
import functools
import hashlib
from pathlib import Path

import jinja2

from _devguard import _native
from _devguard.reports import diffs
from _devguard.reports.cards import Card, cards
from _devguard.reports.content import Site, content_of
from _devguard.reports.costs import COLUMNS, Costs
from _devguard.reports.listings import listings
from _devguard.reports.memory_plot import MemoryPlot
from _devguard.reports.source_files import SourceFiles

MAX_ROWS = 500
MAX_NOTEBOOK_ROWS = 10
_FOLDER = Path(__file__).parent


def _short(file: str) -> str:
    return _native.Report.short_path(file.encode("utf-8", "surrogateescape"))


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        short=_short, plural=_plural, seconds=_native.format_seconds, size=_native.format_bytes
    )
    # The page's policy lets the browser run this script and no other.
    script = (_FOLDER / "page.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(script=script, script_digest=digest, COLUMNS=COLUMNS)
    return environment.get_template("report.html")


def render_finding(report: _native.Report, text: str) -> str:
    """The finding that a warning's text is about, or nothing."""
    findings = zip(content_of(report).findings, report.finding_texts(), strict=True)
    match = [finding for finding, own in findings if text.startswith(own)]
    if not match:
        return ""
    card = Card(1, match[-1:], diffs.hunks(match[-1], {}))
    return _template().render(only_card=card, whole_page=False, listings={}, steps=0)


def render_table(heading: str, rows: list[list[str]]) -> str:
    """For a notebook. The first row names the columns."""
    return (
        _template().environment.get_template("plain_table.html").render(heading=heading, rows=rows)
    )


def render(report: _native.Report, whole_page: bool) -> str:
    content = content_of(report)
    findings = content.findings
    costs = Costs(report, content.steps)
    sites = [Site(file=row.file, line=row.line, function=row.function) for row in costs.lines]
    # A notebook has the source on the screen already.
    sources = SourceFiles(findings, sites) if whole_page else SourceFiles([], [])
    causes = cards(report, findings, sources.usable)
    spans = content.timeline.picture if content.timeline else []
    return _template().render(
        report=content,
        counts=report.counts(),
        cards=causes,
        costs=costs,
        steps=costs.steps,
        listings=listings(sources, causes, costs.lines),
        unlisted=sources.reasons,
        max_rows=MAX_ROWS if whole_page else MAX_NOTEBOOK_ROWS,
        spans=spans,
        memory=MemoryPlot(content.memory)
        if whole_page and content.memory and content.memory.samples
        else None,
        duration=max((span.begin_seconds + span.seconds for span in spans), default=0),
        whole_page=whole_page,
    )
