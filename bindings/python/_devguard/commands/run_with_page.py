"""`devguard run --html`: runs the program, and makes one page of the reports that it leaves."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

from _devguard import _native
from _devguard.commands import child, output_files
from _devguard.commands.report import complain, read_reports
from _devguard.config import settings
from _devguard.errors import OptionError
from _devguard.reports.results import Report

_NO_REPORT = (
    "no process wrote one. The program did not import a GPU library, was killed before its first "
    "finding, switched devguard off, or set 'report' itself."
)


def _check_writable(page: Path) -> None:
    """Leaves an older page as it is, in case the program cannot be started."""
    try:
        if not page.exists():
            with tempfile.TemporaryFile(dir=page.resolve().parent):
                pass
        elif not page.is_fifo():  # Its reader would take the test for the page.
            os.close(os.open(page, os.O_WRONLY))
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise OptionError(f"devguard: cannot write the page to {page}: {reason}.") from None


def _check(html: str) -> None:
    if not html:
        raise OptionError("devguard: --html needs the name of a file.")
    # As in `devguard run --html train.py data`, where the page's name was forgotten.
    if html.endswith(".py"):
        raise OptionError(f"devguard: --html takes the page's name, but {html} is a Python file.")
    for option in "report", "timeline":
        if output_files.covers(output_files.pattern_of(option), os.path.abspath(html)):
            raise OptionError(f"devguard: --html and '{option}' name the same file.")
    report = output_files.pattern_of("report")
    if os.path.exists(report) and not os.path.isfile(report):
        raise OptionError(f"devguard: --html reads the report back, but {report} is not a file.")
    _check_writable(Path(html))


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
        page.write_text(report.to_html() + "\n", "utf-8", "replace")
    except OSError as error:
        outcome, written = f"cannot write the page to {page}: {error.strerror}.", False
    else:
        outcome, written = f"the page is in {page}", True
    with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
        complain(outcome)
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
