"""`devguard run --html`: runs the program, and makes one page of the reports that it leaves."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

from _devguard import _native
from _devguard.commands import child, output_files
from _devguard.commands.report import read_reports
from _devguard.config import settings
from _devguard.errors import OptionError, print_line
from _devguard.reports import files as output
from _devguard.reports.results import Report

_NO_REPORT = (
    "no process wrote one. The program did not import a GPU library, was killed before its first "
    "finding, switched devguard off, or set 'report' itself."
)


def _check(html: str) -> None:
    if not html:
        raise OptionError("devguard: --html needs the name of a file.")
    for option in "report", "timeline":
        if output_files.covers(output_files.pattern_of(option), os.path.abspath(html)):
            raise OptionError(f"devguard: --html and '{option}' name the same file.")
    report = output_files.pattern_of("report")
    if os.path.exists(report) and not os.path.isfile(report):
        raise OptionError(f"devguard: --html reads the report back, but {report} is not a file.")
    output.check({"page": Path(html)})


def _merge(files: list[Path], status: int) -> Report:
    """The page itself says what is missing from it, since it outlives the terminal's output."""
    reports = read_reports(files)
    gaps = [("report", f"{file.name} cannot be read.") for file in files if file not in reports]
    if not files:
        gaps.append(("report", _NO_REPORT))
    if status > 0:
        gaps.append(("run", f"the program ended with status {status}."))
    elif status < 0:
        gaps.append(
            ("run", f"the program ended on signal {-status} ({signal.strsignal(-status)}).")
        )
    remarks = {
        "schema": 1,
        "mode": settings.resolve(settings.ambient()).mode,
        "findings": [],
        "transfers": [],
        "unavailable": [{"part": part, "reason": reason} for part, reason in gaps],
    }
    own = _native.read_report(json.dumps(remarks))
    return Report(_native.merge_reports([own, *reports.values()]))


def _write(report: Report, page: Path) -> bool:
    try:
        output.write("page", page, report.to_html())
    except OptionError as error:
        outcome, written = str(error), False
    else:
        outcome, written = f"devguard: the page is in {page}", True
    with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
        print_line(outcome)
    return written


def main(command: list[str], html: str) -> int:
    _check(html)
    with tempfile.TemporaryDirectory(prefix="devguard-run-", ignore_cleanup_errors=True) as folder:
        pattern = output_files.pattern_of("report") or output_files.pattern_in(folder, "%p.json")
        earlier = output_files.versions(pattern)
        status = child.run(command, {**os.environ, "DEVGUARD_REPORT": pattern})
        files = sorted(file for file, _, _ in output_files.versions(pattern) - earlier)
        written = _write(_merge(files, status), Path(html))
    return child.end_like(status) or int(not written)
