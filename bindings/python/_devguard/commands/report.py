"""`devguard report`: merges saved reports, and shows or converts the result."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from _devguard import _native
from _devguard.config.settings import read_json_text
from _devguard.errors import OptionError, print_line
from _devguard.reports import files as output
from _devguard.reports.results import Report

MAX_REPORT_BYTES = 64_000_000
_KINDS = {"html": "page", "json": "report"}  # The other flags are named after their kind.


def _merged_json(report: Report) -> str:
    return json.dumps({"merged": True} | json.loads(report.to_json()), indent=1, ensure_ascii=False)


_WRITERS: dict[str, tuple[str, Callable[[Report], str]]] = {
    "html": ("one page that works offline", Report.to_html),
    "json": ("the merged report", _merged_json),
    "sarif": ("the findings as SARIF", lambda report: report.native.sarif(os.getcwdb())),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    for name, (text, _) in _WRITERS.items():
        parser.add_argument(f"--{name}", type=Path, metavar="OUT", help=f"write {text}")
    parser.add_argument(
        "--baseline", type=Path, metavar="OUT", help="write the findings as a baseline"
    )
    parser.add_argument("--timeline", type=Path, metavar="OUT", help="write the merged timelines")


def _trace_of(path: Path, report: _native.Report) -> list[bytes]:
    """Reports from other hosts come with their traces beside them."""
    timeline = json.loads(report.json())["timeline"]
    beside = path.parent / Path(timeline["file"]).name if timeline else None
    return [os.fsencode(beside if beside.exists() else timeline["file"])] if beside else []


def _merge_traces(reports: dict[Path, _native.Report], output: Path) -> bool:
    traces = [trace for path, report in reports.items() for trace in _trace_of(path, report)]
    complaints = [] if traces else ["none of the reports has a timeline"]
    if os.path.realpath(os.fsencode(output)) in map(os.path.realpath, traces):
        complaints = [f"--timeline would overwrite {output}, which is one of the timelines"]
    try:
        complaints = complaints or _native.merge_traces(traces, os.fsencode(output))
    except ValueError as error:
        complaints = [str(error)]
    for complaint in complaints:
        complain(complaint + ".")
    return not complaints


def complain(text: str) -> None:
    print_line(f"devguard: {text}")


def read_reports(files: Iterable[Path]) -> dict[Path, _native.Report]:
    """Names each file that it cannot read, and leaves it out."""
    reports = {}
    for path in files:
        try:
            reports[path] = _native.read_report(read_json_text(path, MAX_REPORT_BYTES))
        except (OSError, ValueError) as error:
            complain(f"cannot read {path}: {getattr(error, 'strerror', error)}.")
    return reports


def _is_a_runs_report(path: Path) -> bool:
    """As the first name of `--json rank*.json` is. An earlier merge may be replaced."""
    try:
        content = json.loads(read_json_text(path, MAX_REPORT_BYTES)) if path.is_file() else {}
        is_merged = content.get("merged") or len(content.get("processes", ())) > 1
        return "findings" in content and not is_merged
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        return False


def _check_outputs(outputs: dict[str, Path], inputs: Iterable[Path]) -> None:
    for name, path in outputs.items():
        if path.is_file() and any(file.exists() and file.samefile(path) for file in inputs):
            raise OptionError(
                f"devguard: --{name} would overwrite {path}, which is one of the reports."
            )
    output.check({_KINDS.get(name, name): path for name, path in outputs.items()})
    if "json" in outputs and _is_a_runs_report(outputs["json"]):
        raise OptionError(
            f"devguard: --json would overwrite {outputs['json']}, which is the report of a run. "
            "Give the merged report a name of its own."
        )


def main(arguments: argparse.Namespace) -> int:
    # A file that is named twice counts once.
    files = {os.path.realpath(path): path for path in arguments.files}
    names = [*_WRITERS, "baseline", "timeline"]
    outputs = {name: path for name in names if (path := getattr(arguments, name))}
    _check_outputs(outputs, arguments.files)
    reports = read_reports(files.values())
    if not reports:
        return 1
    merged = Report(_native.merge_reports(list(reports.values())))
    complete = "timeline" not in outputs or _merge_traces(reports, outputs.pop("timeline"))
    for name, path in outputs.items():
        root = os.fsencode(path.resolve().parent)
        text = _WRITERS[name][1](merged) if name in _WRITERS else merged.native.baseline(root)
        try:
            output.write(_KINDS.get(name, name), path, text)
        except OptionError as error:
            print_line(error)
            return 1
    if not any(
        os.path.realpath(path) == os.path.realpath("/dev/stdout") for path in outputs.values()
    ):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        print(merged)
    return int(len(reports) < len(files) or not complete)
