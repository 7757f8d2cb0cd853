"""Runs the program on a patched version of its files, which is never written among them."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from _devguard import _native, paths
from _devguard.config import preload
from _devguard.fix.sources import Version
from _devguard.reports.results import Finding, Report

OUTPUT_KEPT_BYTES = 4000

Digests = list[list[float]]


@dataclass(frozen=True)
class Run:
    version: Version
    status: int | None  # None if it passed the time limit.
    output: str  # The end of it.
    faults: list[Finding]
    losses: Digests
    reads: Digests
    draws: Digests  # Where the CPU's random stream ended, in each process.
    guarded: bool  # False if no process has loaded a GPU library under the guard.
    simulated: bool
    advice: list[Finding]
    places: list[tuple[str, int]]  # The file and line of each read.
    seconds: float | None  # Of a timed run.
    timed_from_step: bool  # Otherwise from `import torch`.

    @property
    def completed(self) -> bool:
        return self.status == 0

    @property
    def last_line(self) -> str:
        return (self.output.strip().splitlines() or [f"status {self.status}"])[-1]

    @property
    def stopped_at_fault(self) -> bool:
        return bool(self.status) and any(fault.action == "raised" for fault in self.faults)


def _lay_out(version: Version, folder: Path) -> None:
    """As guard/preload/overlay.cc reads it."""
    (folder / "stems").mkdir(parents=True)
    for path, content in version.items():
        copy = folder / "files" / path.relative_to(path.anchor)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
        (folder / "stems" / (path.name.partition(".")[0] or "_")).touch()


@dataclass(frozen=True)
class Program:
    command: list[str]
    steps: int
    timeout: float

    def run(self, version: Version, mode: str) -> Run:
        """With the mode off it is timed, and logs no values."""
        with tempfile.TemporaryDirectory(prefix="devguard-fix-") as name:
            folder = Path(name)
            _lay_out(version, folder / "overlay")
            environment = (
                {"PYTHONHASHSEED": "0"}
                | dict(os.environ)
                | {
                    "DEVGUARD_MODE": mode,
                    "DEVGUARD_REPORT": str(folder / "report-%p.json"),
                    "DEVGUARD_SUMMARY": "never",
                    "_DEVGUARD_OVERLAY": str(folder / "overlay"),
                    "_DEVGUARD_PROBE": json.dumps(
                        {"folder": name, "steps": self.steps, "timed": mode == "off"}
                    ),
                }
            )
            for library in paths.PRELOAD_LIBRARY, paths.OVERLAY_LIBRARY:
                preload.add(library, environment)
            with open(folder / "output", "w+b") as output:
                status = self._wait(environment, output.fileno())
                output.seek(max(os.fstat(output.fileno()).st_size - OUTPUT_KEPT_BYTES, 0))
                text = output.read().decode(errors="replace")
            return _collect(folder, version, status, text)

    def _wait(self, environment: dict[str, str], output: int) -> int | None:
        process = subprocess.Popen(
            self.command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            # Also its workers, which would keep the GPU.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _collect(folder: Path, version: Version, status: int | None, output: str) -> Run:
    reports = []
    logs: list[Any] = []
    times: list[Any] = []
    # A process that was killed may have left half a file.
    for path in sorted(folder.glob("report-*.json")):
        with contextlib.suppress(ValueError):
            reports.append(_native.read_report(path.read_text()))
    for pattern, contents in ("values-*.json", logs), ("time-*.json", times):
        for path in sorted(folder.glob(pattern)):
            with contextlib.suppress(ValueError):
                contents.append(json.loads(path.read_text()))
    report = Report(_native.merge_reports(reports))
    faults = [f for f in report.findings if f.severity != "advice" and not f.known]
    losses, reads, draws = (
        [digest for log in logs for digest in log[kind]] for kind in ("losses", "reads", "draws")
    )
    simulated = json.loads(report.to_json())["simulated"]
    guarded = bool(reports or logs)
    advice = [f for f in report.findings if f.severity == "advice"]
    places = [(file, line) for log in logs for file, line in log["places"]]
    # The slowest process that has trained, and not the launcher that has waited for it.
    has_stepped, seconds = max(times, default=(False, None))
    values = losses, reads, draws
    return Run(
        version,
        status,
        output,
        faults,
        *values,
        guarded,
        simulated,
        advice,
        places,
        seconds,
        has_stepped,
    )
