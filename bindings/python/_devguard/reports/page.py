"""A report as HTML. The template escapes everything that it is given."""

import functools
import json
from pathlib import Path

import jinja2

from _devguard import _native

MAX_LINES = 50


def _short(file: str) -> str:
    return file.removeprefix(f"{Path.cwd()}/")


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        short=_short, seconds=_native.format_seconds, size=_native.format_bytes
    )
    return environment.get_template("report.html")


def render_finding(report: _native.Report, text: str) -> str:
    """The finding that a warning's text is about, or nothing."""
    findings = zip(json.loads(report.json())["findings"], report.finding_texts(), strict=True)
    match = [(finding, ("", "", "", True)) for finding, own in findings if text.startswith(own)]
    return (
        _template().render(findings=match[-1:], findings_only=True, report={}, duration=0)
        if match
        else ""
    )


def render(report: _native.Report, whole_page: bool) -> str:
    content = json.loads(report.json())
    spans = (content["timeline"] or {}).get("picture", [])
    return _template().render(
        report=content,
        findings=list(zip(content["findings"], report.finding_remarks(), strict=True)),
        lines=report.line_cells(),
        max_lines=MAX_LINES,
        spans=spans,
        duration=max((span["begin_seconds"] + span["seconds"] for span in spans), default=0),
        whole_page=whole_page,
    )
